package state

import (
	"slices"

	"pluto-supervisor/internal/xfrm"
)

// This file is for a bridging that the kernel has refused in part. The snapshot then stands in for the tags that are missing,
// as it does for a stock pluto's tunnels. So the old SAs stay ours, and are limited and retired like any others.

// A bridgedTunnel is a tunnel, its tag, and its outbound policy.
type bridgedTunnel struct {
	tunnel
	mark tag
	out  *xfrm.Policy
}

// After is the snapshot for when the kernel has refused those steps of the plan.
func (b Bridging) After(refused refusals) *snapshot {
	b.snap = b.snap.clone()
	for sequence, undone := range refused {
		b.noteFailure(sequence, undone)
	}
	return b.snap
}

func (b Bridging) noteFailure(sequence int, undone []change) {
	t, isTunnel := b.tunnels[sequence]
	if !isTunnel {
		for _, c := range undone {
			if orphan, ok := c.(deleteSA); ok {
				b.snap.keepSAs(xfrm.Key{}, "", []xfrm.SAID{orphan.SAID})
			}
			if closure, ok := c.(put); ok {
				b.snap.noteUntagged(closure.Key)
			}
		}
		return
	}
	b.snap.presume(t.mark, t.out, t.tunnel)
	record := b.snap.kept[t.mark.id()]
	record.unfinished = append(record.unfinished, slices.DeleteFunc(slices.Clone(undone), touchesPlutosPolicy)...)
}

// touchesPlutosPolicy reports whether a change is safe only while there is no pluto, which may replace that policy at any moment.
func touchesPlutosPolicy(c change) bool {
	switch c := c.(type) {
	case put:
		return c.User == 0
	case deletePolicy:
		return c.User == 0
	}
	return false
}
