package libreswan

import "slices"

// Hosts are the two ends of a connection that whack declares, as they were written. One that is not there is empty.
func (a Args) Hosts() (left, right string) {
	host := Option{"host", 4}
	to := slices.Index(a, "--to")
	if to < 0 {
		return "", ""
	}
	return a[:to].Value(host, ""), a[to:].Value(host, "")
}
