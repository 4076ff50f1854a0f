package state

import (
	"errors"
	"slices"
	"time"

	"pluto-supervisor/internal/xfrm"
)

// This file is for a bridging that the kernel has refused in part. The snapshot then stands in for the tags that are missing,
// as it does for a stock pluto's tunnels. So the old SAs stay ours, and are limited and retired like any others.

// UntilDistinct is how long the next pluto must wait. Only its age tells a policy without a tag from one that replaces it,
// and the kernel counts that in whole seconds.
func (k *Keeper) UntilDistinct() (wait time.Duration) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, record := range k.snap.kept {
		for _, p := range record.presumed.Policies {
			wait = max(wait, time.Until(time.Unix(int64(p.Added)+1, 0)))
		}
	}
	return min(wait, time.Second) // the clock may have been set back
}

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

func (s *snapshot) noteUntagged(key xfrm.Key) {
	if record, recorded := s.sites[key]; recorded {
		record.mayBeLeft = true
		s.sites[key] = record
	}
}

// keepUnseen is for when the kernel can't even be read.
func (s *snapshot) keepUnseen() {
	for key, record := range s.sites {
		if len(record.sas) > 0 {
			s.keepSAs(key, record.name, record.sas)
		}
		s.noteUntagged(key)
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
