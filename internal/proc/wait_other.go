//go:build !amd64

package proc

var olderTimeouts map[int]timeout
