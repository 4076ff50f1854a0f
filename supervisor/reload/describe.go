package reload

import (
	"strings"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
	"pluto-supervisor/supervisor/report"
	"pluto-supervisor/supervisor/session"
)

// This file says how a config differs from what pluto has.

// unknownEdit is the reason for a restart where that can't be told.
const unknownEdit = "the supervisor can't tell what this one has loaded"

func configOf(review pluto.Review) converge.Config {
	return converge.Config{Path: review.Config.Root, Text: review.Config.Text(), Autos: review.Autos}
}

func (r *Reloader) compare(review pluto.Review, conns *whack.Loaded) (edit converge.Edit, known bool) {
	ledger := r.config.Store.Ledger
	return converge.Compare(configOf(review), ledger.Entries(), ledger.Sections(), conns)
}

// preview says what a reload would do, as far as that can be told without pluto.
func (r *Reloader) preview(review pluto.Review) status.Reload {
	edit, known := r.compare(review, nil)
	if !known {
		return status.Reload{Restart: unknownEdit}
	}
	return describe(r.config.Store.Ledger, edit, review.Config.Text())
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
	result := status.Reload{Added: status.Texts(edit.Added), Removed: status.Texts(edit.Removed), Unchanged: edit.Unchanged}
	for _, name := range edit.Changed {
		result.Changed = append(result.Changed, status.Change{Name: status.Text(name), Settings: differences(name, text.Of(name))})
	}
	if edit.Setup {
		result.Setup, result.Restart = differences(intent.SetupSection, text.Setup), `"config setup" has changed`
	}
	return result
}

// foreseeLosses is for a dry run. Only a pluto knows which subnets a new definition has.
func (j *job) foreseeLosses(edit converge.Edit) {
	if j.candidate.Rehearsed == nil && len(edit.Defined()) > 0 {
		j.result.LostUnknown = len(edit.Changed)+len(edit.Removed) > 0
		return
	}
	ledger := j.config.Store.Ledger
	after := ledger.Foresee(edit.Sections(), j.candidate.successors(edit), j.candidate.Autos)
	j.result.Lost = report.Lost(ledger.Losses(ledger.Entries(), after))
}

// successors are the connections that the rehearsal has made of an edit's new definitions.
func (c candidate) successors(edit converge.Edit) (successors []whack.Connection) {
	for _, section := range edit.Defined() {
		successors = append(successors, c.Rehearsed.MadeOf(section)...)
	}
	return successors
}

// sumUp is empty if there is no difference.
func sumUp(preview status.Reload) string {
	var changed, parts []string
	for _, c := range preview.Changed {
		changed = append(changed, c.Name)
	}
	for _, kind := range []struct {
		verb  string
		names []string
	}{{"added", preview.Added}, {"changed", changed}, {"removed", preview.Removed}} {
		if len(kind.names) > 0 {
			parts = append(parts, kind.verb+": "+strings.Join(session.Some(kind.names), ", "))
		}
	}
	if len(preview.Setup) > 0 {
		parts = append(parts, "changed: config setup")
	}
	return strings.Join(parts, "; ")
}
