// Package whacktest is a stand-in for the clients of a Libreswan that has no package to test with.
// Like 5.4's, its socket carries packets, the operation is a number, and a string's slot holds its length.
package whacktest

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/whack"
)

// The stand-in's layout.
const (
	atOperation, atSender, atName, atHost, atAsync, atDebug, atStrings = 8, 12, 16, 24, 32, 40, 64
	// atValue is shared, as in a union: the operation says whose value it has.
	atValue = 48
)

var operations = []string{
	"", "--status", "--briefstatus", "--showstates", "--processstatus", "--trafficstatus", "--delete", "--psk", "--route", "--unroute",
	"--initiate", "--terminate", "--listen", "--unlisten", "--rereadsecrets", "--keyid", "--impair", "--fipsstatus", "--shutdown", "--leave-state",
	"--ddos-busy", "--deletestate",
}

// valued has the options that put a value at atValue, with the operation that each is sent as.
// The stand-in lacks the other options that set something.
var valued = map[string]struct {
	operation string
	value     byte
}{
	"--ddos-auto":                  {"--ddos-busy", 1},
	"--ddos-busy":                  {"--ddos-busy", 2},
	"--ike-socket-errqueue-toggle": {"--listen", 1},
	"--deletestate":                {"--deletestate", 1},
}

// Encode makes the request for whack's arguments, or nil if they name no operation.
func Encode(args ...string) []byte {
	request := binary.NativeEndian.AppendUint32(nil, 0x54545454)
	request = append(request, make([]byte, atStrings-len(request))...)
	request[atSender] = 1
	for _, arg := range args {
		if option, ok := valued[arg]; ok {
			arg, request[atValue] = option.operation, option.value
		}
		request[atOperation] = max(request[atOperation], byte(max(0, slices.Index(operations, arg))))
	}
	value := func(option string) string {
		return libreswan.Args(args).Value(libreswan.Option{Name: option, Shortest: len(option)}, "")
	}
	if slices.Contains(args, "--asynchronous") {
		request[atAsync] = 1
	}
	if debug := value("debug"); debug != "" {
		request[atDebug+len(debug)%2] = 0xff
	} else if request[atOperation] == 0 {
		return nil
	}
	for i, text := range []string{value("name"), value("remote-host")} {
		if text != "" {
			binary.LittleEndian.PutUint16(request[[]int{atName, atHost}[i]:], uint16(len(text)+1))
			request = append(append(request, text...), 0)
		}
	}
	return request
}

// FromAddconn makes addconn's add of a connection.
func FromAddconn(name string) []byte {
	request := Encode("--psk", "--name", name)
	request[atSender] = 2
	return request
}

// WithText appends a string to a request. It must have no zero byte.
func WithText(request, text []byte) []byte { return slices.Concat(request, text, []byte{0}) }

// LastText is the last string of a request.
func LastText(request []byte) []byte {
	texts := bytes.Split(request[atStrings:len(request)-1], []byte{0})
	return texts[len(texts)-1]
}

// Main must begin TestMain. It doesn't return if the test binary has been called as whack or addconn.
func Main() {
	args := libreswan.Args(os.Args[1:])
	var request []byte
	switch filepath.Base(os.Args[0]) {
	case "whack":
		request = Encode(args...)
	case "addconn":
		request = FromAddconn(args[len(args)-1])
	default:
		return
	}
	conn, err := net.Dial("unixpacket", args.Value(libreswan.OptCtlSocket, ""))
	if err != nil || request == nil {
		syscall.Exit(whack.CodeClientProblem)
	}
	_, _ = conn.Write(request)
	_, _ = conn.Read(make([]byte, 1))
	syscall.Exit(0)
}

var calibrated = sync.OnceValues(func() (*whack.Protocol, error) {
	dir, err := os.MkdirTemp("", "whacktest")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	install := libreswan.Install{Whack: dir + "/whack", Addconn: dir + "/addconn"}
	if install.Reaper, err = proc.NewReaper(); err != nil {
		return nil, err
	}
	for _, link := range []string{install.Whack, install.Addconn} {
		if err := os.Symlink("/proc/self/exe", link); err != nil {
			return nil, err
		}
	}
	return whack.Calibrate(context.Background(), install, dir+"/tape")
})

// Protocol is the stand-in's, by real calibration.
func Protocol(t testing.TB) *whack.Protocol {
	t.Helper()
	p, err := calibrated()
	if err != nil {
		t.Fatal(err)
	}
	return p
}
