package bridge

import (
	"cmp"
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// This file is the part of a poll that finds out whose each outbound selector is, and enters that in the snapshot.

func (s *poller) selector(at *kernel.Selector) {
	record, recorded := s.Snap.Selectors[at.Key]
	switch {
	case at.Live != nil:
		s.occupied(at, record, recorded)
	case recorded && at.Stale == nil && at.Bridge == nil:
		s.withoutPolicy(at, record)
	}
}

// occupied is for a selector that has a policy, be it pluto's or not.
func (s *poller) occupied(at *kernel.Selector, last kernel.SelectorRecord, recorded bool) {
	record, ours := s.ownerOf(at)
	stillOurs := recorded && (at.Bridge != nil || s.Loaded.Has(last.Name) || last.Expires != 0 || last.MayBeOrphan)
	if !ours && stillOurs {
		// Pluto's listing is newer than the dump, or an earlier pluto has left this policy behind.
		record, ours = kernel.SelectorRecord{Name: last.Name, Expires: last.Expires, MayBeOrphan: last.MayBeOrphan, Unaccounted: s.policiesAt(at)}, true
	}
	if !ours {
		delete(s.Snap.Selectors, at.Key)
		return
	}
	if s.isLeftOver(at, record) {
		s.Snap.Selectors[at.Key] = kernel.SelectorRecord{Name: record.Name, Guarded: kernel.IsProtective(*at.Live)}
		s.keepWhatStaysClosed(at)
		s.Orphans[at.Key] = record.Name
		s.Plan.Add(kernel.DeleteUnchangedAll(record.Unaccounted)...)
		return
	}
	record.Guarded = kernel.IsProtective(*at.Live)
	s.Snap.Selectors[at.Key] = record
	if record.Name != "" {
		o := s.observe(record.Name)
		o.Policy = true
		// Pluto replaces the inbound policies in a rekey, and deletes them when the tunnel ends. The outbound one may give way to a trap.
		if len(record.SAs) > 0 {
			tunnel := o.Tunnels[record.SAs[0].Dst]
			for _, in := range s.View.TunnelAt(at).Inbound {
				tunnel.ID = max(tunnel.ID, in.Index)
			}
			o.Tunnels[record.SAs[0].Dst] = tunnel
			if c, _ := s.Loaded.Get(record.Name); c.Template() {
				o.Callers = append(o.Callers, s.callerAt(at, record))
			}
		}
	}
}

func (s *poller) callerAt(at *kernel.Selector, record kernel.SelectorRecord) Caller {
	out := s.View.SAs[record.SAs[0]]
	caller := Caller{Identity: record.Terms.Peer, Address: out.Dst, Subnet: at.Key.Dst, Added: out.Added}
	for _, id := range record.SAs {
		if sa := s.View.SAs[id]; sa.Proto == out.Proto {
			caller.Usage = append(caller.Usage, Usage{sa.SPI, sa.Dst != out.Dst, sa.Bytes})
		}
	}
	return caller
}

// isLeftOver reports whether a policy of ours that pluto doesn't know of has no more use.
func (s *poller) isLeftOver(at *kernel.Selector, record kernel.SelectorRecord) bool {
	asked := s.IntentOf(record.Name)
	switch {
	case record.Unaccounted == nil:
		return false
	case record.Expires != 0:
		return s.Now.Unix() >= int64(record.Expires)
	case record.MayBeOrphan:
		stillCalledFor := s.Loaded.Owns(record.Name, at.Key) && len(s.closedParts(at.Key, record.Name)) > 0
		return kernel.IsTunnel(*at.Live) || !stillCalledFor
	}
	// The request that installed it was never answered, so it has no effect.
	return asked.Pending && !asked.closed() && !kernel.IsTunnel(*at.Live)
}

// ownerOf answers "is this ours?" for the policy at a selector, and if so, says whose it is.
func (s *poller) ownerOf(at *kernel.Selector) (record kernel.SelectorRecord, ours bool) {
	if kernel.IsTunnel(*at.Live) {
		for _, f := range kernel.FlowsOf(*at.Live) {
			if name, ok := s.owners[f]; ok && !s.borrows(at, f) {
				return kernel.SelectorRecord{Name: name, SAs: s.sas[f], Terms: s.terms[f]}, true
			}
		}
		return record, false
	}
	if s.Loaded.HasBareShunt(at.Key) {
		return kernel.SelectorRecord{Expires: at.Live.Added + uint64(s.Loaded.ShuntLifetime.Seconds())}, true
	}
	if c, ok := s.Loaded.RoutedAt(at.Key); ok {
		return kernel.SelectorRecord{Name: c.Name}, true
	}
	// An earlier pluto may have installed it for a connection, and died with or before its supervisor's next look.
	for _, c := range s.Loaded.At(at.Key) {
		asked := s.IntentOf(c.Name)
		if (asked.Routed || asked.Pending) && couldInstall(c, *at.Live) {
			// That explains the policy only for as long as the connection has this selector, so any doubt about it stands.
			// And this pluto knows of no trap for a connection that lacks its address.
			mayBeOrphan := s.Snap.Selectors[at.Key].MayBeOrphan || c.Unoriented && kernel.IsProtective(*at.Live)
			return kernel.SelectorRecord{Name: c.Name, Unaccounted: s.policiesAt(at), MayBeOrphan: mayBeOrphan}, true
		}
	}
	return record, false
}

// policiesAt lists the outbound policy of a selector, and the inbound ones that belong to it.
func (s *poller) policiesAt(at *kernel.Selector) []xfrm.Policy {
	policies := []xfrm.Policy{*at.Live}
	for _, in := range s.View.TunnelAt(at).Inbound {
		policies = append(policies, *in)
	}
	return policies
}

// withoutPolicy is for a selector of ours that has no policy any more.
func (s *poller) withoutPolicy(at *kernel.Selector, record kernel.SelectorRecord) {
	// Pluto removes SAs along with their policy, and it never removes a guard.
	stillUp := slices.ContainsFunc(record.SAs, func(id xfrm.SAID) bool { return s.listed[id] && s.View.Has(id) && !s.Closing[id.SPI] })
	deletedByOther := stillUp || s.LostGuards[at.Key]
	if deletedByOther && !record.LossExplained && record.Name != "" && !s.IntentOf(record.Name).FromConfig {
		s.Found.Fenced = append(s.Found.Fenced, record.Name)
		delete(s.Snap.Selectors, at.Key)
		return
	}
	c, routed := s.Loaded.RoutedAt(at.Key)
	if routed && !c.Instance && !record.NoPolicy {
		s.Found.ListingInDoubt = true
	}
	listed := slices.ContainsFunc(record.SAs, func(id xfrm.SAID) bool { return s.listed[id] && !s.Closing[id.SPI] })
	// The list of connections has been read again since the trap went, so it was not pluto that removed it.
	// A template's is left out: only a restart would bring that back, which is too much for a mere inference.
	trapIsMissed := record.NoPolicy && routed && !c.Tunnelled && !c.Instance && !c.Template()
	if drifted := (routed || listed) && (deletedByOther || record.LossExplained || c.Shunt || trapIsMissed); !drifted {
		s.keepWhatStaysClosed(at)
		return
	}
	// Until pluto has put the policy back, the loss stays known for what it is, and the selector stays closed.
	name := cmp.Or(c.Name, record.Name)
	s.Snap.Selectors[at.Key] = kernel.SelectorRecord{Name: name, SAs: record.SAs, Guarded: record.Guarded, LossExplained: true, NoPolicy: true}
	s.Found.Removed[name] = true
	for _, id := range record.SAs {
		s.stripped[s.View.SAs[id].SAID] = true
	}
	if !listed { // if they are, the SAs show the drift
		s.Found.Drift = append(s.Found.Drift, Drift{Name: name, Kind: "policy", Missing: "the policy from " + at.Key.Selector.String(), Trap: true})
	}
}

// keepWhatStaysClosed is for a selector without a policy. As much of it as its connection's intent calls for stays in the snapshot, and so closed.
func (s *poller) keepWhatStaysClosed(at *kernel.Selector) {
	record := s.Snap.Selectors[at.Key]
	delete(s.Snap.Selectors, at.Key)
	if !record.Guarded {
		return
	}
	// Another connection with the same subnets may have had its tunnel there before, and be on its way back.
	names := []string{record.Name}
	for _, c := range s.Loaded.At(at.Key) {
		if !c.Shunt && s.IntentOf(c.Name).WasUp {
			names = append(names, c.Name)
		}
	}
	for _, name := range names {
		for _, key := range s.closedParts(at.Key, name) {
			if _, taken := s.Snap.Selectors[key]; !taken {
				s.Snap.Selectors[key] = kernel.SelectorRecord{Name: name, Guarded: true, NoPolicy: true}
			}
		}
	}
}

// closedParts gives the parts of a selector that must stay closed for a connection.
func (s *poller) closedParts(key xfrm.Key, name string) (parts []xfrm.Key) {
	asked := s.IntentOf(name)
	c, loaded := s.Loaded.Get(name)
	// An end that pluto could not resolve, or a connection that it lacks, gives no subnets to go by.
	unknownSubnets := !c.Parsed && (loaded || !s.Loaded.Has(name))
	addressIsAway := c.Unoriented && asked.Known && !asked.Fenced
	switch {
	case addressIsAway && (unknownSubnets || c.Spans(key)):
		return []xfrm.Key{key}
	case !asked.closed():
		return nil
	case unknownSubnets, c.Owns(key):
		return []xfrm.Key{key}
	case c.Template():
		return nil // the selector was one instance's
	}
	for _, own := range ownKeys(c, key) {
		if closer := s.View.ByKey[own]; closer == nil || closer.Live == nil {
			part := key
			part.Selector = key.Intersection(own.Selector)
			parts = append(parts, part)
		}
	}
	return parts
}

// placedFlows leaves out the instances of templates, for which pluto may install more than their listing shows.
func (s *poller) placedFlows() map[kernel.Flow]bool {
	placed := map[kernel.Flow]bool{}
	for _, at := range s.View.Selectors {
		if at.Live == nil || !kernel.IsTunnel(*at.Live) {
			continue
		}
		owners := s.Loaded.At(at.Key)
		for _, f := range kernel.FlowsOf(*at.Live) {
			placed[f] = placed[f] || slices.ContainsFunc(owners, func(c whack.Connection) bool { return c.Name == s.owners[f] && !c.Instance && !c.Template() })
		}
	}
	return placed
}

// borrows reports whether a policy is an administrator's, which sends more traffic through the SAs of one of pluto's tunnels.
func (s *poller) borrows(at *kernel.Selector, f kernel.Flow) bool {
	return s.placed[f] && len(s.Loaded.At(at.Key)) == 0
}
