package guard

import (
	"cmp"
	"slices"

	"pluto-supervisor/internal/xfrm"
)

// In picks the guards and gaps from the kernel's policies.
func In(policies []xfrm.Policy) Set {
	set := Set{}
	for _, p := range policies {
		if p.User == User {
			set[p.Key] = p
		}
	}
	return set
}

// Diff says how to get from one set to another. All that is to be put must go in before anything is removed.
// Both lists are in an order in which nothing is open on the way that is closed before and after.
func Diff(have, want Set) (put, remove []xfrm.Policy) {
	for key, p := range want {
		if old, there := have[key]; !there || old.Priority != p.Priority || old.Block != p.Block {
			put = append(put, p)
		}
	}
	for key, p := range have {
		if _, wanted := want[key]; !wanted {
			remove = append(remove, p)
		}
	}
	// The strongest go in first, so that no guard stands without its gaps, and no gap without the guards within it.
	// Among equals the outbound ones are the most urgent.
	order := func(a, b xfrm.Policy) int {
		return cmp.Or(cmp.Compare(a.Priority, b.Priority), cmp.Compare(urgency(a.Dir), urgency(b.Dir)), a.Dst.Compare(b.Dst), a.Src.Compare(b.Src))
	}
	slices.SortFunc(put, order)
	slices.SortFunc(remove, func(a, b xfrm.Policy) int { return order(b, a) })
	return put, remove
}

func urgency(dir xfrm.Dir) int {
	if dir == xfrm.Out {
		return 0
	}
	return 1 + int(dir)
}
