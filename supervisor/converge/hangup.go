package converge

import (
	"net/netip"
	"slices"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// This file is for a connection that is not meant to be up, and that we have initiated only to replace the tunnel that it had.
// Pluto takes any initiate for a wish that it stay up, and no request withdraws that wish and leaves the tunnel. So when the tunnel
// ends, pluto calls the peer again and for good, where bare pluto would have left the connection loaded. We take it down then.

// hangUpVariant is that of the down and the unroute which do so.
const hangUpVariant = 3

// A loan is our initiate of such a connection, from when pluto has taken it until it is undone.
type loan struct {
	open bool
	// tunnel is the one that has come of it, as in an Observation, and over is set once that has ended.
	tunnel uint32
	over   bool
	// down is set once pluto has been told so.
	down bool
}

// noteDismissals calls off the initiates towards peers whose bridges a client has ended.
func (r *round) noteDismissals(s subject) {
	for _, p := range r.facts.News.Dismissed {
		if !r.isNew || p.Name != s.entry.Name {
			continue
		}
		if s.conn.Template() && !slices.Contains(s.entry.Targets, p.Peer) || !s.entry.WantsUp() {
			delete(s.ladder.attempts, initiateStep(s.conn, p.Peer))
			s.ladder.loan.over = s.ladder.loan.open
		}
	}
}

func (r *round) planHangUp(s subject) {
	e, l := s.entry, &s.ladder.loan
	if e.WantsUp() || e.TakenDown() && !l.over {
		*l = loan{}
	}
	if !l.open {
		return
	}
	r.plan.OnLoan[e.Name] = true
	if r.isNew {
		r.followLoan(e.Name, l)
	}
	// A down would end the peer's call too.
	if !l.over || slices.ContainsFunc(r.states[e.Name], whack.State.Answering) {
		return
	}

	why := cause{reason: "its tunnel has ended, and it is not meant to be up"}
	key := step{op: health.ActionDown, variant: hangUpVariant}
	if l.down {
		// Libreswan 5 puts a trap when it revives a connection. Libreswan 4 leaves one after any tunnel, as it would have without us.
		if !r.options.Quirks.UnrouteTakesDown || e.WantsRoute() || e.Trapped || r.isUp(e.Name, netip.Addr{}) {
			*l = loan{}
			return
		}
		key.op = health.ActionUnroute
	}
	r.take(s, key, s.ladder.begin(key, why, r.now), Action{})
}

// followLoan finds out whether the tunnel has ended. Pluto calls again so quickly that a survey may find the next one in its place.
func (r *round) followLoan(name string, l *loan) {
	o := r.facts.Found.Connections[name]
	_, drifted := r.drift[name]
	switch {
	case l.down:
	case drifted || r.facts.Found.Removed[name]:
		l.tunnel, l.over = 0, false // it was not the peer that ended it
	case o == nil || o.Tunnel == 0:
		hasSAs := slices.ContainsFunc(r.states[name], func(st whack.State) bool { return len(st.SAs) > 0 })
		l.over = l.over || l.tunnel != 0 && !hasSAs
	case o.Role == state.Responder, l.tunnel == 0 && !l.over:
		l.tunnel, l.over = o.Tunnel, false
	case o.Tunnel != l.tunnel:
		l.over = true
	}
}

// took enters an action that bears on the loan.
func (l *loan) took(action Action) {
	switch {
	case action.Op == health.ActionInitiate && action.lends:
		*l = loan{open: true}
	case action.Op == health.ActionDown && action.step.variant == hangUpVariant:
		l.down = true
	case action.Op == health.ActionUnroute && action.step.variant == hangUpVariant:
		*l = loan{}
	case action.restarts, action.Op == health.ActionRenegotiate:
		l.tunnel = 0 // it is we who end that tunnel
	}
}
