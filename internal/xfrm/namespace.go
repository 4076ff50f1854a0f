package xfrm

import (
	"fmt"
	"os"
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

// request sends one message as it is, to a netlink family other than XFRM.
func request(family int, kind netlink.HeaderType, flags netlink.HeaderFlags, data []byte) ([]netlink.Message, error) {
	conn, err := netlink.Dial(family, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return conn.Execute(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: data})
}
