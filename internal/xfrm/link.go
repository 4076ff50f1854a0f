package xfrm

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/jsimonetti/rtnetlink/v2"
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
		return setLink(rtnetlink.LinkMessage{Index: index, Attributes: &rtnetlink.LinkAttributes{Name: to}})
	}
	if err := rename(); !errors.Is(err, unix.EBUSY) {
		return err
	}
	return whileDown(index, rename)
}

func setLink(change rtnetlink.LinkMessage) error {
	conn, err := rtnetlink.Dial(nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	return conn.Link.Set(&change)
}

// whileDown runs f with the link down. The kernel then forgets the link's routes and IPv6 addresses, so they are put back.
// Meanwhile a blackhole stands behind each route, or its traffic would take another, in the clear.
// They go back in the kernel's own bytes: the library would leave out an address's lifetime, and most of a route's metrics.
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
	if err := setLink(rtnetlink.LinkMessage{Index: index, Change: unix.IFF_UP}); err != nil {
		return errors.Join(err, lift())
	}
	result := f()

	restoreErr := setLink(rtnetlink.LinkMessage{Index: index, Change: unix.IFF_UP, Flags: unix.IFF_UP})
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

// A linkRoute has the requests that make a route, and a blackhole one step of metric behind it.
type linkRoute struct {
	message, blackhole []byte
	// byKernel is set for one that comes back with its address.
	byKernel bool
}

// routesThrough lists a link's unicast routes in all tables, those that need no gateway first.
func routesThrough(index uint32) ([]linkRoute, error) {
	var direct, viaGateway []linkRoute
	var encodeErr error
	err := eachRoute(func(route rtnetlink.RouteMessage, raw []byte) {
		if route.Attributes.OutIface != index || isLinkLocal6(addrOf(route.Attributes.Dst)) {
			return
		}
		r, err := newLinkRoute(route, raw[unix.SizeofRtMsg:])
		encodeErr = errors.Join(encodeErr, err)
		if route.Attributes.Gateway != nil || route.Attributes.Via != nil {
			viaGateway = append(viaGateway, r)
		} else {
			direct = append(direct, r)
		}
	})
	return append(direct, viaGateway...), errors.Join(err, encodeErr)
}

func newLinkRoute(route rtnetlink.RouteMessage, rawAttributes []byte) (linkRoute, error) {
	bare := route
	bare.Attributes = rtnetlink.RouteAttributes{}
	bare.Flags &= unix.RTNH_F_ONLINK // the other flags report a state, and the kernel refuses them in a request
	head, headErr := bare.MarshalBinary()

	metric := route.Attributes.Priority
	behind := rtnetlink.RouteMessage{
		Family: route.Family, DstLength: route.DstLength, SrcLength: route.SrcLength, Tos: route.Tos, Table: route.Table,
		Protocol: unix.RTPROT_STATIC, Type: unix.RTN_BLACKHOLE,
		Attributes: rtnetlink.RouteAttributes{Dst: route.Attributes.Dst, Table: route.Attributes.Table, Priority: cmp.Or(metric+1, metric)},
	}
	blackhole, blackholeErr := behind.MarshalBinary()
	// The library has no field for the sources that an IPv6 route may be confined to.
	attrs, splitErr := netlink.UnmarshalAttributes(rawAttributes)
	sources, joinErr := netlink.MarshalAttributes(slices.DeleteFunc(attrs, func(a netlink.Attribute) bool { return a.Type != unix.RTA_SRC }))

	r := linkRoute{message: append(head, rawAttributes...), blackhole: append(blackhole, sources...), byKernel: route.Protocol == unix.RTPROT_KERNEL}
	return r, errors.Join(headErr, blackholeErr, splitErr, joinErr)
}

// ipv6AddressesOf gives the requests that make a link's IPv6 addresses, but for the link-local one, which comes back by itself.
func ipv6AddressesOf(index uint32) (addresses [][]byte, err error) {
	err = eachAddress(func(address rtnetlink.AddressMessage, raw []byte) {
		if address.Family == unix.AF_INET6 && address.Index == index {
			addresses = append(addresses, slices.Clone(raw))
		}
	})
	return addresses, err
}
