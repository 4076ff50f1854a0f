package intent

import (
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/guard"
)

// This file says which traffic an edit of the config takes out of its tunnel. A reload, its dry run and the log all go by Losses.

// A Loss is traffic that a connection had, and that none has any more. It travels in the clear unless it StaysClosed.
type Loss struct {
	Name string
	guard.Traffic
	StaysClosed bool
}

// Losses compares the entries from before an edit with those after it. What a client has deleted is no loss of the edit's.
func (l *Ledger) Losses(before, after []Entry) (losses []Loss) {
	successors := make(map[string]Entry, len(after))
	for _, e := range after {
		successors[e.Name] = e
	}
	opens := l.OpensOnRemove()
	for _, e := range before {
		next, stays := successors[e.Name]
		if e.Origin == FromWhack || e.Traffic.Passthrough || stays && !next.Traffic.Known() {
			continue
		}
		if lost := e.trafficLostTo(next.Traffic); len(lost.Selectors) > 0 {
			losses = append(losses, Loss{e.Name, lost, e.StaysClosed() && !opens})
		}
	}
	unclosed := noLongerClosed(before, after, successors)
	if losses == nil {
		return unclosed
	}

	inForce, notOpened := coverage{}, coverage{}
	for _, e := range after {
		if e.InForce() {
			inForce.add(e.Traffic)
		}
		if !e.Traffic.Passthrough {
			notOpened.add(e.Traffic)
		}
	}
	for _, c := range l.Closed() {
		notOpened.add(c.Traffic)
	}
	var closed, opened []Loss
	for _, loss := range losses {
		if loss.StaysClosed {
			left := inForce.uncovered(loss.Traffic)
			notOpened.add(left)
			closed = append(closed, Loss{loss.Name, left, true})
		}
	}
	// Even what would have stayed closed is among these if a passthrough covers it.
	for _, loss := range losses {
		opened = append(opened, Loss{loss.Name, notOpened.uncovered(loss.Traffic), false})
	}
	return slices.DeleteFunc(slices.Concat(unclosed, opened, closed), func(loss Loss) bool { return len(loss.Selectors) == 0 })
}

// noLongerClosed has the traffic that a connection still has, but no longer closes: after an edit to auto=add or to a passthrough, say.
func noLongerClosed(before, after []Entry, successors map[string]Entry) (losses []Loss) {
	for _, e := range before {
		next, stays := successors[e.Name]
		next.Peers = e.Peers // a tunnel goes on, and closes it for as long as it lasts
		if stays && e.StaysClosed() && !next.Deleted && next.Traffic.Known() && next.AddedByClient() == e.AddedByClient() && !next.Closes() {
			losses = append(losses, Loss{Name: e.Name, Traffic: e.Traffic.Without(e.trafficLostTo(next.Traffic))})
		}
	}
	if losses == nil {
		return nil
	}
	closing := coverage{}
	for _, e := range after {
		if e.Closes() {
			closing.add(e.Traffic)
		}
	}
	for i := range losses {
		losses[i].Traffic = closing.uncovered(losses[i].Traffic)
	}
	return slices.DeleteFunc(losses, func(loss Loss) bool { return len(loss.Selectors) == 0 })
}

// Foresee gives the entries as they will be once pluto has those connections in place of the edited sections. It changes nothing.
func (l *Ledger) Foresee(edited map[string]bool, successors []whack.Connection, autos map[string]libreswan.Auto) []Entry {
	after := slices.DeleteFunc(l.Entries(), func(e Entry) bool { return edited[whack.Section(e.Name)] })
	for _, c := range successors {
		if section := whack.Section(c.Name); edited[section] {
			last, _ := l.Get(c.Name)
			after = append(after, Entry{Name: c.Name, Origin: FromConfig, Auto: autos[section], Route: last.Route, Traffic: trafficOf(c, last.Traffic)})
		}
	}
	return after
}
