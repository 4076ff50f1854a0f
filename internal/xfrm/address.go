package xfrm

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"

	"github.com/jsimonetti/rtnetlink/v2"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// An Address is a local address as pluto knows it. To pluto, the same one on another device is a different one.
type Address struct {
	// Device is the link's name, or the address's label if it has one, such as "eth0:1".
	Device string
	Addr   netip.Addr
}

func (a Address) String() string { return fmt.Sprintf("%v on %s", a.Addr, a.Device) }

// WatchAddresses calls changed whenever the local addresses or the default routes may have changed, until ctx ends.
// Report is as for Watch.
func WatchAddresses(ctx context.Context, changed func(), report func(error)) {
	const groups = unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_LINK | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE
	watcher{
		subject: "addresses",
		open: func() (*netlink.Conn, error) {
			return netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: groups})
		},
		handle: func(m netlink.Message) {
			if !isSpecificRoute(m) {
				changed()
			}
		},
		lost:   changed,
		report: report,
	}.start(ctx)
}

// isSpecificRoute reports whether a message is about a route other than a default one. A router may change thousands of those a second.
func isSpecificRoute(m netlink.Message) bool {
	var route rtnetlink.RouteMessage
	isRoute := m.Header.Type == unix.RTM_NEWROUTE || m.Header.Type == unix.RTM_DELROUTE
	return isRoute && route.UnmarshalBinary(m.Data) == nil && route.DstLength != 0
}

// Addresses maps each address that pluto would listen on now to its device. Pluto leaves out those of links that are down,
// IPv6 addresses that are link-local or still on probation, and any address that the host has twice.
func Addresses() (map[netip.Addr]string, error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("listing links: %w", err)
	}
	up := map[uint32]string{}
	for _, link := range links {
		if link.Flags&net.FlagUp != 0 {
			up[uint32(link.Index)] = link.Name
		}
	}
	devices := map[netip.Addr]string{}
	var doubled []netip.Addr
	err = eachAddress(func(address rtnetlink.AddressMessage, _ []byte) {
		addr := ownAddr(address)
		link, isUp := up[address.Index]
		if !isUp || address.Flags&unix.IFA_F_TENTATIVE != 0 {
			return
		}
		if devices[addr] != "" {
			doubled = append(doubled, addr)
		}
		devices[addr] = cmp.Or(address.Attributes.Label, link)
	})
	if err != nil {
		return nil, err
	}
	for _, addr := range doubled {
		delete(devices, addr)
	}
	return devices, nil
}

// eachAddress visits the host's addresses, but for IPv6's link-local ones.
func eachAddress(visit func(address rtnetlink.AddressMessage, raw []byte)) error {
	err := dumpIP(unix.RTM_GETADDR, func(address rtnetlink.AddressMessage, raw []byte) {
		if address.Attributes != nil && ownAddr(address).IsValid() && !isLinkLocal6(ownAddr(address)) {
			visit(address, raw)
		}
	})
	if err != nil {
		return fmt.Errorf("listing addresses: %w", err)
	}
	return nil
}

// ownAddr prefers the attribute Local, since on a point-to-point link Address is the other end's.
func ownAddr(address rtnetlink.AddressMessage) netip.Addr {
	return cmp.Or(addrOf(address.Attributes.Local), addrOf(address.Attributes.Address))
}
