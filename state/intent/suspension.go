package intent

import (
	"fmt"
	"maps"
	"slices"

	"pluto-supervisor/internal/whack"
)

// This file has what an operator has suspended. That goes by sections, since pluto loads no part of one.

// IsSuspended reports whether a request for that name would reach a suspended connection.
func (l *Ledger) IsSuspended(name string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.isSuspended(name) || l.isSuspended(whack.Section(name))
}

func (l *Ledger) isSuspended(name string) bool {
	isSo := l.entries[name].Suspended
	for member := range l.members[name] {
		isSo = isSo || l.entries[member].Suspended
	}
	return isSo
}

// TunnelsOf lists the entries of a section. It fails unless that is a section of tunnels.
func (l *Ledger) TunnelsOf(name string) ([]Entry, error) {
	entries := slices.DeleteFunc(l.Reach(name), func(e Entry) bool { return e.Deleted })
	switch {
	case len(entries) == 0:
		return nil, fmt.Errorf(`there is no connection %q: "pluto-supervisor status" lists them`, name)
	case slices.ContainsFunc(entries, func(e Entry) bool { return whack.Section(e.Name) != name }):
		return nil, fmt.Errorf("%q is an alias or a part of a section: name the section, such as %q", name, whack.Section(entries[0].Name))
	case slices.ContainsFunc(entries, func(e Entry) bool { return e.Traffic.Passthrough || e.Traffic.InGroup }):
		return nil, fmt.Errorf("%q is a passthrough or a policy group, and has no peer of its own: edit the config instead", name)
	}
	return entries, nil
}

// Suspend begins or ends the suspension of those entries, and leaves alone those that are as asked. Undo puts them back as they were.
func (l *Ledger) Suspend(entries []Entry, suspended bool) (undo func()) {
	before := map[string]Entry{}
	for _, e := range entries {
		before[e.Name] = e
	}
	names := slices.Sorted(maps.Keys(before))
	l.Update(names, func(e *Entry) {
		if e.Suspended != suspended {
			e.Suspended, e.Resuming = suspended, !suspended
		}
	})
	return func() {
		l.Update(names, func(e *Entry) { e.Suspended, e.Resuming = before[e.Name].Suspended, before[e.Name].Resuming })
	}
}
