package state

import (
	"cmp"
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// This file is the part of a survey that finds out whose each outbound selector is, and enters that in the snapshot.

func (s *surveyor) site(at *site) {
	record, recorded := s.snap.sites[at.key]
	switch {
	case at.live != nil:
		s.occupied(at, record, recorded)
	case recorded && at.stale == nil && at.bridge == nil:
		s.vacated(at, record)
	}
}

// occupied is for a selector that has a policy, be it pluto's or not.
func (s *surveyor) occupied(at *site, last siteRecord, recorded bool) {
	record, ours := s.ownerOf(at)
	stillOurs := recorded && (at.bridge != nil || s.roster.Loaded(last.name) || last.expires != 0 || last.mayBeLeft)
	if !ours && stillOurs {
		// Pluto's listing is newer than the dump, or an earlier pluto has left this policy behind.
		record, ours = siteRecord{name: last.name, expires: last.expires, mayBeLeft: last.mayBeLeft, unaccounted: s.policiesAt(at)}, true
	}
	if !ours {
		delete(s.snap.sites, at.key)
		return
	}
	if s.isLeftOver(at, record) {
		s.snap.sites[at.key] = siteRecord{name: record.name, guarded: protects(*at.live)}
		s.keepWhatStaysClosed(at)
		s.orphans[at.key] = record.name
		s.plan.add(deleteUnchangedAll(record.unaccounted)...)
		return
	}
	record.guarded = protects(*at.live)
	s.snap.sites[at.key] = record
	if record.name != "" {
		o := s.observe(record.name)
		o.Policy = true
		// Pluto replaces the inbound policies in a rekey, and deletes them when the tunnel ends. The outbound one may give way to a trap.
		if len(record.sas) > 0 {
			tunnel := o.Tunnels[record.sas[0].Dst]
			for _, in := range s.view.tunnelAt(at).inbound {
				tunnel.ID = max(tunnel.ID, in.Index)
			}
			o.Tunnels[record.sas[0].Dst] = tunnel
		}
	}
}

// isLeftOver reports whether a policy of ours that pluto doesn't know of has no more use.
func (s *surveyor) isLeftOver(at *site, record siteRecord) bool {
	standing := s.standing(record.name)
	switch {
	case record.unaccounted == nil:
		return false
	case record.expires != 0:
		return s.now.Unix() >= int64(record.expires)
	case record.mayBeLeft:
		stillCalledFor := s.roster.owns(record.name, at.key) && len(s.closedParts(at.key, record.name)) > 0
		return isTunnel(*at.live) || !stillCalledFor
	}
	// The request that installed it was never answered, so it has no effect.
	return standing.Pending && !standing.closed() && !isTunnel(*at.live)
}

// ownerOf answers "is this ours?" for the policy at a selector, and if so, says whose it is.
func (s *surveyor) ownerOf(at *site) (record siteRecord, ours bool) {
	if isTunnel(*at.live) {
		for _, f := range flowsOf(*at.live) {
			if name, ok := s.owners[f]; ok && !s.borrows(at, f) {
				return siteRecord{name: name, sas: s.sas[f], terms: s.terms[f]}, true
			}
		}
		return record, false
	}
	if s.roster.hasBareShunt(at.key) {
		return siteRecord{expires: at.live.Added + uint64(s.roster.shuntLifetime.Seconds())}, true
	}
	if c, ok := s.roster.routedAt(at.key); ok {
		return siteRecord{name: c.Name}, true
	}
	// An earlier pluto may have installed it for a connection, and died with or before its supervisor's next look.
	for _, c := range s.roster.at(at.key) {
		standing := s.standing(c.Name)
		if (standing.Routed || standing.Pending) && couldInstall(c, *at.live) {
			// That explains the policy only for as long as the connection has this selector, so any doubt about it stands.
			// And this pluto knows of no trap for a connection that lacks its address.
			mayBeLeft := s.snap.sites[at.key].mayBeLeft || c.Unoriented && protects(*at.live)
			return siteRecord{name: c.Name, unaccounted: s.policiesAt(at), mayBeLeft: mayBeLeft}, true
		}
	}
	return record, false
}

// policiesAt lists the outbound policy of a selector, and the inbound ones that belong to it.
func (s *surveyor) policiesAt(at *site) []xfrm.Policy {
	policies := []xfrm.Policy{*at.live}
	for _, in := range s.view.tunnelAt(at).inbound {
		policies = append(policies, *in)
	}
	return policies
}

// vacated is for a selector of ours that has no policy any more.
func (s *surveyor) vacated(at *site, record siteRecord) {
	// Pluto removes SAs along with their policy, and it never removes a guard.
	stillUp := slices.ContainsFunc(record.sas, func(id xfrm.SAID) bool { return s.listed[id] && s.view.has(id) && !s.condemned[id.SPI] })
	deletedByOther := stillUp || s.lostGuards[at.key]
	if deletedByOther && !record.excused && record.name != "" && !s.standing(record.name).FromConfig {
		s.found.Fenced = append(s.found.Fenced, record.name)
		delete(s.snap.sites, at.key)
		return
	}
	c, routed := s.roster.routedAt(at.key)
	if routed && !c.Instance && !record.vacant {
		s.found.RosterInDoubt = true
	}
	listed := slices.ContainsFunc(record.sas, func(id xfrm.SAID) bool { return s.listed[id] && !s.condemned[id.SPI] })
	// The roster has been read again since the trap went, so it was not pluto that removed it.
	// A template's is left out: only a restart would bring that back, which is too much for a mere inference.
	trapIsMissed := record.vacant && routed && !c.Tunnelled && !c.Instance && !c.Template()
	if drifted := (routed || listed) && (deletedByOther || record.excused || c.Shunt || trapIsMissed); !drifted {
		s.keepWhatStaysClosed(at)
		return
	}
	// Until pluto has put the policy back, the loss stays known for what it is, and the selector stays closed.
	name := cmp.Or(c.Name, record.name)
	s.snap.sites[at.key] = siteRecord{name: name, sas: record.sas, guarded: record.guarded, excused: true, vacant: true}
	s.found.Removed[name] = true
	for _, id := range record.sas {
		s.stripped[s.view.sas[id].SAID] = true
	}
	if !listed { // if they are, the SAs show the drift
		s.found.Drift = append(s.found.Drift, Drift{Name: name, Kind: "policy", Missing: "the policy from " + at.key.Selector.String(), Trap: true})
	}
}

// keepWhatStaysClosed is for a selector without a policy. As much of it as its connection's intent calls for stays in the snapshot, and so closed.
func (s *surveyor) keepWhatStaysClosed(at *site) {
	record := s.snap.sites[at.key]
	delete(s.snap.sites, at.key)
	if !record.guarded {
		return
	}
	for _, key := range s.closedParts(at.key, record.name) {
		if _, taken := s.snap.sites[key]; !taken {
			s.snap.sites[key] = siteRecord{name: record.name, guarded: true, vacant: true}
		}
	}
}

// closedParts gives the parts of a selector that must stay closed for a connection.
func (s *surveyor) closedParts(key xfrm.Key, name string) (parts []xfrm.Key) {
	standing := s.standing(name)
	c, loaded := s.roster.Get(name)
	// An end that pluto could not resolve, or a connection that it lacks, gives no subnets to go by.
	unknownSubnets := !c.Parsed && (loaded || !s.roster.Loaded(name))
	addressIsAway := c.Unoriented && standing.Known && !standing.Fenced
	switch {
	case addressIsAway && (unknownSubnets || c.Spans(key)):
		return []xfrm.Key{key}
	case !standing.closed():
		return nil
	case unknownSubnets, c.Owns(key):
		return []xfrm.Key{key}
	case c.Template():
		return nil // the selector was one instance's
	}
	for _, own := range ownKeys(c, key) {
		if closer := s.view.byKey[own]; closer == nil || closer.live == nil {
			part := key
			part.Selector = key.Intersection(own.Selector)
			parts = append(parts, part)
		}
	}
	return parts
}

// placedFlows leaves out the instances of templates, for which pluto may install more than their listing shows.
func (s *surveyor) placedFlows() map[flow]bool {
	placed := map[flow]bool{}
	for _, at := range s.view.sites {
		if at.live == nil || !isTunnel(*at.live) {
			continue
		}
		owners := s.roster.at(at.key)
		for _, f := range flowsOf(*at.live) {
			placed[f] = placed[f] || slices.ContainsFunc(owners, func(c whack.Connection) bool { return c.Name == s.owners[f] && !c.Instance && !c.Template() })
		}
	}
	return placed
}

// borrows reports whether a policy is an administrator's, which sends more traffic through the SAs of one of pluto's tunnels.
func (s *surveyor) borrows(at *site, f flow) bool {
	return s.placed[f] && len(s.roster.at(at.key)) == 0
}
