package guard

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

// This file has the gaps for a tunnel that takes the host's own traffic, and so would lock the host out of what it needs to bring that tunnel up.

const (
	portDNS                          = 53
	portDHCPServer, portDHCPClient   = 67, 68
	portDHCP6Client, portDHCP6Server = 546, 547
	exactPort                        = 0xffff
)

// The ICMPv6 types by which a host finds its routers and neighbours.
const (
	listenerQuery, listenerReport, listenerReportV2 = 130, 131, 143
	routerSolicitation, routerAdvertisement         = 133, 134
	neighbourSolicitation, neighbourAdvertisement   = 135, 136
)

// neighbourPriority is that of pluto's own policies for neighbour discovery, which go ahead of its tunnels.
const neighbourPriority = 1

// keepHostWorking adds gaps that go ahead of guards of that rank. One that no guard overlaps is dropped later.
func (r *rules) keepHostWorking(t Traffic, rank uint32) {
	anywhere := netip.PrefixFrom(t.Local, 0).Masked()
	asClient := func(server netip.Prefix, proto uint8, from, to uint16) {
		out := xfrm.Key{Dir: xfrm.Out, Selector: xfrm.Selector{
			Src: hostPrefix(t.Local), Dst: server, Proto: proto, SrcPort: from, SrcPortMask: min(from, 1) * exactPort, DstPort: to, DstPortMask: exactPort,
		}}
		r.need(out, rank)
		r.need(out.Reversed(xfrm.In), rank)
	}

	if t.Local.Is4() {
		asClient(anywhere, unix.IPPROTO_UDP, portDHCPClient, portDHCPServer)
	} else {
		asClient(anywhere, unix.IPPROTO_UDP, portDHCP6Client, portDHCP6Server)
	}
	// The resolver may be any: resolv.conf often names only a local one, which asks others.
	if t.PeerIsName {
		asClient(anywhere, unix.IPPROTO_UDP, 0, portDNS)
		asClient(anywhere, unix.IPPROTO_TCP, 0, portDNS)
	}
	// Libreswan 4 gives a TCP socket its policies only once that is connected.
	if t.TCPPort != 0 && t.Peer.IsValid() {
		asClient(hostPrefix(t.Peer), unix.IPPROTO_TCP, 0, t.TCPPort)
	}
}

// keepLinksWorking is keepHostWorking for what IPv6 has in place of ARP.
func (r *rules) keepLinksWorking(rank uint32) {
	anywhere := netip.PrefixFrom(netip.IPv6Unspecified(), 0)
	for _, kind := range []uint16{
		listenerQuery, listenerReport, listenerReportV2, routerSolicitation, routerAdvertisement, neighbourSolicitation, neighbourAdvertisement,
	} {
		// The kernel keeps an ICMP type where the source port would be.
		messages := xfrm.Selector{Src: anywhere, Dst: anywhere, Proto: unix.IPPROTO_ICMPV6, SrcPort: kind, SrcPortMask: exactPort}
		r.need(xfrm.Key{Selector: messages, Dir: xfrm.Out}, rank)
		r.need(xfrm.Key{Selector: messages, Dir: xfrm.In}, rank)
	}
}

// standInForPluto moves the gaps for neighbour discovery ahead of pluto's policies too. Pluto puts its own only as it starts,
// so after a flush the trap or tunnel that we have it put back would take those messages, and the hosts would lose each other.
func standInForPluto(set Set) {
	for key, p := range set {
		isForNeighbours := key.Proto == unix.IPPROTO_ICMPV6 && (key.SrcPort == neighbourSolicitation || key.SrcPort == neighbourAdvertisement)
		if isForNeighbours && !p.Block {
			p.Priority = neighbourPriority
			set[key] = p
		}
	}
}

// need adds a gap once, however many connections need it. It goes ahead of the guards of all of those.
func (r *rules) need(key xfrm.Key, rank uint32) {
	if r.needs == nil {
		r.needs = map[xfrm.Key]uint32{}
	}
	ahead := rank - 1
	if other, there := r.needs[key]; !there || ahead < other {
		r.needs[key] = ahead
	}
}
