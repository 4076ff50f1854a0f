package intent

import (
	"bytes"
	"cmp"
	"slices"

	"pluto-supervisor/internal/whack"
)

// A Setting is a request for the whole of pluto, such as a public key or the DDoS mode. Its slices are never changed in place.
type Setting struct {
	// Serial is its place in the order of the settings, which build on each other.
	Serial uint64 `json:"serial"`
	// These are those of whack.Setting. Format 1 has no Overrides, so nothing but a repetition replaces its settings.
	Option    string `json:"option,omitempty"`
	Group     string `json:"group,omitempty"`
	Overrides uint64 `json:"overrides,omitempty"`
	Needs     uint64 `json:"needs,omitempty"`
	Toggle    bool   `json:"toggle,omitempty"`
	Recording
}

// Encoded returns the setting as a build has encoded it, in the same place and with the same arguments.
func (s Setting) Encoded(as whack.Setting, build string) Setting {
	s.Option, s.Group, s.Toggle = as.Option, as.Group, as.Toggle
	s.Overrides, s.Needs = as.Overrides, as.Needs
	s.Requests, s.Build = nil, build
	if as.Bytes != nil {
		s.Requests = [][]byte{as.Bytes}
	}
	return s
}

// repeats reports whether a setting says the same as an earlier one, or gives the same option a value.
func (s Setting) repeats(earlier Setting) bool {
	return s.Option != "" && s.Option == earlier.Option || slices.EqualFunc(s.Requests, earlier.Requests, bytes.Equal)
}

// settings are those that still have an effect, by group, and in order within each.
type settings struct {
	groups map[string][]Setting
	group  map[uint64]string // by serial
	// options counts the settings of each option.
	options map[string]int
	serial  uint64
}

func newSettings() settings {
	return settings{groups: map[string][]Setting{}, group: map[uint64]string{}, options: map[string]int{}}
}

func (s *settings) put(setting Setting) {
	s.drop(setting.Serial)
	members := s.groups[setting.Group]
	at, _ := slices.BinarySearchFunc(members, setting, bySerial)
	s.groups[setting.Group] = slices.Insert(members, at, setting)
	s.group[setting.Serial] = setting.Group
	s.options[setting.Option]++
	s.serial = max(s.serial, setting.Serial)
}

func (s *settings) drop(serial uint64) {
	group, there := s.group[serial]
	if !there {
		return
	}
	delete(s.group, serial)
	at := slices.IndexFunc(s.groups[group], func(member Setting) bool { return member.Serial == serial })
	s.options[s.groups[group][at].Option]--
	s.groups[group] = slices.Delete(s.groups[group], at, at+1)
	if len(s.groups[group]) == 0 {
		delete(s.groups, group)
	}
}

func bySerial(a, b Setting) int { return cmp.Compare(a.Serial, b.Serial) }

func (s *settings) sorted() []Setting {
	var all []Setting
	for _, members := range s.groups {
		all = append(all, members...)
	}
	slices.SortFunc(all, bySerial)
	return all
}

// undoneBy finds the settings that have no effect any more once latest follows them: those whose every part a later one
// decides before any needs it, and of those that have no parts, the ones that it repeats.
func (s *settings) undoneBy(latest Setting) (serials []uint64) {
	decided := latest.Overrides &^ latest.Needs
	for _, earlier := range slices.Backward(s.groups[latest.Group]) {
		undone := earlier.Overrides&^decided == 0
		if earlier.Overrides == 0 {
			undone = decided == whack.OverridesAll || latest.repeats(earlier)
		}
		if undone {
			serials = append(serials, earlier.Serial)
			continue
		}
		decided = (decided | earlier.Overrides) &^ earlier.Needs
	}
	return serials
}

// Settings lists them in the order in which a new pluto must get them.
func (l *Ledger) Settings() []Setting {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.settings.sorted()
}

// HasSetting reports whether a client has given that option a value.
func (l *Ledger) HasSetting(option string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.settings.options[option] > 0
}

// ReplaceSetting puts a setting in the place of the one with its serial.
func (l *Ledger) ReplaceSetting(setting Setting) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.commit(record{Set: []Setting{setting}})
}

// DropSetting forgets a setting.
func (l *Ledger) DropSetting(serial uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.commit(record{Unset: []uint64{serial}})
}
