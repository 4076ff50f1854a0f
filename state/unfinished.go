package state

import (
	"errors"
	"slices"

	"pluto-supervisor/internal/xfrm"
)

// This file is for a bridging that the kernel has refused in part. The snapshot then stands in for the tags that are missing,
// as it does for a stock pluto's tunnels. So the old SAs stay ours, and are limited and retired like any others.

// ErrUnfinished means that some of a dead pluto's objects have no tag. Only their age tells them from the next pluto's,
// and the kernel counts that in whole seconds, so the next pluto must not start within a second.
var ErrUnfinished = errors.New("the kernel has refused a part of the bridging, which is tried again")

// A bridgedTunnel is a tunnel, its tag, and its outbound policy.
type bridgedTunnel struct {
	tunnel
	mark tag
	out  *xfrm.Policy
}

// noteFailure takes in a sequence of the plan that was ended early.
func (b *bridger) noteFailure(sequence int, undone []change) {
	t, isTunnel := b.tunnels[sequence]
	if !isTunnel {
		for _, c := range undone {
			if orphan, ok := c.(deleteSA); ok {
				b.snap.keepSAs(xfrm.Key{}, "", []xfrm.SAID{orphan.SAID})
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

// keepSAs enters a tunnel's SAs, the outbound one first, as kept without a bridge. They go at the next opportunity.
func (s *snapshot) keepSAs(key xfrm.Key, name string, sas []xfrm.SAID) {
	p := &s.keep(newTag(key), name).presumed
	for _, id := range sas {
		if id.Dst == sas[0].Dst {
			p.Out = append(p.Out, id)
		} else {
			p.In = append(p.In, id)
		}
	}
}

// keepUnseen is for when the kernel can't even be read.
func (s *snapshot) keepUnseen() {
	for key, record := range s.sites {
		if len(record.sas) > 0 {
			s.keepSAs(key, record.name, record.sas)
		}
	}
}

// finishBridging repeats what the kernel has refused.
func (k *Keeper) finishBridging() error {
	var errs []error
	for _, record := range k.snap.kept {
		steps := record.unfinished
		record.unfinished = nil
		errs = append(errs, plan{steps}.applyNoting(k.config.Kernel, func(_ int, undone []change) { record.unfinished = undone }))
	}
	return errors.Join(errs...)
}
