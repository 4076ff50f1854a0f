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

// linkMessages are the ICMPv6 types by which a host finds its routers and neighbours: multicast listeners' queries and reports,
// and solicitations and advertisements. Pluto has policies for two of them, but only from its start until a flush.
var linkMessages = []uint16{130, 131, 133, 134, 135, 136, 143}

// keepHostWorking adds gaps that go ahead of guards of that rank. One that no guard overlaps is dropped later.
func (r *rules) keepHostWorking(t Traffic, rank uint32) {
	anywhere := netip.PrefixFrom(t.Local, 0).Masked()
	asClient := func(proto uint8, from, to uint16) {
		out := xfrm.Key{Dir: xfrm.Out, Selector: xfrm.Selector{
			Src: hostPrefix(t.Local), Dst: anywhere, Proto: proto, SrcPort: from, SrcPortMask: min(from, 1) * exactPort, DstPort: to, DstPortMask: exactPort,
		}}
		r.need(out, rank)
		r.need(out.Reversed(xfrm.In), rank)
	}

	if t.Local.Is4() {
		asClient(unix.IPPROTO_UDP, portDHCPClient, portDHCPServer)
	} else {
		asClient(unix.IPPROTO_UDP, portDHCP6Client, portDHCP6Server)
		for _, kind := range linkMessages {
			// The kernel keeps an ICMP type where the source port would be.
			messages := xfrm.Selector{Src: anywhere, Dst: anywhere, Proto: unix.IPPROTO_ICMPV6, SrcPort: kind, SrcPortMask: exactPort}
			r.need(xfrm.Key{Selector: messages, Dir: xfrm.Out}, rank)
			r.need(xfrm.Key{Selector: messages, Dir: xfrm.In}, rank)
		}
	}
	// The resolver may be any: resolv.conf often names only a local one, which asks others.
	if t.PeerIsName {
		asClient(unix.IPPROTO_UDP, 0, portDNS)
		asClient(unix.IPPROTO_TCP, 0, portDNS)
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
