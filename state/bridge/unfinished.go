package bridge

import (
	"slices"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// This file is for a bridging that the kernel has refused in part. The snapshot then stands in for the tags that are missing,
// as it does for a stock pluto's tunnels. So the old SAs stay ours, and are limited and retired like any others.

// A bridgedTunnel is a tunnel, its tag, and its outbound policy.
type bridgedTunnel struct {
	kernel.Tunnel
	mark kernel.Tag
	out  *xfrm.Policy
}

// After is the snapshot for when the kernel has refused those steps of the plan.
func (b Bridging) After(refused kernel.Refusals) *kernel.Snapshot {
	b.Snap = b.Snap.Clone()
	for sequence, undone := range refused {
		b.noteFailure(sequence, undone)
	}
	return b.Snap
}

func (b Bridging) noteFailure(sequence int, undone []kernel.Change) {
	t, isTunnel := b.tunnels[sequence]
	if !isTunnel {
		for _, c := range undone {
			if orphan, ok := c.(kernel.DeleteSA); ok {
				b.Snap.KeepSAs(xfrm.Key{}, "", []xfrm.SAID{orphan.SAID})
			}
			if closure, ok := c.(kernel.Put); ok {
				b.Snap.NoteUntagged(closure.Key)
			}
		}
		return
	}
	b.Snap.Adopt(t.mark, t.out, t.Tunnel)
	record := b.Snap.Kept[t.mark.ID()]
	record.Unfinished = append(record.Unfinished, slices.DeleteFunc(slices.Clone(undone), TouchesPlutosPolicy)...)
}

// TouchesPlutosPolicy reports whether a change is safe only while there is no pluto, which may replace that policy at any moment.
func TouchesPlutosPolicy(c kernel.Change) bool {
	switch c := c.(type) {
	case kernel.Put:
		return c.User == 0
	case kernel.DeletePolicy:
		return c.User == 0
	}
	return false
}
