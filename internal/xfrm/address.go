package xfrm

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strings"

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
func WatchAddresses(ctx context.Context, changed func()) error {
	const groups = unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_LINK | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: groups})
	if err != nil {
		return fmt.Errorf("watching addresses: %w", err)
	}
	listen(ctx, conn, func(m netlink.Message) {
		if !isSpecificRoute(m) {
			changed()
		}
	})
	return nil
}

// isSpecificRoute reports whether a message is about a route other than a default one. A router may change thousands of those a second.
func isSpecificRoute(m netlink.Message) bool {
	const atPrefixLength = 1 // in a struct rtmsg
	isRoute := m.Header.Type == unix.RTM_NEWROUTE || m.Header.Type == unix.RTM_DELROUTE
	return isRoute && len(m.Data) > atPrefixLength && m.Data[atPrefixLength] != 0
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
	messages, err := request(unix.NETLINK_ROUTE, unix.RTM_GETADDR, netlink.Dump, make([]byte, unix.SizeofIfAddrmsg))
	if err != nil {
		return nil, fmt.Errorf("listing addresses: %w", err)
	}
	devices := map[netip.Addr]string{}
	var doubled []netip.Addr
	for _, m := range messages {
		if a, usable := parseAddress(m.Data, up); usable {
			if devices[a.Addr] != "" {
				doubled = append(doubled, a.Addr)
			}
			devices[a.Addr] = a.Device
		}
	}
	for _, addr := range doubled {
		delete(devices, addr)
	}
	return devices, nil
}

// parseAddress reads a struct ifaddrmsg and its attributes. up has the names of the links that are up, by index.
func parseAddress(data []byte, up map[uint32]string) (a Address, usable bool) {
	const atFlags, atIndex = 2, 4
	if len(data) < unix.SizeofIfAddrmsg || data[atFlags]&unix.IFA_F_TENTATIVE != 0 {
		return a, false
	}
	a.Device, usable = up[binary.NativeEndian.Uint32(data[atIndex:])]
	attrs, _ := netlink.UnmarshalAttributes(data[unix.SizeofIfAddrmsg:]) // without them there is no address
	for _, attr := range attrs {
		switch {
		// On a point-to-point link IFA_ADDRESS is the other end's.
		case attr.Type == unix.IFA_LOCAL, attr.Type == unix.IFA_ADDRESS && !a.Addr.IsValid():
			a.Addr, _ = netip.AddrFromSlice(attr.Data)
		case attr.Type == unix.IFA_LABEL:
			a.Device = strings.TrimRight(string(attr.Data), "\x00")
		}
	}
	linkLocal6 := a.Addr.Is6() && a.Addr.IsLinkLocalUnicast()
	return a, usable && a.Addr.IsValid() && !linkLocal6
}
