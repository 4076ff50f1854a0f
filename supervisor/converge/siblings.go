package converge

import (
	"slices"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

// When an IKE SA ends, Libreswan 4 revives the connection that owned it. It forgets the other connections whose Child SAs,
// or requests for one, were under that IKE SA. And when it drops its own exchange because the peer's has brought an IKE SA,
// it forgets the Child SA that it was to ask for. This file initiates those again.

const (
	// forgottenVariant is that of the initiate for a connection that pluto has not revived although it should have.
	forgottenVariant = 1
	// orphanVariant is that of the down for a Child SA without its IKE SA.
	orphanVariant = 2
	// droppedAfter leaves pluto the time to replace a Child SA by itself.
	droppedAfter = time.Second
	// forgottenAfter is longer than pluto ever waits before it revives a connection.
	forgottenAfter = 6 * time.Minute
)

// A part is what a connection was last seen to have in its peer's IKE SAs. The zero one is for a connection never seen with a state.
type part int

const (
	// An owner has an IKE SA of its own, established or not. A guest has only what lies under another connection's.
	owner part = iota + 1
	guest
)

// notePart follows a connection for as long as pluto means to keep it up.
func (r *round) notePart(s subject) {
	l, states := s.ladder, r.states[s.entry.Name]
	exchange := slices.IndexFunc(states, func(st whack.State) bool { return !st.IsChild() && !st.Settled() })
	superseded := l.ownExchange != 0 && !r.serials[l.ownExchange] && len(states) > 0 && onlyIKESAs(states)
	switch {
	case !r.options.Quirks.DropsSiblings, s.ladder.loans.anyOver(), !s.conn.Up && !r.planner.Owes(s.entry.Name):
		l.part, l.ownExchange = 0, 0
	case exchange >= 0:
		l.part, l.ownExchange = owner, states[exchange].Serial
	case superseded: // the IKE SA has its name, but is the peer's doing
		l.part = guest
	case slices.ContainsFunc(states, func(st whack.State) bool { return !st.IsChild() }):
		l.part, l.ownExchange = owner, 0
	case len(states) > 0:
		l.part, l.ownExchange = guest, 0
	}
}

// onlyIKESAs reports whether there is neither a Child SA among the states nor any exchange that could bring one.
func onlyIKESAs(states []whack.State) bool {
	return !slices.ContainsFunc(states, func(st whack.State) bool { return !st.IsIKE() })
}

// planOrphan is for a Child SA that pluto goes on listing after it has deleted its IKE SA, with which the peer has deleted it too.
// Pluto takes the connection for up, so that must end before an initiate does anything.
func (r *round) planOrphan(s subject) {
	if !r.options.Quirks.DropsSiblings || !s.conn.Up || s.conn.Template() {
		return
	}
	orphaned := false
	for _, child := range r.states[s.entry.Name] {
		if child.IsIKE() {
			continue
		}
		// In IKEv1 a Child SA may outlive its IKE SA.
		if !child.IsIKEv2Child() || child.Parent == 0 || r.serials[child.Parent] {
			return
		}
		orphaned = true
	}
	if orphaned {
		key := step{op: status.ActionDown, variant: orphanVariant}
		why := cause{"pluto has deleted its IKE SA along with another connection", true}
		r.take(s, key, s.ladder.begin(key, why, r.now), Action{restarts: true})
	}
}

// isIdle reports whether pluto means to keep a connection up, and shows no sign of trying.
// The list of connections may be from before our own initiate, which is what made pluto want that.
func (r *round) isIdle(s subject) bool {
	ours := s.ladder.opened(step{op: status.ActionInitiate})
	toBeUp := s.conn.Up || ours != nil && ours.tries > 0
	toBeUp = toBeUp && !s.ladder.loans.anyOver()
	return r.options.Quirks.DropsSiblings && toBeUp && !s.conn.GivesUp && !s.conn.Template() && onlyIKESAs(r.states[s.entry.Name])
}

// isDropped reports whether an idle connection is one that pluto will not revive.
func (r *round) isDropped(s subject) bool {
	// A request for a Child SA can come and go between two polls.
	unseenGuest := s.ladder.part == 0 && r.peersWithIKE[s.conn.Remote.Host]
	return r.isIdle(s) && (s.ladder.part == guest || unseenGuest)
}

func (r *round) beginForDropped(s subject) {
	switch {
	case r.isDropped(s):
		why := cause{"it is meant to be up, and pluto retries only the connection that owns an IKE SA", true}
		s.ladder.begin(step{op: status.ActionInitiate}, why, r.now.Add(droppedAfter))
	case r.isIdle(s):
		why := cause{"it is meant to be up, and pluto has stopped trying", true}
		s.ladder.begin(step{op: status.ActionInitiate, variant: forgottenVariant}, why, r.now.Add(forgottenAfter))
	}
}
