package state

import (
	"cmp"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// This file is the part of a survey that judges what is kept from earlier plutos against the present intent.
// It goes by selectors, since a connection may have been renamed, widened or narrowed meanwhile.

// A verdict is what becomes of one kept selector.
type verdict int

const (
	// goes is for what its connection no longer calls for.
	goes verdict = iota
	// awaitsOwner is for what no connection calls for yet. It goes after the claim timeout.
	awaitsOwner
	// stays is for what lasts until pluto has replaced it.
	stays
)

func (s *surveyor) judge(k *kept, record *keptRecord) {
	if changes := s.narrow(k, record); changes != nil {
		// The next survey judges the parts.
		record.wanted, s.found.Narrowed = true, true
		s.plan.add(changes...)
		return
	}
	s.claim(k, record)
	record.wider = map[xfrm.Key]xfrm.Key{}
	best := goes
	var going []*site
	for _, at := range k.sites {
		v := s.verdictOn(at, k, record)
		if v == awaitsOwner && at.bridge == nil && !record.claimed && s.isClosed(at.key) {
			v = goes // all that it does is to close what the intent closes anyway
		}
		best = max(best, v)
		if v == goes {
			going = append(going, at)
		}
	}
	if s.hasWaitedEnough(record, best == awaitsOwner) {
		s.found.Unclaimed = append(s.found.Unclaimed, k.sites[0].key.Selector.String())
		best = goes
	}
	record.wanted = best == stays

	var changes []change
	if best == goes {
		changes, going = record.discard(k), k.sites
	} else {
		for _, at := range going {
			changes = append(changes, k.removeSite(at)...)
		}
	}
	for _, at := range going {
		if at.live == nil {
			s.keepWhatStaysClosed(at)
		}
	}
	s.plan.add(changes...)
}

// judgeDraining is for a tunnel of which only the inbound side is left. That stays for as long as the peer sends on it,
// but not for ever once the tunnel that replaced it has ended too.
func (s *surveyor) judgeDraining(k *kept, record *keptRecord) {
	if s.hasWaitedEnough(record, !s.established[record.name]) {
		s.plan.add(record.discard(k)...)
	}
}

// hasWaitedEnough reports whether something has been waiting for a connection at each survey since the claim timeout began.
func (s *surveyor) hasWaitedEnough(record *keptRecord, waits bool) bool {
	if !waits {
		record.waiting = time.Time{}
	} else if record.waiting.IsZero() {
		record.waiting = s.now
	}
	return waits && s.now.Sub(record.waiting) >= s.claimTimeout
}

// claim finds the connection that fits what is kept, if one does.
func (s *surveyor) claim(k *kept, record *keptRecord) {
	local, peer := k.hosts()
	name := ""
	for _, at := range k.sites {
		if name == "" && k.tunnel {
			name = s.roster.claimant(at.key, local, peer, record.name)
		}
		for _, c := range s.roster.at(at.key) {
			if name == "" && !k.tunnel && s.standing(c.Name).closed() {
				name = c.Name
			}
		}
	}
	record.claimed = k.tunnel && name != ""
	if name == "" {
		return
	}
	record.name = name
	if c, _ := s.roster.Get(name); k.tunnel {
		assumeTerms(record, c, k)
	}
	for _, at := range k.sites {
		site, recorded := s.snap.sites[at.key]
		if at.live != nil {
			continue
		}
		// A tunnel that was only presumed to be pluto's is known to be from now on.
		site.name, site.guarded, site.carries = name, site.guarded || !recorded && k.tunnel, at.bridge != nil
		s.snap.sites[at.key] = site
	}
}

// assumeTerms is for a tunnel that no survey has seen with its pluto, as in a new pod. Its connection tells what can be told of it.
func assumeTerms(r *keptRecord, c whack.Connection, k *kept) {
	r.terms.peer.ID = cmp.Or(r.terms.peer.ID, c.PeerID)
	if r.terms.lifetime == 0 && c.Lifetime > 0 && len(k.outSAs) > 0 {
		r.terms.lifetime = uint64(c.Lifetime.Seconds())
		r.endBy(time.Unix(int64(k.outSAs[0].Added), 0).Add(c.Lifetime))
	}
}

func (s *surveyor) verdictOn(at *site, k *kept, record *keptRecord) verdict {
	standing := s.standing(record.name)
	c, loaded := s.roster.Get(record.name)
	// With subnets=, the parts of one old tunnel may be several connections'.
	if loaded && !c.Spans(at.key) {
		siblings := s.roster.ofSection(record.name)
		if i := slices.IndexFunc(siblings, func(c whack.Connection) bool { return c.Spans(at.key) }); i >= 0 {
			c = siblings[i]
		}
	}
	switch {
	case record.discarded, at.bridge != nil && s.isShunted(at):
		return goes
	case at.stale != nil && at.stale.Lifetime.HardAdd != 0:
		return stays // it is an opportunistic shunt, which the kernel ends when pluto would have
	case record.claimed && standing.TakenDown && !record.upSinceDown && !k.isYoungerThan(standing.DownAt):
		return goes
	case !standing.Known && !record.claimed, k.presumed && !record.claimed, !loaded && s.roster.Loaded(record.name):
		return awaitsOwner
	case !loaded || !c.Parsed:
		return stays // there is nothing to judge it by until the connection is whole
	case !fitsKind(c, at, k) || !c.Spans(at.key), c.FailsOpen && k.tunnel && at.bridge == nil:
		return goes
	}
	wider := widerKey(c, at.key)
	record.wider[at.key] = wider
	if replacement := s.view.byKey[wider]; wider != at.key && at.bridge == nil && replacement != nil && replacement.live != nil {
		return goes // it would block traffic that its connection's wider policy takes care of
	}
	switch {
	case c.Unoriented:
		return stays
	case k.tunnel && (!record.claimed || c.Opportunistic && (c.Routed || at.bridge == nil)):
		// Its connection has another peer now, or is a group whose trap would find out that the peer no longer answers.
		// A group that is not routed can't be initiated at all, so only a bridge is worth keeping for it.
		return awaitsOwner
	case k.tunnel, standing.closed(), standing.Trapped:
		return stays
	case standing.FromConfig:
		return goes
	}
	return awaitsOwner // the client that has declared the connection may be about to route it
}

// isShunted reports whether a client has put a passthrough or drop connection on a selector, or pluto an opportunistic shunt.
func (s *surveyor) isShunted(at *site) bool {
	c, routed := s.roster.routedAt(at.key)
	return (routed && c.Shunt || s.roster.hasBareShunt(at.key)) && at.live != nil && !isTunnel(*at.live)
}

// fitsKind reports whether a connection could have made what is kept: a passthrough only as a shunt of exactly that selector.
func fitsKind(c whack.Connection, at *site, k *kept) bool {
	if k.tunnel {
		return !c.Shunt
	}
	if at.stale == nil || protects(*at.stale) {
		return true
	}
	return c.Shunt && slices.ContainsFunc(c.Orientations(), func(c whack.Connection) bool { return c.Owns(at.key) })
}

// ownKeys gives the keys of a connection's own policies, as far as they share traffic with key.
func ownKeys(c whack.Connection, key xfrm.Key) (keys []xfrm.Key) {
	for _, oriented := range c.Orientations() {
		for _, selector := range oriented.Selectors() {
			if own := key; selector.Overlaps(key.Selector) {
				own.Selector = selector
				keys = append(keys, own)
			}
		}
	}
	return keys
}

// widerKey is where a connection's policy for the traffic of key will be. That is key itself, unless the connection has been widened.
func widerKey(c whack.Connection, key xfrm.Key) xfrm.Key {
	for _, own := range ownKeys(c, key) {
		if !c.Owns(key) && own.Contains(key.Selector) {
			return own
		}
	}
	return key
}
