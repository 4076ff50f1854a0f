package xfrm

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// NamespaceID tells our network namespace from every other of this boot.
// Before Linux 5.14 it falls back on the namespace's inode number, which a later one may get again.
func NamespaceID() (string, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	if cookie, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE); err == nil {
		return fmt.Sprint("cookie:", cookie), nil
	}
	return os.Readlink("/proc/self/ns/net")
}

// IKEListening reports whether any process of the namespace has IKE's UDP port, whatever PID namespace it is in.
func IKEListening() bool { return len(ikeAddresses()) > 0 }

// IKEOnWildcard reports whether some process has IKE's port on all addresses at once. Pluto never does, but other IKE daemons do.
func IKEOnWildcard() bool {
	return slices.ContainsFunc(ikeAddresses(), func(hex string) bool { return strings.Trim(hex, "0") == "" })
}

// ikeAddresses lists, in the kernel's hex, the addresses of the sockets on UDP port 500.
func ikeAddresses() (addresses []string) {
	for _, table := range []string{"udp", "udp6"} {
		text, _ := os.ReadFile("/proc/self/net/" + table)
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); len(fields) > 1 && strings.HasSuffix(fields[1], ":01F4") {
				addresses = append(addresses, strings.TrimSuffix(fields[1], ":01F4"))
			}
		}
	}
	return addresses
}

// ErrorCounters reads the kernel's counts of dropped IPsec packets, by reason. Some kernels have none.
func ErrorCounters() map[string]uint64 {
	text, _ := os.ReadFile("/proc/self/net/xfrm_stat")
	counters := map[string]uint64{}
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); len(fields) == 2 {
			counters[fields[0]], _ = strconv.ParseUint(fields[1], 10, 64)
		}
	}
	return counters
}

// request asks one thing of a netlink family other than XFRM.
func request(family int, kind netlink.HeaderType, flags netlink.HeaderFlags, data []byte) ([]netlink.Message, error) {
	conn, err := netlink.Dial(family, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return conn.Execute(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: data})
}
