package session

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
)

// This file enters an edit of the config in the ledger and the kernel, once a pluto has it: a running one, or one that has just started.

// A Purpose is what a pluto's start is to do beyond a recovery.
type Purpose struct {
	// Edit is set if the ledger has yet to be brought in line with the applied config.
	Edit bool
	// Restart is an operator's. It treats all sections as edited ones, and so ends what clients have done to them.
	Restart bool
}

func configOf(setup pluto.Setup) converge.Config {
	return converge.Config{Path: setup.Config, Text: setup.Applied.Text(), Autos: setup.Autos}
}

// Some keeps a long list of names from filling a line of the log or the status.
func Some(names []string) []string {
	const most = 20
	if len(names) > most {
		return append(slices.Clone(names[:most]), fmt.Sprintf("and %d more", len(names)-most))
	}
	return names
}

// loadTakenBack gives a new pluto the sections whose edit has been taken back. The files that it has read have the edit.
func (s *Session) loadTakenBack(ctx context.Context) error {
	setup := s.start.Setup
	sections := setup.Applied.TakenBack()
	if len(sections) == 0 {
		return nil
	}
	// The tap may have come too late to withhold them.
	if err := s.submitEach(ctx, whack.Delete, slices.DeleteFunc(slices.Clone(sections), func(name string) bool { return !s.facts.Loaded.Has(name) })); err != nil {
		return err
	}
	sections = slices.DeleteFunc(sections, func(name string) bool { return setup.Autos[name] == "" })
	if _, err := (Turn{s}).Load(ctx, Turn{s}.Read(ctx, setup.Applied, sections)); err != nil {
		return err
	}
	if _, err := s.listAll(ctx); err != nil {
		return err
	}
	return s.fillGroups(ctx, sections...)
}

// takeConfig comes once a new pluto has all definitions.
func (s *Session) takeConfig() {
	if !s.start.Purpose.Edit {
		s.settleEdit(converge.Edit{}, false)
		return
	}
	ledger, config := s.config.Store.Ledger, configOf(s.start.Setup)
	config.Autos = s.autos()
	edit, _ := converge.Compare(config, ledger.Entries(), ledger.Sections(), nil)
	// What pluto has rejected has no new definition to go by. It keeps its bridge, and shows as stuck.
	edit = edit.Without(func(section string) bool {
		return !s.facts.Loaded.Has(section) && !slices.Contains(edit.Removed, section)
	})
	s.settleEdit(edit, true)

	got := map[string]libreswan.Settings{}
	if config.Autos != nil {
		got[intent.SetupSection] = config.Text.Setup
	}
	for _, name := range slices.AppendSeq(edit.Defined(), maps.Keys(config.Autos)) {
		got[name] = config.Text.Of(name)
	}
	gone := slices.DeleteFunc(slices.Collect(maps.Keys(ledger.Sections())), func(name string) bool {
		_, stillGot := got[name]
		return stillGot || config.Autos != nil && s.facts.Loaded.Has(name)
	})
	ledger.NoteSections(got, gone)
}

// settleEdit brings the kernel's guards and bridges, and the ledger's entries, in line with an edit that pluto has.
// Unless that was ordered, what is kept for connections that pluto lacks waits to be claimed.
func (s *Session) settleEdit(edit converge.Edit, ordered bool) {
	keeper, conns, edited := s.config.Store.Keeper, s.facts.Loaded, edit.Sections()
	s.config.Store.Ledger.KeepClosed(func(name string) bool {
		_, removed := slices.BinarySearch(edit.Removed, whack.Section(name))
		return removed
	})
	if len(edited) > 0 {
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
	s.reconcileWithConfig(ordered)
	s.config.Report.AfterEdit()
	for kind, sections := range map[status.EventKind][]string{status.EventAdded: edit.Added, status.EventChanged: edit.Changed, status.EventRemoved: edit.Removed} {
		for _, section := range sections {
			s.config.Report.Note(section, kind, s.describeEdit(section, kind))
		}
	}
	if !edit.Empty() {
		s.config.Log.Info("the edited config is in force",
			"added", Some(edit.Added), "changed", Some(edit.Changed), "removed", Some(edit.Removed), "unchanged", edit.Unchanged, "setup_changed", edit.Setup)
	}
}

// describeEdit comes while the ledger still has a section's last settings. It leaves out their values, which may be long keys.
func (s *Session) describeEdit(section string, kind status.EventKind) string {
	if kind != status.EventChanged {
		return "by an edit of the config"
	}
	last, _ := s.config.Store.Ledger.Section(section)
	var keys []string
	for _, d := range last.Differences(s.start.Setup.Applied.Text().Of(section)) {
		keys = append(keys, d.Key+"=")
	}
	return "by an edit of " + strings.Join(keys, ", ")
}

// noteSections is for an edit that a running pluto has got.
func (s *Session) noteSections(edit converge.Edit) {
	config := configOf(s.start.Setup)
	got, gone := map[string]libreswan.Settings{}, slices.Clone(edit.Removed)
	for _, section := range edit.Defined() {
		got[section] = config.Text.Of(section)
	}
	for _, section := range edit.Moot {
		if config.Autos[section] == "" {
			gone = append(gone, section)
		} else {
			got[section] = config.Text.Of(section)
		}
	}
	s.config.Store.Ledger.NoteSections(got, gone)
}
