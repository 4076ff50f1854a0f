package guard

import (
	"cmp"
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// This file gives guards and gaps the order that pluto's own policies have: a passthrough within a tunnel passes, and a tunnel within a passthrough doesn't.

// A rule is a guard or a gap. Its rank is the priority of pluto's policy for the same traffic, so the lower one wins.
type rule struct {
	key  xfrm.Key
	rank uint32
}

type rules struct {
	guards, gaps []rule
	// needs has more gaps, with their ranks.
	needs map[xfrm.Key]uint32
}

// Pluto adds a selector's width to one of these.
const static, ofGroup = 1 << 20, 2 << 20

// rankOf is never zero.
func rankOf(s xfrm.Selector, t Traffic) uint32 {
	switch {
	case t.Priority != 0:
		return t.Priority
	case t.InGroup:
		return ofGroup + whack.Width(s)
	}
	return static + whack.Width(s)
}

// policies places the rules from the weakest to the strongest, each just ahead of those of the other kind that it overlaps.
// So most stay at the very end of the kernel's order. Only a guard within a passthrough must go ahead of pluto's own policy for that.
func (r *rules) policies() Set {
	passthroughs := slices.Clone(r.gaps)
	for key, rank := range r.needs {
		r.gaps = append(r.gaps, rule{key, rank})
	}
	weakestFirst := func(a, b rule) int { return cmp.Compare(b.rank, a.rank) }
	slices.SortFunc(r.guards, weakestFirst)
	slices.SortFunc(r.gaps, weakestFirst)

	guards, gaps := make([]xfrm.Policy, 0, len(r.guards)), []xfrm.Policy(nil)
	for len(r.guards)+len(r.gaps) > 0 {
		// Of two with one rank the guard is the stronger.
		if len(r.guards) == 0 || len(r.gaps) > 0 && r.gaps[0].rank >= r.guards[0].rank {
			if gap, needed := aheadOf(guards, r.gaps[0].key); needed {
				gaps = append(gaps, gap)
			}
			r.gaps = r.gaps[1:]
			continue
		}
		guard, _ := aheadOf(gaps, r.guards[0].key)
		guard.Block, guard.Priority = true, min(guard.Priority, r.guards[0].aheadOfWeaker(passthroughs))
		guards, r.guards = append(guards, guard), r.guards[1:]
	}

	set := make(Set, len(guards)+len(gaps))
	for _, p := range gaps {
		set[p.Key] = p
	}
	for _, p := range guards { // a guard takes the place of a gap with the same key
		set[p.Key] = p
	}
	return set
}

// aheadOfWeaker is the priority at which a guard outranks the passthroughs that its tunnel would. It is still behind that tunnel.
// The tunnels of a policy group are left out, since their priority depends on how the peer has authenticated.
func (guard rule) aheadOfWeaker(passthroughs []rule) uint32 {
	priority := uint32(lowestPriority)
	for _, p := range passthroughs {
		sharesTraffic := p.key.Dir == guard.key.Dir && p.key.IfID == guard.key.IfID && p.key.Overlaps(guard.key.Selector)
		if sharesTraffic && p.rank-1 > guard.rank && guard.rank>>20 != ofGroup>>20 {
			priority = min(priority, p.rank-1)
		}
	}
	return priority
}

// aheadOf makes a policy that takes precedence over those of the others that share traffic with it, and reports whether any does.
func aheadOf(others []xfrm.Policy, key xfrm.Key) (p xfrm.Policy, overlaps bool) {
	key.User = User
	p = xfrm.Policy{Key: key, Priority: lowestPriority, Lifetime: xfrm.Unlimited}
	for i := range others {
		if other := &others[i]; other.Dir == key.Dir && other.IfID == key.IfID && other.Overlaps(key.Selector) {
			p.Priority, overlaps = min(p.Priority, other.Priority-1), true
		}
	}
	return p, overlaps
}
