package intent

import (
	"maps"

	"pluto-supervisor/internal/libreswan"
)

// This file has the config's sections as they were when pluto got them, which is what tells an edit.

// SetupSection is the name under which "config setup" is among them. No connection has it.
const SetupSection = ""

// Sections returns them all, by name.
func (l *Ledger) Sections() map[string]libreswan.Settings {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.sections)
}

// Section returns one, if it is known.
func (l *Ledger) Section(name string) (settings libreswan.Settings, known bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	settings, known = l.sections[name]
	return settings, known
}

// NoteSections enters those that pluto has got, and drops those that it no longer has.
func (l *Ledger) NoteSections(got map[string]libreswan.Settings, gone []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var r record
	for name, settings := range got {
		if old, known := l.sections[name]; !known || old != settings {
			r.Sections = append(r.Sections, storedSection{Name: name, Settings: string(settings)})
		}
	}
	for _, name := range gone {
		if _, known := l.sections[name]; known {
			r.Sections = append(r.Sections, storedSection{Name: name, Gone: true})
		}
	}
	l.commit(r)
}
