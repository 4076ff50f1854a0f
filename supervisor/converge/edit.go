package converge

import (
	"maps"
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
)

// This file compares the config's files with the intent.

// A Config is what the files say now.
type Config struct {
	Path  string
	Text  *libreswan.Text
	Autos map[string]libreswan.Auto
}

// An Edit is how a Config differs from what pluto has. The lists have sorted names of sections.
type Edit struct {
	Added, Changed, Removed []string
	Unchanged               int
	// Moot has the edited sections that pluto needs no word of: a client has given the name another definition, or has deleted what is removed.
	Moot []string
	// Setup is set if "config setup" differs.
	Setup bool
}

// Empty reports whether there is nothing to apply.
func (e Edit) Empty() bool { return len(e.Added)+len(e.Changed)+len(e.Removed) == 0 && !e.Setup }

// Defined lists the sections that get a definition.
func (e Edit) Defined() []string { return slices.Concat(e.Added, e.Changed) }

// Sections has the names of all three lists.
func (e Edit) Sections() map[string]bool {
	sections := map[string]bool{}
	for _, name := range slices.Concat(e.Added, e.Changed, e.Removed) {
		sections[name] = true
	}
	return sections
}

// Without leaves some sections out of the three lists.
func (e Edit) Without(leftOut func(section string) bool) Edit {
	e.Added = slices.DeleteFunc(slices.Clone(e.Added), leftOut)
	e.Changed = slices.DeleteFunc(slices.Clone(e.Changed), leftOut)
	e.Removed = slices.DeleteFunc(slices.Clone(e.Removed), leftOut)
	return e
}

// A use is what the ledger has under one section's name.
type use struct {
	// taken is set if a client has given the name a definition from elsewhere, and present if the config's is meant to be loaded.
	taken, present, deleted bool
	// added is set if a client has had addconn read the section, and seen if we know that it read our files.
	added, seen bool
	idle        bool
}

func usesOf(entries []intent.Entry, config string) map[string]use {
	uses := map[string]use{}
	for _, e := range entries {
		u := uses[whack.Section(e.Name)]
		switch {
		case e.Deleted:
			u.deleted = true
		case len(e.Requests) == 0 && e.Origin != intent.FromConfig && whack.Section(e.Name) != e.Name:
			// Pluto has made it of a client's definition, whose entry speaks for it.
		case !e.FollowsConfig(config):
			u.taken = true
		default:
			u.present, u.idle = true, u.idle || e.Idle()
			u.added = u.added || e.Origin == intent.FromAddconn
			u.seen = u.seen || e.Origin == intent.FromAddconn && !e.Anonymous
		}
		uses[whack.Section(e.Name)] = u
	}
	return uses
}

// Compare finds the edit. The ledger has the entries, and the sections as pluto got them.
// With a list of connections, a section that pluto should have and lacks counts as added, so that it is tried again.
// It reports false if an edit can't be told, as before the first pluto and on the basic tier.
func Compare(config Config, entries []intent.Entry, got map[string]libreswan.Settings, conns *whack.Loaded) (_ Edit, known bool) {
	if _, known = got[intent.SetupSection]; !known || config.Autos == nil {
		return Edit{}, false
	}
	uses := usesOf(entries, config.Path)
	names := slices.AppendSeq(slices.Collect(maps.Keys(uses)), maps.Keys(config.Autos))
	slices.Sort(names)
	edit := Edit{Setup: got[intent.SetupSection] != config.Text.Setup}
	for _, name := range slices.Compact(names) {
		u := uses[name]
		before, had := got[name]
		_, inFile := config.Text.Sections[name]
		// Pluto ignores a section without auto=, but a client may have it loaded.
		wanted := config.Autos[name] != "" || u.added && inFile
		missing := conns != nil && u.present && !u.idle && !conns.Has(name)
		switch {
		case u.taken && (had != wanted || wanted && before != config.Text.Of(name)):
			edit.Moot = append(edit.Moot, name)
		case u.taken:
		case !wanted && u.present && (had || u.seen):
			edit.Removed = append(edit.Removed, name)
		case !wanted && had:
			edit.Moot = append(edit.Moot, name)
		case !wanted:
		case had && before == config.Text.Of(name) && (u.present || u.deleted) && !missing:
			edit.Unchanged++
		case had && u.present && !missing:
			edit.Changed = append(edit.Changed, name)
		default:
			edit.Added = append(edit.Added, name)
		}
	}
	return edit, true
}
