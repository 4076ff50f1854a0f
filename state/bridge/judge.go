package bridge

import (
	"cmp"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// This file is the part of a poll that judges what is kept from earlier plutos against the present intent.
// It goes by selectors, since a connection may have been renamed, widened or narrowed meanwhile.

// A fate is what becomes of one kept selector.
type fate int

const (
	// goes is for what its connection no longer calls for.
	goes fate = iota
	// awaitsOwner is for what no connection calls for yet. It goes after the claim timeout.
	awaitsOwner
	// stays is for what lasts until pluto has replaced it.
	stays
)

func (s *poller) judge(k *kernel.Kept, record *kernel.KeptRecord) {
	if changes := s.narrow(k, record); changes != nil {
		// The next poll judges the parts.
		record.Wanted, s.Found.Narrowed = true, true
		s.Plan.Add(changes...)
		return
	}
	s.claim(k, record)
	record.Wider = map[xfrm.Key]xfrm.Key{}
	best := goes
	var going []*kernel.Selector
	for _, at := range k.Selectors {
		v := s.fateOf(at, k, record)
		if v == awaitsOwner && at.Bridge == nil && !record.Claimed && s.IsClosed(at.Key) {
			v = goes // all that it does is to close what the intent closes anyway
		}
		best = max(best, v)
		if v == goes {
			going = append(going, at)
		}
	}
	if s.hasWaitedEnough(record, best == awaitsOwner) {
		s.Found.Unclaimed = append(s.Found.Unclaimed, k.Selectors[0].Key.Selector.String())
		best = goes
	}
	record.Wanted = best == stays
	if _, peer := k.Hosts(); record.Wanted && record.Claimed && k.Bridged() && peer.IsValid() {
		s.Found.Bridged[record.Name] = append(s.Found.Bridged[record.Name], peer)
	}

	var changes []kernel.Change
	if best == goes {
		changes, going = record.Discard(k), k.Selectors
	} else {
		for _, at := range going {
			changes = append(changes, k.RemoveSelector(at)...)
		}
	}
	for _, at := range going {
		if at.Live == nil {
			s.keepWhatStaysClosed(at)
		}
	}
	s.Plan.Add(changes...)
}

// judgeDraining is for a tunnel of which only the inbound side is left. That stays for as long as the peer sends on it,
// but not for ever once the tunnel that replaced it has ended too.
func (s *poller) judgeDraining(k *kernel.Kept, record *kernel.KeptRecord) {
	if s.hasWaitedEnough(record, !s.established[record.Name]) {
		s.Plan.Add(record.Discard(k)...)
	}
}

// hasWaitedEnough reports whether something has been waiting for a connection at each poll since the claim timeout began.
func (s *poller) hasWaitedEnough(record *kernel.KeptRecord, waits bool) bool {
	if !waits {
		record.Waiting = time.Time{}
	} else if record.Waiting.IsZero() {
		record.Waiting = s.Now
	}
	return waits && s.Now.Sub(record.Waiting) >= s.ClaimTimeout
}

// claim finds the connection that fits what is kept, if one does.
func (s *poller) claim(k *kernel.Kept, record *kernel.KeptRecord) {
	local, peer := k.Hosts()
	name := ""
	for _, at := range k.Selectors {
		if name == "" && k.Tunnel {
			name = s.Loaded.Claimant(at.Key, local, peer, record.Name)
		}
		for _, c := range s.Loaded.At(at.Key) {
			if name == "" && !k.Tunnel && s.IntentOf(c.Name).closed() {
				name = c.Name
			}
		}
	}
	// Without SAs nothing tells its peer, so any connection with those subnets would fit, and a standby would be initiated unasked.
	if k.Tunnel && !peer.IsValid() && record.Name != "" && whack.Section(name) != whack.Section(record.Name) {
		name = ""
	}
	record.Claimed = k.Tunnel && name != ""
	if name == "" {
		return
	}
	record.Name = name
	if c, _ := s.Loaded.Get(name); k.Tunnel {
		assumeTerms(record, c, k)
	}
	for _, at := range k.Selectors {
		site, recorded := s.Snap.Selectors[at.Key]
		if at.Live != nil {
			continue
		}
		// A tunnel that was only adopted to be pluto's is known to be from now on.
		site.Name, site.Guarded, site.Carries = name, site.Guarded || !recorded && k.Tunnel, at.Bridge != nil
		s.Snap.Selectors[at.Key] = site
	}
}

// assumeTerms is for a tunnel that no poll has seen with its pluto, as in a new pod. Its connection tells what can be told of it.
func assumeTerms(r *kernel.KeptRecord, c whack.Connection, k *kernel.Kept) {
	r.Terms.Peer.ID = cmp.Or(r.Terms.Peer.ID, c.PeerID)
	if r.Terms.Lifetime == 0 && c.Lifetime > 0 && len(k.OutSAs) > 0 {
		r.Terms.Lifetime = uint64(c.Lifetime.Seconds())
		r.EndBy(time.Unix(int64(k.OutSAs[0].Added), 0).Add(c.Lifetime))
	}
}

func (s *poller) fateOf(at *kernel.Selector, k *kernel.Kept, record *kernel.KeptRecord) fate {
	asked := s.IntentOf(record.Name)
	c, loaded := s.Loaded.Get(record.Name)
	// With subnets=, the parts of one old tunnel may be several connections'.
	if loaded && !c.Spans(at.Key) {
		siblings := s.Loaded.OfSection(record.Name)
		if i := slices.IndexFunc(siblings, func(c whack.Connection) bool { return c.Spans(at.Key) }); i >= 0 {
			c = siblings[i]
		}
	}
	switch {
	case record.Discarded, at.Bridge != nil && s.isShunted(at), asked.LeftItsSection:
		return goes
	case at.Stale != nil && at.Stale.Lifetime.HardAdd != 0:
		return stays // it is an opportunistic shunt, which the kernel ends when pluto would have
	case record.Claimed && asked.TakenDown && !record.UpSinceDown && !k.IsYoungerThan(asked.DownAt):
		return goes
	case !asked.Known && !record.Claimed, k.Adopted && !record.Claimed, !loaded && s.Loaded.Has(record.Name):
		return awaitsOwner
	case !loaded || !c.Parsed:
		return stays // there is nothing to judge it by until the connection is whole
	case !fitsKind(c, at, k) || !c.Spans(at.Key), c.FailsOpen && k.Tunnel && at.Bridge == nil:
		return goes
	}
	wider := widerKey(c, at.Key)
	record.Wider[at.Key] = wider
	if replacement := s.View.ByKey[wider]; wider != at.Key && at.Bridge == nil && replacement != nil && replacement.Live != nil {
		return goes // it would block traffic that its connection's wider policy takes care of
	}
	switch {
	case c.Unoriented:
		return stays
	case k.Tunnel && (!record.Claimed || c.Opportunistic && (c.Routed || at.Bridge == nil)):
		// Its connection has another peer now, or is a group whose trap would find out that the peer no longer answers.
		// A group that is not routed can't be initiated at all, so only a bridge is worth keeping for it.
		return awaitsOwner
	case k.Tunnel, asked.closed(), asked.Trapped:
		return stays
	case asked.FromConfig:
		return goes
	}
	return awaitsOwner // the client that has declared the connection may be about to route it
}

// isShunted reports whether a client has put a passthrough or drop connection on a selector, or pluto an opportunistic shunt.
func (s *poller) isShunted(at *kernel.Selector) bool {
	c, routed := s.Loaded.RoutedAt(at.Key)
	return (routed && c.Shunt || s.Loaded.HasBareShunt(at.Key)) && at.Live != nil && !kernel.IsTunnel(*at.Live)
}

// fitsKind reports whether a connection could have made what is kept: a passthrough only as a shunt of exactly that selector.
func fitsKind(c whack.Connection, at *kernel.Selector, k *kernel.Kept) bool {
	if k.Tunnel {
		return !c.Shunt
	}
	if at.Stale == nil || kernel.IsProtective(*at.Stale) {
		return true
	}
	return c.Shunt && slices.ContainsFunc(c.Orientations(), func(c whack.Connection) bool { return c.Owns(at.Key) })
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
