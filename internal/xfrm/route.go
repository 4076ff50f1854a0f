package xfrm

import (
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// DefaultSource is the address that the host's default route sends from, or invalid if it has none.
// The kernel is asked for the way to a reserved address, which unlike a list of the routes takes a router no longer than any other host.
func DefaultSource(ipv6 bool) netip.Addr {
	nowhere := netip.MustParseAddr("255.255.255.254")
	if ipv6 {
		nowhere = netip.MustParseAddr("3fff::1")
	}
	head := make([]byte, unix.SizeofRtMsg)
	head[0], head[1] = byte(family(nowhere)), byte(nowhere.BitLen())
	question, _ := netlink.MarshalAttributes([]netlink.Attribute{{Type: unix.RTA_DST, Data: nowhere.AsSlice()}}) // it is short enough
	answers, err := request(unix.NETLINK_ROUTE, unix.RTM_GETROUTE, 0, append(head, question...))
	if err != nil || len(answers) == 0 || len(answers[0].Data) < unix.SizeofRtMsg {
		return netip.Addr{}
	}
	attrs, _ := netlink.UnmarshalAttributes(answers[0].Data[unix.SizeofRtMsg:]) // what can't be read has no source
	for _, attr := range attrs {
		if source, ok := netip.AddrFromSlice(attr.Data); ok && attr.Type == unix.RTA_PREFSRC {
			return source
		}
	}
	return netip.Addr{}
}
