package kernel

import (
	"slices"

	"pluto-supervisor/internal/xfrm"
)

// This file plans the removal of what is kept, in an order in which its traffic is dropped and never sent in the clear.

// unbridge removes the bridges, and nothing that they were copied from.
func (k *Kept) unbridge() []Change {
	var changes []Change
	for _, s := range k.Selectors {
		if s.Bridge != nil {
			changes = append(changes, DeletePolicy{s.Bridge.Key})
		}
	}
	return append(changes, DeletePolicies(k.InBridges...)...)
}

// Dismantle removes the bridges and SAs. The selector stays closed.
func (k *Kept) Dismantle() []Change {
	return append(k.unbridge(), DeleteSAs(k.OutSAs, k.InSAs)...)
}

// remove removes all of it but the guards.
func (k *Kept) remove() []Change {
	changes := append(k.Dismantle(), DeleteStales(k.StaleIn...)...)
	for _, s := range k.Selectors {
		if s.Stale != nil {
			changes = append(changes, DeleteStale{*s.Stale})
		}
	}
	return changes
}

// RemoveSelector removes the policies of one of several selectors that share the SAs, but for its guard.
func (k *Kept) RemoveSelector(s *Selector) []Change {
	var changes []Change
	if s.Bridge != nil {
		changes = append(changes, DeletePolicy{s.Bridge.Key})
	}
	changes = append(changes, DeletePolicies(InboundAt(s, k.InBridges)...)...)
	changes = append(changes, DeleteStales(InboundAt(s, k.StaleIn)...)...)
	if s.Stale != nil {
		changes = append(changes, DeleteStale{*s.Stale})
	}
	return changes
}

// InboundAt picks the inbound policies that answer a selector's selector.
func InboundAt(s *Selector, policies []*xfrm.Policy) []*xfrm.Policy {
	return slices.DeleteFunc(slices.Clone(policies), func(in *xfrm.Policy) bool { return in.Key.Reversed(xfrm.Out).Outline() != s.Key.Outline() })
}

// Discard plans the removal of all that is kept under the record, but for guards. If the kernel refuses, the keeper tries again.
// Of a tunnel that was only adopted to be pluto's and never claimed, just our bridges go.
func (r *KeptRecord) Discard(k *Kept) []Change {
	r.Discarded, r.Unfinished = true, nil
	if k.Adopted && !r.Claimed {
		r.Adopted = adoptedObjects{}
		return k.unbridge()
	}
	return k.remove()
}
