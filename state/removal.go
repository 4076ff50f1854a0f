package state

import (
	"slices"

	"pluto-supervisor/internal/xfrm"
)

// This file plans the removal of what is kept, in an order in which its traffic is dropped and never sent in the clear.

// unbridge removes the bridges, and nothing that they were copied from.
func (k *kept) unbridge() []change {
	var changes []change
	for _, s := range k.sites {
		if s.bridge != nil {
			changes = append(changes, deletePolicy{s.bridge.Key})
		}
	}
	return append(changes, deletePolicies(k.inBridges...)...)
}

// dismantle removes the bridges and SAs. The selector stays closed.
func (k *kept) dismantle() []change {
	return append(k.unbridge(), deleteSAs(k.outSAs, k.inSAs)...)
}

// remove removes all of it but the guards.
func (k *kept) remove() []change {
	changes := append(k.dismantle(), deleteStales(k.staleIn...)...)
	for _, s := range k.sites {
		if s.stale != nil {
			changes = append(changes, deleteStale{*s.stale})
		}
	}
	return changes
}

// removeSite removes the policies of one of several selectors that share the SAs, but for its guard.
func (k *kept) removeSite(s *site) []change {
	var changes []change
	if s.bridge != nil {
		changes = append(changes, deletePolicy{s.bridge.Key})
	}
	changes = append(changes, deletePolicies(inboundAt(s, k.inBridges)...)...)
	changes = append(changes, deleteStales(inboundAt(s, k.staleIn)...)...)
	if s.stale != nil {
		changes = append(changes, deleteStale{*s.stale})
	}
	return changes
}

// inboundAt picks the inbound policies that answer a site's selector.
func inboundAt(s *site, policies []*xfrm.Policy) []*xfrm.Policy {
	return slices.DeleteFunc(slices.Clone(policies), func(in *xfrm.Policy) bool { return in.Key.Reversed(xfrm.Out).Outline() != s.key.Outline() })
}

// discard plans the removal of all that is kept under the record, but for guards. If the kernel refuses, the keeper tries again.
// Of a tunnel that was only presumed to be pluto's and never claimed, just our bridges go.
func (r *keptRecord) discard(k *kept) []change {
	r.discarded, r.unfinished = true, nil
	if k.presumed && !r.claimed {
		r.presumed = presumedObjects{}
		return k.unbridge()
	}
	return k.remove()
}
