package session

import (
	"fmt"
	"maps"
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
	"pluto-supervisor/supervisor/report"
)

// This file has what all the ways of applying an edited config share: a reload, a restart, and any other start of pluto.

func configOf(review pluto.Review) converge.Config {
	return converge.Config{Path: review.Config, Text: review.Text, Autos: review.Autos}
}

func configAtStart(setup pluto.Setup) converge.Config {
	return converge.Config{Path: setup.Config, Text: setup.Text, Autos: setup.Autos}
}

// compare reports false if an edit can't be told, as before the first pluto and on the basic tier.
func compare(ledger *intent.Ledger, config converge.Config, conns *whack.Loaded) (edit converge.Edit, known bool) {
	got := ledger.Sections()
	if _, known = got[intent.SetupSection]; !known || config.Autos == nil {
		return converge.Edit{}, false
	}
	return converge.Compare(config, ledger.Entries(), got, conns), true
}

// Preview says what a reload would do, as far as that can be told without pluto.
func Preview(ledger *intent.Ledger, review pluto.Review) (result status.Reload, known bool) {
	edit, known := compare(ledger, configOf(review), nil)
	if !known {
		return status.Reload{Restart: "the supervisor can't tell what this one has loaded"}, false
	}
	if len(edit.Removed) > 0 && len(review.Emptied) > 0 {
		return Refused(fmt.Errorf("%s is empty, as after a write that was cut short: to remove connections such as %q, put a comment in it",
			review.Emptied[0], edit.Removed[0])), true
	}
	return describe(ledger, edit, review.Text), true
}

// PreviewLosses is for a dry run that asks no pluto. Only pluto knows which subnets a new definition has, so with any the result is not known.
func PreviewLosses(ledger *intent.Ledger, review pluto.Review) (lost []status.Leftover, known bool) {
	edit, known := compare(ledger, configOf(review), nil)
	if len(edit.Defined()) > 0 || !known {
		return nil, known && len(edit.Changed)+len(edit.Removed) == 0
	}
	return foreseeLosses(ledger, edit, nil, review)
}

func foreseeLosses(ledger *intent.Ledger, edit converge.Edit, successors []whack.Connection, review pluto.Review) (lost []status.Leftover, known bool) {
	after, known := ledger.Foresee(edit.Sections(), successors, review.Autos)
	return report.Lost(ledger.Losses(ledger.Entries(), after)), known
}

// Refused is the result of a reload that has changed nothing.
func Refused(why error) status.Reload {
	return status.Reload{Refused: []status.Refusal{{Message: status.Text(why.Error())}}}
}

// describe must come before the ledger has the edit.
func describe(ledger *intent.Ledger, edit converge.Edit, text *libreswan.Text) status.Reload {
	differences := func(name string, after libreswan.Settings) []status.Difference {
		before, _ := ledger.Section(name)
		all := []status.Difference{}
		for _, d := range before.Differences(after) {
			all = append(all, status.Difference{Key: status.Text(d.Key), Old: status.Text(d.Old), New: status.Text(d.New)})
		}
		return all
	}
	result := status.Reload{Added: asText(edit.Added), Removed: asText(edit.Removed), Unchanged: edit.Unchanged}
	for _, name := range edit.Changed {
		result.Changed = append(result.Changed, status.Change{Name: status.Text(name), Settings: differences(name, text.Of(name))})
	}
	if edit.Setup {
		result.Setup, result.Restart = differences(intent.SetupSection, text.Setup), `"config setup" has changed`
	}
	return result
}

func asText(names []string) (texts []string) {
	for _, name := range names {
		texts = append(texts, status.Text(name))
	}
	return texts
}

// Some keeps a long list of names from filling a line of the log or the status.
func Some(names []string) []string {
	const most = 20
	if len(names) > most {
		return append(slices.Clone(names[:most]), fmt.Sprintf("and %d more", len(names)-most))
	}
	return names
}

// takeConfig comes once a new pluto has all definitions. Whatever has been edited since the last one is in force now.
func (s *Session) takeConfig() {
	ledger, config := s.config.Store.Ledger, configAtStart(s.start.Setup)
	config.Autos = s.autos()
	edit, _ := compare(ledger, config, nil)
	// What pluto has rejected has no new definition to go by. It keeps its bridge, and shows as stuck.
	edit = edit.Without(func(section string) bool {
		return !s.facts.Loaded.Has(section) && !slices.Contains(edit.Removed, section)
	})
	s.settleEdit(edit)

	got := map[string]libreswan.Settings{}
	if config.Autos != nil {
		got[intent.SetupSection] = config.Text.Setup
	}
	for _, name := range slices.AppendSeq(edit.Defined(), maps.Keys(config.Autos)) {
		// Unless an operator has asked, a section without auto= has come back as a client last added it.
		if config.Autos[name] != "" || s.editIsOrdered() {
			got[name] = config.Text.Of(name)
		}
	}
	gone := slices.DeleteFunc(slices.Collect(maps.Keys(ledger.Sections())), func(name string) bool {
		_, stillGot := got[name]
		return stillGot || config.Autos != nil && s.facts.Loaded.Has(name)
	})
	ledger.NoteSections(got, gone)
	s.config.Report.Problem(status.ProblemConfig, nil)
}

// editIsOrdered reports whether an operator has asked for the config to be applied.
// If not, a controller may have edited the file and be about to say so.
func (s *Session) editIsOrdered() bool {
	globals := s.config.Store.Ledger.Globals()
	return globals.Reload || globals.Applying
}

// settleEdit brings the kernel's guards and bridges, and the ledger's entries, in line with an edit that pluto has.
func (s *Session) settleEdit(edit converge.Edit) {
	keeper, conns, edited := s.config.Store.Keeper, s.facts.Loaded, edit.Sections()
	s.config.Store.Ledger.KeepClosed(func(name string) bool {
		_, removed := slices.BinarySearch(edit.Removed, whack.Section(name))
		return removed
	})
	if s.editIsOrdered() && len(edited) > 0 {
		var successors []whack.Connection
		ended := maps.Clone(edited)
		for _, section := range edit.Defined() {
			successors = append(successors, conns.MadeOf(section)...)
			// Without its address a connection may list no subnets, and all that it has stays until it does.
			if slices.ContainsFunc(conns.MadeOf(section), func(c whack.Connection) bool { return !c.Parsed || c.Unoriented }) {
				delete(ended, section)
			}
		}
		s.config.Report.KernelError(keeper.Reassign(func(name string) bool { return ended[whack.Section(name)] }, bridge.NewSuccessors(successors)))
	}
	keeper.Outdate(func(name string) bool { return edited[whack.Section(name)] })
	s.reconcileWithConfig()
	s.config.Report.AfterEdit()
	if !edit.Empty() {
		s.config.Log.Info("the edited config is in force",
			"added", Some(edit.Added), "changed", Some(edit.Changed), "removed", Some(edit.Removed), "unchanged", edit.Unchanged, "setup_changed", edit.Setup)
	}
}

// noteClientsAdd comes when a client has had addconn read a connection. If that was from our config, pluto has the section as it is now.
func (s *Session) noteClientsAdd(name string) {
	ledger, section := s.config.Store.Ledger, whack.Section(name)
	if e, _ := ledger.Get(name); !e.FollowsConfig(s.start.Setup.Config) {
		return
	}
	if settings, there := s.config.Installation.Text().Sections[section]; there {
		ledger.NoteSections(map[string]libreswan.Settings{section: settings}, nil)
	}
}

// isEdited reports whether a section in the files differs from what pluto has got.
func (s *Session) isEdited(section string) bool {
	got, _ := s.config.Store.Ledger.Section(section)
	return got != s.config.Installation.Text().Of(section)
}
