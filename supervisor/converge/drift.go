package converge

import (
	"fmt"
	"slices"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

// driftVariant is that of the down and the unroute which make pluto let go of what the kernel no longer has.
const driftVariant = 1

// planDrift is for a connection whose SAs or policies another process has removed. Pluto still believes in them, so it must be made
// to let go of them first. The lower rungs then route and initiate the connection again, while its guard keeps the selector closed.
func (r *round) planDrift(s subject) {
	name := s.entry.Name
	drift, drifted := r.drift[name]
	// Any other policy may be one that pluto doesn't mean to have. And an old SA is not missed beside a newer one.
	proven := r.facts.Found.Removed[name] || drift.Kind == "sa" && !r.isUp(name, s.conn.Remote.Host)
	if !drifted || !proven {
		return
	}
	why := cause{"the kernel lacks " + drift.Missing, true}
	key := step{op: status.ActionUnroute, variant: driftVariant}
	notBefore := r.now
	switch {
	case s.conn.Template() && drift.Trap:
		// Libreswan 5 never routes a template again that it has once unrouted.
		key.op, notBefore = status.ActionRestart, r.options.LastRestart.Add(restartInterval)
		why.reason = fmt.Sprintf("connection %q could not be routed again after another process had removed its trap", name)
	case s.conn.Template():
		return // whack can't tell its instances apart, and we could not call all of their peers again
	case slices.ContainsFunc(r.states[name], func(s whack.State) bool { return len(s.SAs) > 0 }):
		key.op = status.ActionDown
	}
	r.take(s, key, s.ladder.begin(key, why, notBefore), Action{Cause: status.CauseStuck, restarts: key.op == status.ActionDown || s.conn.Up})
}

// restartAfter has a connection initiated again that we have taken down ourselves.
func (l *ladder) restartAfter(action Action) {
	if action.restarts {
		l.toStart = cause{action.Reason, true}
		delete(l.attempts, step{op: status.ActionInitiate})
	}
}
