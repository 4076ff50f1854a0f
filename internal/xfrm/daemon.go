package xfrm

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// This file finds IKE daemons by their sockets, which show in the network namespace whatever PID namespace they are in.

// IKERunning reports whether the namespace has an IKE daemon. Pluto's ports depend on its config, but from its start it always asks
// the kernel for acquires. Port 500 is for the daemons that use PF_KEY, or do ESP themselves.
func IKERunning() bool {
	return slices.ContainsFunc(socketTable("netlink"), awaitsAcquires) || len(ikeAddresses()) > 0
}

// awaitsAcquires leaves out "ip xfrm monitor", which also asks for the changes of SAs. A daemon makes those itself.
func awaitsAcquires(socket []string) bool {
	const atFamily, atGroups = 1, 3
	groups, _ := strconv.ParseUint(socket[atGroups], 16, 32) // the table's heading has none
	return socket[atFamily] == fmt.Sprint(unix.NETLINK_XFRM) && groups&(groupAcquires|groupSAs) == groupAcquires
}

// IKEListening reports whether some process takes IKE packets, as pluto does once it has been told to listen.
// Whatever ports its connections add, it has 500 unless listen-udp=no, and TCP port 4500 if listen-tcp=yes.
func IKEListening() bool {
	const atState, listening = 3, "0A"
	return len(ikeAddresses()) > 0 || slices.ContainsFunc(socketTable("tcp", "tcp6"), func(socket []string) bool {
		_, onPort := localAddress(socket, natTraversalPort)
		return onPort && socket[atState] == listening
	})
}

// IKEOnWildcard reports whether some process has IKE's UDP port on all addresses at once. Pluto never does, but other IKE daemons do.
func IKEOnWildcard() bool {
	return slices.ContainsFunc(ikeAddresses(), func(hex string) bool { return strings.Trim(hex, "0") == "" })
}

// ikeAddresses lists the addresses of the sockets on UDP port 500.
func ikeAddresses() (addresses []string) {
	for _, socket := range socketTable("udp", "udp6") {
		if address, onPort := localAddress(socket, ikePort); onPort {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

// localAddress is in the kernel's hex.
func localAddress(socket []string, port uint16) (address string, onPort bool) {
	return strings.CutSuffix(socket[1], fmt.Sprintf(":%04X", port))
}

// socketTable gives the fields of each line, of which there are at least four.
func socketTable(names ...string) (sockets [][]string) {
	for _, name := range names {
		text, _ := os.ReadFile("/proc/self/net/" + name) // a kernel without IPv6 lacks its tables
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); len(fields) >= 4 {
				sockets = append(sockets, fields)
			}
		}
	}
	return sockets
}
