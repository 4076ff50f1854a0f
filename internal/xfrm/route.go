package xfrm

import (
	"encoding"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/jsimonetti/rtnetlink/v2"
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
	conn, err := rtnetlink.Dial(nil)
	if err != nil {
		return netip.Addr{}
	}
	defer conn.Close()
	answers, err := conn.Route.Get(&rtnetlink.RouteMessage{
		Family: uint8(family(nowhere)), DstLength: uint8(nowhere.BitLen()), Attributes: rtnetlink.RouteAttributes{Dst: nowhere.AsSlice()},
	})
	if err != nil || len(answers) == 0 {
		return netip.Addr{}
	}
	return addrOf(answers[0].Attributes.Src)
}

// AddedRoutes lists the destinations of the routes, in all tables, that some program has added. The kernel makes the others from the host's addresses.
func AddedRoutes() (destinations []netip.Prefix, err error) {
	err = eachRoute(func(route rtnetlink.RouteMessage, _ []byte) {
		if route.Protocol != unix.RTPROT_KERNEL {
			destinations = append(destinations, destinationOf(route))
		}
	})
	return destinations, err
}

func destinationOf(route rtnetlink.RouteMessage) netip.Prefix {
	switch {
	case route.DstLength > 0:
		return netip.PrefixFrom(addrOf(route.Attributes.Dst), int(route.DstLength))
	case route.Family == unix.AF_INET6:
		return netip.PrefixFrom(netip.IPv6Unspecified(), 0)
	}
	return netip.PrefixFrom(netip.IPv4Unspecified(), 0)
}

// eachRoute visits the unicast routes of all tables, but not the entries in which the kernel notes a path's MTU.
func eachRoute(visit func(route rtnetlink.RouteMessage, raw []byte)) error {
	err := dumpIP(unix.RTM_GETROUTE, func(route rtnetlink.RouteMessage, raw []byte) {
		if route.Type == unix.RTN_UNICAST && route.Flags&unix.RTM_F_CLONED == 0 {
			visit(route, raw)
		}
	})
	if err != nil {
		return fmt.Errorf("listing routes: %w", err)
	}
	return nil
}

// A codec is one of the library's messages.
type codec[M any] interface {
	*M
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
}

// dumpIP visits the routes or the addresses of IPv4 and IPv6, each with the kernel's own bytes.
// The library's lists would hold a router's whole table in memory, and fail over one address of another family.
func dumpIP[M any, C codec[M]](kind netlink.HeaderType, visit func(message M, raw []byte)) error {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	question, err := C(new(M)).MarshalBinary()
	if err != nil {
		return err
	}
	if _, err := conn.Send(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | netlink.Dump}, Data: question}); err != nil {
		return err
	}
	for answer, receiveErr := range conn.ReceiveIter() {
		if receiveErr != nil {
			return receiveErr
		}
		// Both kinds of message begin with the family.
		if len(answer.Data) == 0 || !slices.Contains([]byte{unix.AF_INET, unix.AF_INET6}, answer.Data[0]) {
			continue
		}
		var message M
		if err = errors.Join(err, C(&message).UnmarshalBinary(answer.Data)); err == nil {
			visit(message, answer.Data)
		}
	}
	return err
}

// addrOf is invalid for an attribute that is not there.
func addrOf(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr
}

func isLinkLocal6(addr netip.Addr) bool { return addr.Is6() && addr.IsLinkLocalUnicast() }
