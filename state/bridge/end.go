package bridge

import (
	"cmp"
	"net/netip"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// This file is for a pluto that has no successor.

// Limit gives its SAs their time limit. Its policies stay, so it fails closed.
func Limit(d Death) Result {
	b := newBridger(d)
	for _, s := range b.View.Selectors {
		t := b.View.TunnelAt(s)
		if !t.Whole || !b.isPlutos(s, t) {
			continue
		}
		record := b.Snap.Selectors[s.Key]
		record.Name, record.Guarded, record.Carries = cmp.Or(record.Name, b.owner(s, t)), true, true
		b.Snap.Selectors[s.Key] = record
		b.Plan.Add(b.Within(record.Terms.Lifetime).LimitAll(t)...)
	}
	return b.Result
}

func (b *bridger) isPlutos(s *kernel.Selector, t kernel.Tunnel) bool {
	_, recorded := b.Snap.Selectors[s.Key]
	return !b.borrows(s, t) && (recorded || b.Adopt && b.isMarkedByItsGuard(s) || b.owner(s, t) != "")
}

// Clear removes all that it and we have left, but for the guards. SAs go before their policies, so that traffic is dropped until the end.
func Clear(d Death) kernel.Plan {
	b := newBridger(d)
	for id, group := range b.View.Kept {
		if b.Snap.Kept[id] != nil || b.Adopt {
			b.Plan.Add(b.Snap.Keep(id, "").Discard(group)...)
		}
	}
	for id := range b.Snap.Listed {
		if sa, ok := b.View.SAs[id]; ok {
			b.Plan.Add(kernel.DeleteSA{SAID: sa.SAID})
		}
	}
	b.View.AddHalfMade()
	for _, s := range b.View.Selectors {
		if t := b.View.TunnelAt(s); b.isPlutos(s, t) {
			changes := append(kernel.DeleteSAs(t.OutSAs, t.InSAs), kernel.DeletePolicies(t.Inbound...)...)
			if s.Live != nil {
				changes = append(changes, kernel.DeletePolicy{Key: s.Key})
			}
			b.Plan.Add(changes...)
		}
	}
	for _, p := range b.View.Policies {
		if b.Adopt && isNeighbourHole(p) {
			b.Plan.Add(kernel.DeletePolicy{Key: p.Key})
		}
	}
	return b.Plan
}

// isNeighbourHole recognises the policies by which every pluto lets IPv6 neighbour discovery pass.
// It leaves them to the flush at its exit.
func isNeighbourHole(p xfrm.Policy) bool {
	const solicitation, advertisement = 135, 136
	everything := netip.PrefixFrom(netip.IPv6Unspecified(), 0)
	return p.Src == everything && p.Dst == everything && p.Proto == unix.IPPROTO_ICMPV6 && p.Priority == 1 && p.User == 0 && !kernel.IsProtective(p) &&
		(p.SrcPort == solicitation || p.SrcPort == advertisement)
}
