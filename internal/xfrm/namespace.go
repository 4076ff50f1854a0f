package xfrm

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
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
func IKEListening() bool {
	for _, table := range []string{"udp", "udp6"} {
		text, _ := os.ReadFile("/proc/self/net/" + table)
		for line := range strings.Lines(string(text)) {
			if fields := strings.Fields(line); len(fields) > 1 && strings.HasSuffix(fields[1], ":01F4") {
				return true
			}
		}
	}
	return false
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

// WatchAddresses calls changed whenever the set of local addresses may have changed, until ctx ends.
func WatchAddresses(ctx context.Context, changed func()) error {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_LINK})
	if err != nil {
		return fmt.Errorf("watching addresses: %w", err)
	}
	listen(ctx, conn, func(netlink.Message) { changed() })
	return nil
}

// Addresses lists, in order, the addresses that pluto could listen on: those of links that are up,
// less link-local ones and those still on probation.
func Addresses() ([]netip.Addr, error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	up := map[uint32]bool{}
	for _, link := range links {
		up[uint32(link.Index)] = link.Flags&net.FlagUp != 0
	}
	messages, err := route(unix.RTM_GETADDR, netlink.Dump, make([]byte, unix.SizeofIfAddrmsg))
	var addrs []netip.Addr
	for _, m := range messages {
		if len(m.Data) < unix.SizeofIfAddrmsg || m.Data[2]&unix.IFA_F_TENTATIVE != 0 || !up[binary.NativeEndian.Uint32(m.Data[4:])] {
			continue
		}
		attrs, _ := netlink.UnmarshalAttributes(m.Data[unix.SizeofIfAddrmsg:])
		for _, attr := range attrs {
			addr, ok := netip.AddrFromSlice(attr.Data)
			if ok && (attr.Type == unix.IFA_LOCAL || attr.Type == unix.IFA_ADDRESS) && !addr.IsLinkLocalUnicast() {
				addrs = append(addrs, addr)
			}
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs), err
}

// RenameLink renames a link, if there is one of that name. A link that is up needs Linux 6.2.
func RenameLink(from, to string) error {
	link, err := net.InterfaceByName(from)
	if err != nil {
		return nil //nolint:nilerr // the error can't be told from "no such link"
	}
	head := make([]byte, unix.SizeofIfInfomsg)
	binary.NativeEndian.PutUint32(head[4:], uint32(link.Index))
	attrs, err := netlink.MarshalAttributes([]netlink.Attribute{{Type: unix.IFLA_IFNAME, Data: append([]byte(to), 0)}})
	if err == nil {
		_, err = route(unix.RTM_SETLINK, netlink.Acknowledge, append(head, attrs...))
	}
	return err
}

func route(kind netlink.HeaderType, flags netlink.HeaderFlags, data []byte) ([]netlink.Message, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	return conn.Execute(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: data})
}
