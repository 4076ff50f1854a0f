package converge

import (
	"net/netip"
	"slices"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
)

// This file is for a tunnel that nobody has asked to be up, and that we have initiated only to replace the one that there was.
// Pluto takes any initiate for a wish that it stay up, and no request withdraws that wish and leaves the tunnel. So when the tunnel
// ends, pluto calls the peer again and for good, where bare pluto would have left the connection loaded. We take it down then.
// The same goes for a peer of a template that never answers.

// hangUpVariant is that of the down and the unroute which do so.
const hangUpVariant = 3

// A loan is our initiate of such a tunnel, from when pluto has taken it until it is undone.
type loan struct {
	// tunnel is the ID of the one that has come of it, and over is set once that has ended.
	tunnel uint32
	over   bool
	// unanswered is set until the first has come.
	unanswered bool
	// down is set once pluto has been told so.
	down bool
}

// loans are a connection's, by their peers.
type loans map[netip.Addr]*loan

func (ls loans) anyOver() bool {
	for _, l := range ls {
		if l.over {
			return true
		}
	}
	return false
}

// isAskedFor reports whether the config or a client wants the connection up with that peer.
func (s subject) isAskedFor(peer netip.Addr) bool {
	if s.conn.Template() {
		return slices.Contains(s.entry.Targets, peer)
	}
	return s.entry.WantsUp()
}

// noteDismissals calls off the initiates towards peers whose bridges a client has ended.
func (r *round) noteDismissals(s subject) {
	for _, p := range r.facts.News.Dismissed {
		if !r.isNew || p.Name != s.entry.Name || s.isAskedFor(p.Peer) {
			continue
		}
		delete(s.ladder.attempts, initiateStep(s.conn, p.Peer))
		if l := s.ladder.loans[p.Peer]; l != nil {
			l.over = true
		}
	}
}

func (r *round) planHangUps(s subject) {
	for peer, l := range s.ladder.loans {
		if s.isAskedFor(peer) || s.entry.TakenDown() && !l.over {
			delete(s.ladder.loans, peer)
			continue
		}
		r.plan.OnLoan[s.entry.Name] = !s.conn.Template()
		isWithThePeer := func(st whack.State) bool { return !s.conn.Template() || st.Instance == peer }
		states := slices.DeleteFunc(slices.Clone(r.states[s.entry.Name]), func(st whack.State) bool { return !isWithThePeer(st) })
		if r.isNew {
			r.followLoan(s, peer, l, states)
		}
		// A down would end the peer's call too.
		if l.over && !slices.ContainsFunc(states, whack.State.Answering) {
			r.planHangUp(s, peer, l, states)
		}
	}
}

func (r *round) planHangUp(s subject, peer netip.Addr, l *loan, states []whack.State) {
	e, action := s.entry, Action{Addr: peer}
	key := step{op: status.ActionDown, addr: peer, variant: hangUpVariant}
	switch {
	case l.down:
		// Libreswan 5 puts a trap when it revives a connection. Libreswan 4 leaves one after any tunnel, as it would have without us.
		if !r.options.Quirks.UnrouteTakesDown || s.conn.Template() || e.WantsRoute() || e.Trapped || r.isUp(e.Name, peer) {
			delete(s.ladder.loans, peer)
			return
		}
		key.op = status.ActionUnroute
	case !s.conn.Template():
	case r.options.Quirks.NamesByState && len(states) > 0:
		// Libreswan 5.2 goes on using an instance that a down has freed along with its last state, and may crash over that.
		// An unroute takes it down too, and holds on to it meanwhile.
		key.op, action.Child = status.ActionUnroute, states[0]
	case len(states) == 0 || slices.ContainsFunc(r.states[e.Name], func(st whack.State) bool { return st.Instance.IsValid() && st.Instance != peer }):
		return // only the whole template can be named, and that must wait until pluto calls this peer and has no other
	}
	why := cause{reason: "its tunnel has ended, and it is not meant to be up"}
	r.take(s, key, s.ladder.begin(key, why, r.now), action)
}

// followLoan finds out whether the tunnel has ended. Pluto calls again so quickly that a poll may find the next one in its place.
func (r *round) followLoan(s subject, peer netip.Addr, l *loan, states []whack.State) {
	name := s.entry.Name
	var tunnel bridge.Tunnel
	if o := r.facts.Found.Connections[name]; o != nil {
		tunnel = o.Tunnels[peer]
	}
	_, drifted := r.drift[name]
	switch {
	case l.down:
	case drifted || r.facts.Found.Removed[name]:
		*l = loan{} // it was not the peer that ended it
	case tunnel.ID == 0:
		hasSAs := slices.ContainsFunc(states, func(st whack.State) bool { return len(st.SAs) > 0 })
		neverComes := l.unanswered && s.hasLeft(peer)
		l.over = l.over || !hasSAs && (l.tunnel != 0 || neverComes)
	case tunnel.Answered, l.tunnel == 0 && !l.over:
		*l = loan{tunnel: tunnel.ID}
	case tunnel.ID != l.tunnel:
		l.over = true
	}
}

// tookForLoans enters an action that bears on them.
func (l *ladder) tookForLoans(action Action) {
	switch {
	case action.lends:
		if l.loans == nil {
			l.loans = loans{}
		}
		l.loans[action.Addr] = &loan{unanswered: true}
	case action.Op == status.ActionDown && action.step.variant == hangUpVariant && l.loans[action.Addr] != nil:
		l.loans[action.Addr].down = true
	case action.Op == status.ActionUnroute && action.step.variant == hangUpVariant:
		delete(l.loans, action.Addr)
	case action.restarts, action.Op == status.ActionRenegotiate:
		for _, loan := range l.loans {
			loan.tunnel = 0 // it is we who end that tunnel
		}
	}
}
