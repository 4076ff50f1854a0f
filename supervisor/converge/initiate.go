package converge

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
)

// This file brings up the connections that were up, or are meant to be, and that pluto is not at work on.
// Nobody else would: a bridge hides the trap, and a peer that still sees ESP has no reason to.

const (
	// declarerFirst is how long a client that has just declared an inherited tunnel gets to initiate it itself.
	declarerFirst = 2 * time.Second
	// Suspicion is how long after an initiate the end of pluto may be its doing.
	Suspicion = 5 * time.Second
)

// An initiate is one that is due, before it has its place in the order.
type initiate struct {
	action  Action
	strikes int
	danger  danger
}

// noteUnworkable marks a connection for which pluto can't have a wish to be up: pluto is new, or lacks the connection or its address.
func (r *round) noteUnworkable(s subject) {
	e, l := s.entry, s.ladder
	unworkable := !s.loaded || s.conn.Unoriented
	switch {
	case e.Idle() || e.TakenDown() || !s.loaded && r.facts.Loaded.Has(e.Name):
		l.toStart = cause{}
	case (s.reloaded || r.isNew && r.facts.Poll == 1) && (len(e.Peers) > 0 || e.WantsUp()):
		l.toStart = recovery
	case l.toStart == cause{} && e.WantsUp() && !r.intent.Unread && (unworkable || r.isNew && r.facts.News.Listened && len(r.states[e.Name]) == 0 && r.facts.Host.Changes > 0):
		l.toStart = cause{"it is meant to be up, and has been without its address", true}
	}
	if l.toStart != (cause{}) && unworkable {
		r.plan.Owed[e.Name] = true
	}
}

// initiateStep has a peer only for a template: any other connection has but one.
func initiateStep(c whack.Connection, peer netip.Addr) step {
	if !c.Template() {
		peer = netip.Addr{}
	}
	return step{op: status.ActionInitiate, addr: peer}
}

func (r *round) planInitiates(s subject) {
	e, c := s.entry, s.conn
	// A tunnel that the keeper leaves on its bridge is one that its peer has brought up since it was taken down.
	down := e.TakenDown() && !slices.ContainsFunc(r.kept[e.Name], func(k state.Kept) bool { return k.Claimed && k.Bridged })
	// A peer can ask for a lease only as the initiator.
	if c.Shunt || c.Leases || c.Group || down {
		s.ladder.toStart, s.ladder.toTell = cause{}, cause{}
		return
	}
	r.beginStart(s)
	r.beginUntilTold(s)
	kept := r.beginForKept(s)
	r.callOffReturned(s)
	r.notePart(s)
	r.beginForDropped(s)
	for key, a := range s.ladder.attempts {
		if key.op == status.ActionInitiate && a.open {
			k, isKept := kept[key]
			r.continueInitiate(s, key, a, k, isKept)
		}
	}
}

// beginStart opens the initiates of a connection that has become workable.
func (r *round) beginStart(s subject) {
	// Facts that have served before may still show a tunnel that we have taken down since, and the initiate would lapse over that.
	if !r.isNew {
		return
	}
	e, c, why := s.entry, s.conn, s.ladder.toStart
	s.ladder.toStart = cause{}
	if why == (cause{}) || c.Opportunistic {
		return
	}
	s.ladder.toTell = why
	var peers []netip.Addr
	if !why.repair {
		peers = e.Peers
	}
	// Libreswan 4 goes on listing a connection as to be up after it has dropped it along with its address.
	startedByPluto := c.Up && e.Up != intent.Yes && !why.repair
	switch {
	case c.Template():
		peers = slices.Concat(peers, e.Targets)
	case len(peers) == 0 && !startedByPluto:
		peers = []netip.Addr{c.Remote.Host}
	}
	for _, peer := range peers {
		notBefore := r.now
		if !r.isInContact(e.Name) {
			notBefore = r.now.Add(bridge.Stagger(e.Role, c.Local.Host, peer))
		}
		s.ladder.begin(initiateStep(c, peer), why, notBefore)
	}
}

// beginUntilTold is for a connection that its peer has brought up before we came to initiate it. Pluto revives only what it
// was told to initiate, so that is still to be done when the tunnel ends. Until then the initiate lapses in each round.
func (r *round) beginUntilTold(s subject) {
	l := s.ladder
	if !s.entry.WantsUp() || s.conn.Up || s.conn.Template() || r.intent.Unread {
		l.toTell = cause{}
	}
	if l.toTell != (cause{}) {
		l.begin(step{op: status.ActionInitiate}, l.toTell, r.now)
	}
}

// beginForKept opens an initiate for each kept tunnel that the connection fits, and returns those tunnels.
func (r *round) beginForKept(s subject) map[step]state.Kept {
	var kept map[step]state.Kept
	for _, k := range r.kept[s.entry.Name] {
		if !k.Claimed || k.Draining || s.conn.Template() && !k.Peer.IsValid() {
			continue
		}
		if kept == nil {
			kept = map[step]state.Kept{}
		}
		key := initiateStep(s.conn, k.Peer)
		kept[key] = k
		s.ladder.begin(key, recovery, r.now.Add(declarerFirst+bridge.Stagger("", s.conn.Local.Host, peerOf(s.conn, key))))
	}
	return kept
}

func peerOf(c whack.Connection, key step) netip.Addr { return cmp.Or(key.addr, c.Remote.Host) }

// isUp reports whether the connection has a working tunnel: with that peer, if one is given.
func (r *round) isUp(name string, peer netip.Addr) bool {
	o := r.facts.Found.Connections[name]
	return o != nil && !r.facts.Found.Removed[name] &&
		slices.ContainsFunc(o.Peers, func(up bridge.Peering) bool { return !peer.IsValid() || up.Peer == peer })
}

// isBusy reports whether pluto is negotiating for the step, or has finished since the kernel was read.
func (r *round) isBusy(name string, key step) bool {
	return slices.ContainsFunc(r.states[name], func(s whack.State) bool {
		justUp := len(s.SAs) > 0 && (!key.addr.IsValid() || s.SAs[0].Dst == key.addr)
		// The listing doesn't say which of a template's peers an exchange is with, so any of them counts.
		return justUp || !s.Settled()
	})
}

// continueInitiate lets an open initiate lapse once it has done its work, and otherwise offers it when it is due.
func (r *round) continueInitiate(s subject, key step, a *attempt, kept state.Kept, isKept bool) {
	e, c := s.entry, s.conn
	told := a.tries > 0 && a.tried.Compare(r.facts.Time) <= 0 && (a.refusal == nil || c.Up)
	passingPeer := c.Template() && !slices.Contains(e.Targets, key.addr)
	switch {
	case key.variant == forgottenVariant && (!r.isIdle(s) || r.isDropped(s)), r.isUp(e.Name, key.addr):
		return
	case passingPeer && !isKept && (c.Opportunistic || a.tries > 0 && !r.now.Before(a.due)):
		return // the peer of a template may well have left for good
	}
	// Once pluto has been told, its own rules take it from there. But a kept tunnel hides the traffic that would make it try again.
	leftToPluto := !isKept && !passingPeer && key.variant != forgottenVariant && !r.isDropped(s)
	a.done = told && leftToPluto
	r.plan.Owed[e.Name] = true
	if !r.isDue(a) {
		return
	}
	if r.isBusy(e.Name, key) || r.intent.Deaf {
		r.postpone(a)
		return
	}
	action := a.describe(s, key, Action{Addr: peerOf(c, key), lends: !s.isAskedFor(key.addr) && !c.Opportunistic})
	if c.Opportunistic {
		action.Traffic = kept.Selector
	}
	r.initiates = append(r.initiates, &initiate{action: action, strikes: e.Strikes})
}

func (r *round) postpone(a *attempt) {
	a.due = r.now.Add(time.Second << min(a.tries, 5))
	r.plan.Next = sooner(r.plan.Next, a.due)
}

// Owes reports whether we have undertaken to bring a connection up.
func (p *Planner) Owes(name string) bool {
	l := p.ladders[name]
	if l == nil {
		return false
	}
	for key, a := range l.attempts {
		if key.op == status.ActionInitiate && a.open {
			return true
		}
	}
	return l.toStart != cause{}
}

// Suspects names the connections that we initiated just before pluto was last heard, and that are not up yet.
func (p *Planner) Suspects(heard time.Time) (names []string) {
	for name, l := range p.ladders {
		for key, a := range l.attempts {
			if key.op == status.ActionInitiate && a.open && a.tries > 0 && heard.Sub(a.tried) < Suspicion {
				names = append(names, name)
				break
			}
		}
	}
	return names
}

// IntentOf adds to what was asked of a connection what we have undertaken ourselves: it stays closed while we are bringing it back.
func (p *Planner) IntentOf(name string, asked bridge.Intent, firstPoll, unread bool) bridge.Intent {
	if unread {
		asked.Routed, asked.Up = false, false // a client may have ended that intent unseen
		return asked
	}
	// The last pluto may have acted on auto=, or left a trap after a down, and died before anybody looked.
	asked.Pending = asked.Pending || firstPoll && (asked.Automatic || asked.TakenDown)
	bringingBack := p.Owes(name) || firstPoll && asked.WasUp
	asked.Up = asked.Up || asked.Known && !asked.Fenced && !asked.TakenDown && bringingBack
	return asked
}

// Returning names the connections that are on their way back to how they were last seen.
func (p Plan) Returning(kept []state.Kept) map[string]bool {
	names := maps.Clone(p.Owed)
	maps.Copy(names, p.OnLoan) // a trap that pluto puts for one of these is no part of how it was
	for name := range p.Lacks {
		names[name] = true
	}
	for _, k := range kept {
		names[k.Name] = names[k.Name] || k.Claimed && !k.Draining
	}
	return names
}
