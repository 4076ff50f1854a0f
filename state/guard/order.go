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

// rankOf is never zero.
func rankOf(s xfrm.Selector, t Traffic) uint32 {
	const static, ofGroup = 1 << 20, 2 << 20
	switch {
	case t.Priority != 0:
		return t.Priority
	case t.InGroup:
		return ofGroup + whack.Width(s)
	}
	return static + whack.Width(s)
}

// policies places the rules from the weakest to the strongest, each just ahead of those of the other kind that it overlaps.
// So all stay at the very end of the kernel's order, and most guards have the lowest priority of all.
func (r *rules) policies() Set {
	for key, rank := range r.needs {
		r.gaps = append(r.gaps, rule{key, rank})
	}
	weakestFirst := func(a, b rule) int { return cmp.Compare(b.rank, a.rank) }
	slices.SortFunc(r.guards, weakestFirst)
	slices.SortFunc(r.gaps, weakestFirst)

	var guards, gaps []xfrm.Policy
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
		guard.Block = true
		guards, r.guards = append(guards, guard), r.guards[1:]
	}

	set := make(Set, len(guards)+len(gaps))
	for _, p := range slices.Concat(gaps, guards) { // a guard takes the place of a gap with the same key
		set[p.Key] = p
	}
	return set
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
