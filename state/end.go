package state

import (
	"cmp"
	"net/netip"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

// This file is for a pluto that has no successor.

// Limit gives its SAs their time limit. Its policies stay, so it fails closed.
func Limit(d Death) Result {
	b := newBridger(d)
	for _, s := range b.view.sites {
		t := b.view.tunnelAt(s)
		if !t.whole || !b.isPlutos(s, t) {
			continue
		}
		record := b.snap.sites[s.key]
		record.name, record.guarded, record.carries = cmp.Or(record.name, b.owner(s, t)), true, true
		b.snap.sites[s.key] = record
		b.plan.add(b.within(record.terms.lifetime).limitAll(t)...)
	}
	return b.Result
}

func (b *bridger) isPlutos(s *site, t tunnel) bool {
	_, recorded := b.snap.sites[s.key]
	return !b.borrows(s, t) && (recorded || b.adopt && b.isMarkedByItsGuard(s) || b.owner(s, t) != "")
}

// Clear removes all that it and we have left, but for the guards. SAs go before their policies, so that traffic is dropped until the end.
func Clear(d Death) plan {
	b := newBridger(d)
	for id, group := range b.view.kept {
		if b.snap.kept[id] != nil || b.adopt {
			b.plan.add(b.snap.keep(id, "").discard(group)...)
		}
	}
	for id := range b.snap.listed {
		if sa, ok := b.view.sas[id]; ok {
			b.plan.add(deleteSA{sa.SAID})
		}
	}
	b.view.addHalfMade()
	for _, s := range b.view.sites {
		if t := b.view.tunnelAt(s); b.isPlutos(s, t) {
			changes := append(deleteSAs(t.outSAs, t.inSAs), deletePolicies(t.inbound...)...)
			if s.live != nil {
				changes = append(changes, deletePolicy{s.key})
			}
			b.plan.add(changes...)
		}
	}
	for _, p := range b.view.policies {
		if b.adopt && isNeighbourHole(p) {
			b.plan.add(deletePolicy{p.Key})
		}
	}
	return b.plan
}

// isNeighbourHole recognises the policies by which every pluto lets IPv6 neighbour discovery pass.
// It leaves them to the flush at its exit.
func isNeighbourHole(p xfrm.Policy) bool {
	const solicitation, advertisement = 135, 136
	everything := netip.PrefixFrom(netip.IPv6Unspecified(), 0)
	return p.Src == everything && p.Dst == everything && p.Proto == unix.IPPROTO_ICMPV6 && p.Priority == 1 && p.User == 0 && !protects(p) &&
		(p.SrcPort == solicitation || p.SrcPort == advertisement)
}
