package xfrm

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// RenameLink renames a link, if there is one of that name. Before Linux 6.2 a link that is up is down for a moment over that.
func RenameLink(from, to string) error {
	link, err := net.InterfaceByName(from)
	if err != nil {
		return nil //nolint:nilerr // the error can't be told from "no such link"
	}
	index := uint32(link.Index)
	rename := func() error {
		return setLink(index, 0, 0, netlink.Attribute{Type: unix.IFLA_IFNAME, Data: append([]byte(to), 0)})
	}
	if err := rename(); !errors.Is(err, unix.EBUSY) {
		return err
	}
	return whileDown(index, rename)
}

// setLink sends a struct ifinfomsg, which gives the flags of the mask those values.
func setLink(index, flags, mask uint32, attrs ...netlink.Attribute) error {
	head := make([]byte, 4, unix.SizeofIfInfomsg)
	for _, field := range []uint32{index, flags, mask} {
		head = binary.NativeEndian.AppendUint32(head, field)
	}
	rest, err := netlink.MarshalAttributes(attrs)
	if err == nil {
		_, err = request(unix.NETLINK_ROUTE, unix.RTM_SETLINK, netlink.Acknowledge, append(head, rest...))
	}
	return err
}

// whileDown runs f with the link down. The kernel then forgets the link's routes and IPv6 addresses, so they are put back.
// Meanwhile a blackhole stands behind each route, or its traffic would take another, in the clear.
func whileDown(index uint32, f func() error) error {
	routes, routesErr := routesThrough(index)
	addresses, addressesErr := ipv6AddressesOf(index)
	if err := errors.Join(routesErr, addressesErr); err != nil {
		return err
	}
	var blackholes [][]byte
	lift := func() (err error) {
		for _, blackhole := range blackholes {
			_, deleteErr := request(unix.NETLINK_ROUTE, unix.RTM_DELROUTE, netlink.Acknowledge, blackhole)
			err = errors.Join(err, deleteErr)
		}
		return err
	}
	for _, r := range routes {
		switch err := create(unix.RTM_NEWROUTE, r.blackhole); {
		case err == nil:
			blackholes = append(blackholes, r.blackhole)
		case !errors.Is(err, unix.EEXIST):
			return errors.Join(fmt.Errorf("closing a route of the link: %w", err), lift())
		}
	}
	if err := setLink(index, 0, unix.IFF_UP); err != nil {
		return errors.Join(err, lift())
	}
	result := f()

	restoreErr := setLink(index, unix.IFF_UP, unix.IFF_UP)
	restore := func(kind netlink.HeaderType, message []byte) {
		if err := create(kind, message); !errors.Is(err, unix.EEXIST) {
			restoreErr = errors.Join(restoreErr, err)
		}
	}
	for _, address := range addresses {
		restore(unix.RTM_NEWADDR, address)
	}
	for _, r := range routes {
		if !r.byKernel {
			restore(unix.RTM_NEWROUTE, r.message)
		}
	}
	if restoreErr != nil {
		return errors.Join(result, fmt.Errorf("putting back the link's routes, whose traffic now meets blackhole routes: %w", restoreErr))
	}
	return errors.Join(result, lift())
}

func create(kind netlink.HeaderType, message []byte) error {
	_, err := request(unix.NETLINK_ROUTE, kind, netlink.Acknowledge|netlink.Create, message)
	return err
}

// Offsets in a struct rtmsg.
const rtmProtocol, rtmScope, rtmType, rtmFlags = 5, 6, 7, 8

// A linkRoute has the requests that make a route, and a blackhole one step of metric behind it.
type linkRoute struct {
	message, blackhole []byte
	// byKernel is set for one that comes back with its address.
	byKernel bool
}

// routesThrough lists a link's unicast routes in all tables, those that need no gateway first.
func routesThrough(index uint32) (routes []linkRoute, err error) {
	messages, err := request(unix.NETLINK_ROUTE, unix.RTM_GETROUTE, netlink.Dump, make([]byte, unix.SizeofRtMsg))
	if err != nil {
		return nil, fmt.Errorf("listing routes: %w", err)
	}
	var direct, viaGateway []linkRoute
	for _, m := range messages {
		if len(m.Data) < unix.SizeofRtMsg || m.Data[rtmType] != unix.RTN_UNICAST {
			continue
		}
		attrs, _ := netlink.UnmarshalAttributes(m.Data[unix.SizeofRtMsg:]) // without them it has no link
		if number(attrs, unix.RTA_OIF) != index || isLinkLocal6(attrs, unix.RTA_DST) {
			continue
		}
		// The other flags report a state, and the kernel refuses them in a request.
		binary.NativeEndian.PutUint32(m.Data[rtmFlags:], binary.NativeEndian.Uint32(m.Data[rtmFlags:])&unix.RTNH_F_ONLINK)
		r := linkRoute{message: m.Data, blackhole: blackholeBehind(m.Data, attrs), byKernel: m.Data[rtmProtocol] == unix.RTPROT_KERNEL}
		if slices.ContainsFunc(attrs, func(a netlink.Attribute) bool { return a.Type == unix.RTA_GATEWAY || a.Type == unix.RTA_VIA }) {
			viaGateway = append(viaGateway, r)
		} else {
			direct = append(direct, r)
		}
	}
	return append(direct, viaGateway...), nil
}

func blackholeBehind(route []byte, attrs []netlink.Attribute) []byte {
	head := slices.Clone(route[:unix.SizeofRtMsg])
	head[rtmProtocol], head[rtmScope], head[rtmType] = unix.RTPROT_STATIC, unix.RT_SCOPE_UNIVERSE, unix.RTN_BLACKHOLE
	clear(head[rtmFlags:])
	metric := number(attrs, unix.RTA_PRIORITY)
	own := []netlink.Attribute{{Type: unix.RTA_PRIORITY, Data: encode(cmp.Or(metric+1, metric))}}
	for _, a := range attrs {
		if a.Type == unix.RTA_DST || a.Type == unix.RTA_SRC || a.Type == unix.RTA_TABLE {
			own = append(own, a)
		}
	}
	rest, _ := netlink.MarshalAttributes(own) // the kernel has just sent them
	return append(head, rest...)
}

// ipv6AddressesOf gives the requests that make a link's IPv6 addresses, but for the link-local one, which comes back by itself.
func ipv6AddressesOf(index uint32) (addresses [][]byte, err error) {
	const atIndex = 4 // in a struct ifaddrmsg
	question := make([]byte, unix.SizeofIfAddrmsg)
	question[0] = unix.AF_INET6
	messages, err := request(unix.NETLINK_ROUTE, unix.RTM_GETADDR, netlink.Dump, question)
	for _, m := range messages {
		if len(m.Data) < unix.SizeofIfAddrmsg || m.Data[0] != unix.AF_INET6 || binary.NativeEndian.Uint32(m.Data[atIndex:]) != index {
			continue
		}
		if attrs, _ := netlink.UnmarshalAttributes(m.Data[unix.SizeofIfAddrmsg:]); !isLinkLocal6(attrs, unix.IFA_ADDRESS) {
			addresses = append(addresses, m.Data)
		}
	}
	return addresses, err
}

func attribute(attrs []netlink.Attribute, kind uint16) []byte {
	if i := slices.IndexFunc(attrs, func(a netlink.Attribute) bool { return a.Type == kind }); i >= 0 {
		return attrs[i].Data
	}
	return nil
}

// number is zero for an attribute that is not there.
func number(attrs []netlink.Attribute, kind uint16) uint32 {
	value, _, _ := decode[uint32](attribute(attrs, kind))
	return value
}

func isLinkLocal6(attrs []netlink.Attribute, kind uint16) bool {
	addr := attribute(attrs, kind)
	return len(addr) == net.IPv6len && net.IP(addr).IsLinkLocalUnicast()
}
