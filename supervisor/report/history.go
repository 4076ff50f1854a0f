package report

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/state/chronicle"
)

// This file keeps the history of the connections. Unlike the log, that names each of them however many fail together.

// Note enters an event of a connection or a section, or without a name, of them all.
func (r *Reporter) Note(name string, kind status.EventKind, detail string) {
	r.config.History.Add(status.Event{Time: time.Now(), Connection: status.Text(name), Kind: kind, Detail: status.Text(detail)})
}

// NoteAction enters what we have done to a connection unasked.
func (r *Reporter) NoteAction(name string, action status.Action, reason string) {
	r.config.History.Add(status.Event{Time: time.Now(), Connection: status.Text(name), Kind: status.EventRepair, Reason: string(action), Detail: status.Text(reason)})
}

// NoteRecovery enters the end of a pluto.
func (r *Reporter) NoteRecovery(recovery status.Recovery) {
	r.config.History.Add(status.Event{Time: recovery.Time, Kind: status.EventRestart, Reason: string(recovery.Cause), Detail: status.Text(recovery.Detail)})
}

// History lists the events since a time. With a name, those are of that connection or section, and of all.
func (r *Reporter) History(name string, since time.Time) ([]status.Event, error) {
	isKnown := name == "" || len(r.config.Store.Ledger.Reach(name)) > 0
	events, err := r.config.History.Events(func(e status.Event) bool {
		// An edit is of the whole section.
		isIts := name != "" && e.Connection != "" && (status.IsOf(e.Connection, name) || status.IsOf(status.Text(name), e.Connection))
		isKnown = isKnown || isIts
		return (isIts || name == "" || e.Connection == "") && !e.Time.Before(since)
	})
	if err == nil && !isKnown {
		err = fmt.Errorf(`there is no connection %q, and the history has none: "pluto-supervisor status" lists them`, name)
	}
	return events, err
}

// newPast goes on from where an earlier supervisor has left a connection.
func (r *Reporter) newPast(name string) *past {
	standing := r.inherited[status.Text(name)]
	delete(r.inherited, status.Text(name))
	return &past{up: standing.Up, upChanged: standing.UpChanged, failures: standing.Failures}
}

// noteStandings keeps those of earlier supervisors for a while, since their connections may have yet to be loaded or declared.
func (r *Reporter) noteStandings(lines []status.Connection, now time.Time) {
	const declaredWithin = 10 * time.Minute
	if now.Sub(r.began) > declaredWithin {
		r.inherited = nil
	}
	last := r.config.History.Standings()
	standingOf := func(c status.Connection) chronicle.Standing {
		return chronicle.Standing{Up: c.Up, UpChanged: c.UpChanged, Failures: c.Failures}
	}
	differs := func(c status.Connection) bool { return last[c.Name] != standingOf(c) }
	if len(last) == len(lines)+len(r.inherited) && !slices.ContainsFunc(lines, differs) {
		return
	}
	standings := make(map[string]chronicle.Standing, len(lines))
	maps.Copy(standings, r.inherited)
	for _, c := range lines {
		standings[c.Name] = standingOf(c)
	}
	r.config.History.SetStandings(standings)
}
