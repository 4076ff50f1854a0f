package reload

// This file is for the sections that pluto rejects although they have passed: there was no rehearsal, or that lacked what clients have declared.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
)

// putBack gives them their last definitions again, while their tunnels are on their bridges. It returns those that had one.
func (a *application) putBack(ctx context.Context, rejected map[string]string) (restored []string, err error) {
	if len(rejected) == 0 {
		return nil, nil
	}
	text, sections := a.candidate.Config.Text(), slices.Sorted(maps.Keys(rejected))
	for _, section := range sections {
		a.rejections = append(a.rejections, refusalsOf([]status.Fault{pluto.Rejection(text, section, rejected[section])})...)
	}
	// A rename with a mistake in it must not end the tunnel under its old name.
	successorOf := a.successorOf()
	for _, c := range a.handover.Interrupted {
		old, renamed := whack.Section(c.Name), whack.Section(successorOf(c))
		if slices.Contains(a.edit.Removed, old) && rejected[renamed] != "" && !slices.Contains(sections, old) {
			sections = append(sections, old)
			message := fmt.Sprintf("conn %s: it is not removed, since %q may be its new name: mend that section or take it out", old, renamed)
			a.rejections = append(a.rejections, status.Refusal{Name: status.Text(old), Message: status.Text(message)})
		}
	}
	a.leaveOut(sections)

	sections = slices.DeleteFunc(sections, func(section string) bool { return a.before == nil || a.before.Text().Of(section) == text.Of(section) })
	if len(sections) == 0 {
		return nil, nil
	}
	a.candidate.Autos = libreswan.AutosTakingBack(a.candidate.Autos, sections, a.autosBefore)
	if !a.commit(a.applied, a.applied.TakingBack(sections, a.before)) {
		return nil, errors.New("a restart has applied another config meanwhile")
	}
	a.candidate.Config, a.edit.Moot = a.applied, slices.Concat(a.edit.Moot, sections)

	restored = slices.DeleteFunc(sections, func(section string) bool { return !a.wasLoaded(section) })
	_, err = a.turn.Load(ctx, a.turn.Read(ctx, a.applied, restored)) // one that pluto rejects again shows as stuck
	return restored, err
}

// wasLoaded reports whether pluto had a section when the job began, or was meant to.
func (a *application) wasLoaded(section string) bool {
	isDeleted := slices.ContainsFunc(a.config.Store.Ledger.Reach(section), func(e intent.Entry) bool { return e.Deleted })
	return a.facts.Loaded.Has(section) || a.autosBefore[section] != "" && !isDeleted
}

// leaveOut takes sections out of the edit, and out of what the result says of it.
func (a *application) leaveOut(sections []string) {
	isLeftOut := func(name string) bool { return slices.Contains(sections, name) }
	a.edit = a.edit.Without(isLeftOut)
	a.result.Added, a.result.Removed = slices.DeleteFunc(a.result.Added, isLeftOut), slices.DeleteFunc(a.result.Removed, isLeftOut)
	a.result.Changed = slices.DeleteFunc(a.result.Changed, func(c status.Change) bool { return isLeftOut(c.Name) })
}

// PutBackAfterStart comes when a pluto is ready. It fails if the start has brought an edit that this pluto rejects.
func (r *Reloader) PutBackAfterStart(ctx context.Context) (err error) {
	r.inTurn(ctx, func() {
		j := r.unrehearsed.Swap(nil)
		if j == nil || j.applied != r.config.Store.Applied.Config() {
			return
		}
		var earlier pluto.Review
		if earlier, err = r.config.Installation.Review(ctx, j.before, pluto.Depth{}); err != nil {
			return
		}
		j.autosBefore = earlier.Autos
		err = j.seeThrough(ctx, func(context.Context) error { return nil })
		// Otherwise pluto has lacked those sections before too.
		if isPutBack := j.applied != j.files.Config; isPutBack {
			err = status.Reload{Refused: j.rejections}.Err()
			r.noteFiles(j.files, err)
		}
	})
	return err
}
