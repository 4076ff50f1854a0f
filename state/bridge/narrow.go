package bridge

import (
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// narrow plans to cut a tunnel's bridges down to the traffic that its connection still has. The old SAs carry any part of what they
// were negotiated for. It plans nothing if no bridge is wider than its connection.
func (s *poller) narrow(k *kernel.Kept, record *kernel.KeptRecord) (changes []kernel.Change) {
	if record.Discarded || k.Adopted {
		return nil
	}
	local, peer := k.Hosts()
	for _, at := range k.Selectors {
		// A standby has the same subnets and another peer, and so can't take the tunnel over.
		isTakenOver := len(s.Loaded.At(at.Key)) > 0 && s.Loaded.Claimant(at.Key, local, peer, record.Name) != ""
		if at.Bridge == nil || isTakenOver {
			continue
		}
		parts := partsOf(at.Key, s.Loaded.OfSection(record.Name))
		if parts == nil {
			continue
		}
		for _, key := range parts {
			changes = append(changes, s.bridgePart(k, at, s.View.Selector(key), record.Name)...)
		}
		changes = append(changes, k.RemoveSelector(at)...)
		if at.Live == nil {
			s.keepWhatStaysClosed(at)
		}
	}
	return changes
}

// partsOf gives the parts of a policy's traffic that the connections have, unless one of them has all of it.
func partsOf(key xfrm.Key, connections []whack.Connection) (parts []xfrm.Key) {
	for _, c := range connections {
		if !c.Parsed || c.Spans(key) {
			return nil
		}
		for _, own := range ownKeys(c, key) {
			part := key
			part.Selector = key.Intersection(own.Selector)
			if !c.Shunt && c.Spans(part) && !slices.Contains(parts, part) {
				parts = append(parts, part)
			}
		}
	}
	return parts
}

// bridgePart copies the bridges of a selector to a part of it.
func (s *poller) bridgePart(k *kernel.Kept, whole, part *kernel.Selector, name string) (changes []kernel.Change) {
	if part.Bridge != nil {
		return nil
	}
	if _, recorded := s.Snap.Selectors[part.Key]; !recorded {
		s.Snap.Selectors[part.Key] = kernel.SelectorRecord{Name: name, Guarded: true, Carries: true}
	}
	// What an earlier pluto has left there is kept by itself, and would take the bridge along when it goes.
	if part.Stale != nil {
		changes = append(changes, kernel.DeleteStale{Policy: *part.Stale})
	}
	for _, wide := range append(kernel.InboundAt(whole, k.InBridges), whole.Bridge) {
		bridge := *wide
		bridge.Priority = priorityOfPart(wide.Priority, whole.Key.Selector, part.Key.Selector)
		if bridge.Dir == xfrm.Out {
			bridge.Selector = bridge.Intersection(part.Key.Selector)
		} else {
			bridge.Selector = bridge.Intersection(part.Key.Reversed(xfrm.Out).Selector)
		}
		if limit := bridge.Lifetime.HardAdd; limit != 0 { // which counts from when it is put
			bridge.Lifetime.HardAdd = uint64(max(1, int64(wide.Added+limit)-s.Now.Unix()))
		}
		changes = append(changes, kernel.Put{Policy: bridge})
	}
	return changes
}

// priorityOfPart puts a bridge as far ahead as pluto will put its own policy for the narrower selector, so that this never outranks it.
// A priority that pluto has not derived from the selector, as with priority=, stays. If this is ever wrong, keepAhead follows pluto.
func priorityOfPart(priority uint32, whole, part xfrm.Selector) uint32 {
	// The kind of connection is above these bits. Pluto's lowest bit marks an instance, and the bridge may be a step ahead.
	const selectorBits = 1<<20 - 1
	if (priority+1-whack.Width(whole))&selectorBits > 2 {
		return priority
	}
	return priority - whack.Width(whole) + whack.Width(part)
}
