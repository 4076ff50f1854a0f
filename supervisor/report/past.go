package report

import (
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/supervisor/converge"
)

// A past is what a connection's line needs of earlier ones. It lasts from one pluto to the next.
type past struct {
	meter meter
	told  told

	state      status.ConnectionState
	stateSince time.Time
	up         bool
	upChanged  time.Time
	// doubted is since when it has seemed down, by facts that may be older than its new SAs.
	doubted time.Time
	// established is when it last came to be on pluto's own SAs, and left when it last ceased to.
	established, left time.Time
	failure           status.Failure
	failures          uint64

	// defined is the connection as pluto last listed it.
	defined definition
	// redefined is when its selectors last changed.
	redefined time.Time
	// isTemplate and meantToProtect are as of that listing too, since without one the connection could be a shunt.
	isTemplate, meantToProtect bool
	// shown are its selectors in effect, and shownText the same for the status.
	shown     []xfrm.Selector
	shownText status.List
}

// noteEnds fills in who the connection is between, and what happens to its packets.
func (p *past) noteEnds(c *connection, policies *policies, line *status.Connection) {
	if c.conn.Parsed && !c.conn.Unoriented && p.failure.Reason == whack.NoLocalAddress {
		p.failure = status.Failure{}
	}
	if c.conn.Parsed {
		defined := definitionOf(c.conn)
		if p.defined.keys != nil && !slices.Equal(defined.keys, p.defined.keys) {
			p.redefined = time.Now()
		}
		p.defined = defined
	} else if t := c.entry.Traffic; p.defined.keys == nil && t.Known() { // no pluto has listed it for this supervisor yet
		p.defined = definition{t.Local, t.Peer, t.Keys()}
	}
	local, peers := p.defined.local, []netip.Addr{p.defined.remote}
	if up := slices.Concat(c.observed.Peers, c.keptPeers); len(up) > 0 {
		local, peers = up[0].Local, nil
		for _, peering := range up {
			peers = append(peers, peering.Peer)
		}
		slices.SortFunc(peers, netip.Addr.Compare)
	}
	if local.IsValid() {
		line.Local = local.String()
	}
	if peers[0].IsValid() {
		line.Peers = listOf(slices.Compact(peers))
	}

	keys := policies.inEffect(c.entry.Name, p.defined)
	selectors := make([]xfrm.Selector, len(keys))
	for i, key := range keys {
		selectors[i] = key.Selector
	}
	if !slices.Equal(selectors, p.shown) {
		p.shown, p.shownText = selectors, listOf(selectors)
	}
	line.Selectors, line.Traffic = p.shownText, policies.fateOf(keys)
	unprotected := line.Traffic == status.Cleartext || line.Traffic == status.Passthrough
	if c.polled {
		p.isTemplate, p.meantToProtect = c.loaded && c.awaitsCallers(), c.isMeantToProtect()
	}
	line.Template, c.isTemplate = p.isTemplate, p.isTemplate
	asksForCleartext := c.entry.Traffic.FailsOpen && line.State != status.Up && line.State != status.Bridged
	line.Leaking = unprotected && p.meantToProtect && !c.entry.Idle() && !asksForCleartext
}

func listOf[T interface{ String() string }](items []T) status.List {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = item.String()
	}
	return status.ListOf(texts...)
}

// noteState fills in since when the connection has been as it is.
func (p *past) noteState(line *status.Connection, facts converge.Facts, now time.Time) {
	hasSAs := line.State == status.Up || line.State == status.Bridged
	// A bridge that hears nothing doesn't count as up, and is handed over like any other.
	hadSAs := p.up || p.state == status.Bridged
	// A bridge goes as soon as there are new SAs, which only the next poll finds. And one that is unsure may have missed an SA.
	// A pluto may also bring a tunnel up before its first poll. Until then, only the kernel shows that.
	pollWillTell := facts.Loaded != nil || line.Traffic == status.Protected
	mayBeOutdated := pollWillTell && (p.state == status.Bridged || facts.Found.Unsure) && line.State != status.Suspended
	switch {
	case hasSAs, !p.doubted.IsZero() && (!pollWillTell || facts.Time.After(p.doubted)):
		p.doubted = time.Time{}
	case hadSAs && p.doubted.IsZero() && mayBeOutdated:
		p.doubted = now
	}
	// Until that poll, a tunnel that has been handed over would seem to have nothing in the kernel.
	lacksOnlySAs := line.State == status.Loaded || line.State == status.Routed || line.State == status.Negotiating
	if !p.doubted.IsZero() && p.state == status.Bridged && lacksOnlySAs && line.Traffic == status.Protected {
		line.State = status.Bridged
	}
	up := hasSAs && line.SilentSince.IsZero() || p.up && !p.doubted.IsZero()
	if up != p.up || p.upChanged.IsZero() {
		p.up, p.upChanged = up, now
	}
	if line.State != p.state {
		if p.state == status.Up {
			p.left = now
		} else if line.State == status.Up {
			p.established = now
		}
		if p.state == status.Suspended { // what failed before says nothing of its next try
			p.failure = status.Failure{}
		}
		p.state, p.stateSince = line.State, now
	}
	line.StateSince, line.Up, line.UpChanged = p.stateSince, p.up, p.upChanged
}

func (p *past) lastError(state status.ConnectionState) status.Failure {
	// Pluto notices that a peer has gone a minute or so before it ends the tunnel.
	const foreboding = 2 * time.Minute
	f := p.failure
	// A tunnel that is bridged has not ended, so what failed while it was up explains nothing.
	explains := p.left.Sub(f.Time) < foreboding && (state != status.Bridged || f.Time.After(p.left))
	f.Current = f.Reason != "" && state != status.Up && state != status.Suspended && f.Time.After(p.established) && explains
	return f
}

// knowsOf reports whether an evident failure is no news. Pluto's log may have told more of it, such as the name that left an end without an address.
func (p *past) knowsOf(evident whack.Failure, state status.ConnectionState) bool {
	known := p.lastError(state)
	return known.Current && (known.Reason == evident.Reason || known.Reason == whack.NameNotResolved)
}

// hides reports whether a failure tells less than the one before: pluto's second try at subnets that the peer has refused
// may be refused over PFS before the peer gets to them.
func hides(f whack.Failure, before whack.Reason) bool {
	return before == whack.Selectors && f.Reason == whack.Proposals && f.IsOfALaterChild()
}

// knowsBetter reports whether a failure only hides the last one, which still holds.
func (p *past) knowsBetter(f whack.Failure, state status.ConnectionState) bool {
	known := p.lastError(state)
	return known.Current && hides(f, known.Reason) && known.Time.After(p.redefined)
}

// blameSharedPeers is for the connections that wait for another's IKE SA. Pluto logs what goes wrong with that under the other's name alone.
func blameSharedPeers(connections []*connection, lines []status.Connection) {
	// Only those with the same identities can share one.
	type ends struct {
		peers         status.List
		ownID, peerID string
	}
	endsOf := func(i int) ends { return ends{lines[i].Peers, connections[i].conn.OwnID, connections[i].conn.PeerID} }
	failures := map[ends]status.Failure{}
	for i, line := range lines {
		if reason := line.Reason(); reason == whack.NoAnswer || reason == whack.NoAnswerOn4500 || reason == whack.Authentication {
			failures[endsOf(i)] = line.LastError
		}
	}
	for i, line := range lines {
		if failure, failed := failures[endsOf(i)]; failed && line.Peers != "" && line.Wanted && line.State != status.Up && line.Reason() == "" {
			lines[i].LastError = failure
		}
	}
}
