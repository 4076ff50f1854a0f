// Package intent stores what the config and the clients have asked for, and the traffic of each connection.
package intent

import (
	"cmp"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"sync"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/guard"
)

// A Ledger is what pluto has been told. A change is in its file before the method returns; if the file
// can't be written, it lives on in memory and EnsureStored says so. Any goroutine may call it.
type Ledger struct {
	mu      sync.Mutex
	journal journal
	entries map[string]Entry
	members map[string]map[string]bool // names by group
	// order has the entries' names in the order of their declaration. It is nil after a change to that.
	order    []string
	globals  Globals
	settings settings
	sections map[string]libreswan.Settings
	// closed has what edits have left closed, by the name of the connection that it was. With opensRemoved, they leave nothing.
	closed       map[string][]guard.Traffic
	opensRemoved bool
	// guardsChanged hears of each change that the guards depend on.
	guardsChanged wait.Nudge
	serial        uint64
	lastAdd       lastAdd
	err           error
}

// OpenLedger loads the ledger of this epoch from dir. An error reports damage; the ledger works all the same.
func OpenLedger(dir, epoch string) (*Ledger, error) {
	l := &Ledger{journal: journal{path: ledgerPath(dir), epoch: epoch}, guardsChanged: wait.NewNudge()}
	l.empty()
	records, err := l.journal.read()
	for _, r := range records {
		l.absorb(r)
	}
	l.compact()
	return l, err
}

func (l *Ledger) empty() {
	l.entries, l.members, l.sections = map[string]Entry{}, map[string]map[string]bool{}, map[string]libreswan.Settings{}
	l.globals, l.settings, l.order = Globals{}, newSettings(), nil
	l.closed = map[string][]guard.Traffic{}
}

func ledgerPath(dir string) string { return filepath.Join(dir, "ledger") }

// RemoveLedger makes sure that nothing is replayed from dir.
func RemoveLedger(dir string) error {
	if err := os.Remove(ledgerPath(dir)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (l *Ledger) absorb(r record) {
	if l.changesGuards(r) {
		l.guardsChanged.Send()
	}
	for _, c := range r.Closed {
		if l.closed[c.Name] = c.Traffic; len(c.Traffic) == 0 {
			delete(l.closed, c.Name)
		}
	}
	for _, name := range r.Drop {
		l.unlink(name)
		l.order = nil
	}
	for _, e := range r.Put {
		if old, known := l.entries[e.Name]; !known || old.Serial != e.Serial {
			l.order = nil
		}
		l.unlink(e.Name)
		l.entries[e.Name], l.serial = e, max(l.serial, e.Serial)
		for _, group := range e.groups() {
			if l.members[group] == nil {
				l.members[group] = map[string]bool{}
			}
			l.members[group][e.Name] = true
		}
	}
	for _, serial := range r.Unset {
		l.settings.drop(serial)
	}
	for _, s := range r.Set {
		l.settings.put(s)
	}
	for _, s := range r.Sections {
		if s.Gone {
			delete(l.sections, s.Name)
		} else {
			l.sections[s.Name] = libreswan.Settings(s.Settings)
		}
	}
	if r.Globals != nil {
		l.globals = r.Globals.Globals
	}
}

func (l *Ledger) unlink(name string) {
	for _, group := range l.entries[name].groups() {
		if delete(l.members[group], name); len(l.members[group]) == 0 {
			delete(l.members, group)
		}
	}
	delete(l.entries, name)
}

func (l *Ledger) commit(r record) {
	for i, e := range r.Put {
		r.Put[i].Resuming = e.Resuming && e.WantsUp() && !e.Idle() && len(e.Peers) == 0
	}
	dropped := map[string]bool{}
	for _, name := range r.Drop {
		dropped[name] = true
	}
	r.Put = slices.DeleteFunc(r.Put, func(e Entry) bool { return !dropped[e.Name] && reflect.DeepEqual(e, l.entries[e.Name]) })
	if len(r.Put)+len(r.Drop)+len(r.Set)+len(r.Unset)+len(r.Sections)+len(r.Closed) == 0 && r.Globals == nil {
		return
	}
	l.absorb(r)
	if l.journal.file == nil || l.journal.append(r) != nil || l.journal.bloated(len(l.entries)+len(l.settings.group)+len(l.sections)+len(l.closed)) {
		l.compact()
	}
}

func (l *Ledger) compact() {
	records := []record{{Globals: &storedGlobals{Globals: l.globals}}}
	for _, s := range l.settings.sorted() {
		records = append(records, record{Set: []Setting{s}})
	}
	for _, e := range l.sorted() {
		records = append(records, record{Put: []Entry{e}})
	}
	for name, settings := range l.sections {
		records = append(records, record{Sections: []storedSection{{Name: name, Settings: string(settings)}}})
	}
	l.err = l.journal.rewrite(append(records, l.closedRecords()...))
	if l.journal.file != nil {
		l.err = nil // a file that is still open has every change, and is at worst longer than it need be
	}
}

func (l *Ledger) sorted() []Entry {
	if l.order == nil {
		l.order = declarationOrder(l.entries)
	}
	entries := make([]Entry, len(l.order))
	for i, name := range l.order {
		entries[i] = l.entries[name]
	}
	return entries
}

func declarationOrder(entries map[string]Entry) []string {
	type place struct {
		serial uint64
		name   string
	}
	places := make([]place, 0, len(entries))
	for name, e := range entries {
		places = append(places, place{e.Serial, name})
	}
	slices.SortFunc(places, func(a, b place) int { return cmp.Or(cmp.Compare(a.serial, b.serial), cmp.Compare(a.name, b.name)) })
	names := make([]string, len(places))
	for i, p := range places {
		names[i] = p.name
	}
	return names
}

// reach lists the entries that a request for name acts on.
func (l *Ledger) reach(name string) []Entry {
	var entries []Entry
	if e, ok := l.entries[name]; ok {
		entries = append(entries, e)
	}
	for _, member := range slices.Sorted(maps.Keys(l.members[name])) {
		entries = append(entries, l.entries[member])
	}
	return entries
}

// EnsureStored writes the file anew if it is out of date, or if another process has removed or changed it. It returns why it can't.
func (l *Ledger) EnsureStored() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	disturbed := l.journal.disturbed()
	if disturbed {
		l.journal.closeFile()
	}
	if l.err != nil || disturbed {
		l.compact()
	} else if l.journal.file != nil {
		l.journal.reserve()
	}
	return l.err
}

// Entries lists all in the order of their declaration.
func (l *Ledger) Entries() []Entry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.sorted()
}

// Serial is that of the latest entry.
func (l *Ledger) Serial() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.serial
}

// Get finds one entry.
func (l *Ledger) Get(name string) (Entry, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e, ok := l.entries[name]
	return e, ok
}

// Reach lists the entries that a request for name acts on: its own, and those that have it as an alias.
func (l *Ledger) Reach(name string) []Entry {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.reach(name)
}

// Globals returns what belongs to no connection.
func (l *Ledger) Globals() Globals {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.globals
}

// UpdateGlobals changes them.
func (l *Ledger) UpdateGlobals(change func(*Globals)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	globals := l.globals
	if change(&globals); globals != l.globals {
		l.commit(record{Globals: &storedGlobals{Globals: globals}})
	}
}

// Update changes the named entries, as far as they exist.
func (l *Ledger) Update(names []string, change func(*Entry)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var r record
	for _, name := range names {
		if e, ok := l.entries[name]; ok {
			change(&e)
			r.Put = append(r.Put, e)
		}
	}
	l.commit(r)
}

// Drop forgets entries, and the sections of which none is left.
func (l *Ledger) Drop(names []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.commit(record{Drop: names})
	var r record
	for _, name := range names {
		section := whack.Section(name)
		if _, known := l.sections[section]; known && len(l.reach(section)) == 0 {
			r.Sections = append(r.Sections, storedSection{Name: section, Gone: true})
		}
	}
	l.commit(r)
}

// Revise offers every entry to change, and drops those for which that returns false.
func (l *Ledger) Revise(change func(*Entry) (keep bool)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var r record
	for _, e := range l.entries {
		before := e
		if !change(&e) {
			r.Drop = append(r.Drop, e.Name)
		} else if !reflect.DeepEqual(e, before) {
			r.Put = append(r.Put, e)
		}
	}
	l.commit(r)
}

// Clear forgets everything, for a teardown.
func (l *Ledger) Clear() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.journal.close()
	l.empty()
	l.err = nil
	return RemoveLedger(filepath.Dir(l.journal.path))
}

// Close releases the file.
func (l *Ledger) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.journal.close()
}
