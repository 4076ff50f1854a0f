package reload

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/supervisor/converge"
	"pluto-supervisor/supervisor/session"
)

// This file decides how a running pluto gets an edit, or that it takes a new one.

// decide changes nothing.
func (a *application) decide() {
	review := a.candidate.Review
	edit, known := a.compare(review, a.facts.Loaded)
	if !known {
		if a.applied == nil || a.turn.Setup().Applied.Digest() != review.Config.Digest() {
			a.restart = unknownEdit
		}
		return
	}
	// Pluto lacks these, and would reject them again.
	isHopeless := func(section string) bool { return review.Rejects(section) && !a.facts.Loaded.Has(section) }
	a.edit = edit.Without(isHopeless)
	a.edit.Moot = slices.Concat(edit.Moot, slices.DeleteFunc(edit.Defined(), func(section string) bool { return !isHopeless(section) }))
	a.handover = converge.PlanHandover(a.edit, a.facts, a.successorOf())
	a.groups = a.facts.EditedGroups(a.edit, review.Rehearsed)

	var obstacle string
	obstacle, a.routeOwners = a.turn.Obstacle(a.handover)
	switch {
	case a.edit.Setup:
		a.restart = `"config setup" has changed`
	case len(a.groups) > 0:
		a.restart = fmt.Sprintf("the file of policy group %q has changed, and a running pluto loses networks or aborts over that", a.groups[0])
	default:
		a.restart = cmp.Or(obstacle, a.keyLeftOver(), a.facts.RestartForGroups(a.edit, review.Config.Text()))
	}
}

// keyLeftOver is the reason for a restart if the edit takes a public key out of the config. Pluto keeps those when their connections go.
func (a *application) keyLeftOver() (reason string) {
	var old []string
	for _, section := range a.handover.Ending {
		settings, _ := a.config.Store.Ledger.Section(section)
		old = append(old, settings.Keys()...)
	}
	if len(old) == 0 {
		return ""
	}
	left := map[string]bool{}
	for section, settings := range a.candidate.Config.Text().Sections {
		for _, key := range settings.Keys() {
			left[key] = left[key] || a.candidate.Autos[section] != "" || slices.Contains(a.edit.Changed, section)
		}
	}
	if at := slices.IndexFunc(old, func(key string) bool { return !left[key] }); at >= 0 {
		return "a running pluto would go on trusting " + old[at]
	}
	return ""
}

// successorOf returns a function that names the new connection or section which takes over a connection's traffic, if there is one.
// Without a rehearsal only the sections' words tell. A wrong guess costs a gap, or a peer that is not told, and never a leak.
func (a *application) successorOf() func(whack.Connection) string {
	if a.candidate.Rehearsed == nil {
		return func(c whack.Connection) string {
			old, _ := a.config.Store.Ledger.Section(whack.Section(c.Name))
			for _, section := range slices.Concat(a.edit.Added, a.edit.Changed) {
				if old.Resembles(a.candidate.Config.Text().Of(section)) {
					return section
				}
			}
			return ""
		}
	}
	successors := bridge.NewSuccessors(a.candidate.successors(a.edit))
	return func(c whack.Connection) (name string) {
		for _, selector := range c.Selectors() {
			name = cmp.Or(name, successors.Of(c.Name, xfrm.Key{Selector: selector}))
		}
		return name
	}
}

// check fails if the edit would cost something that works now.
func (a *application) check(ctx context.Context) error {
	for _, f := range a.candidate.Faults {
		isReplaced := a.restart != "" || slices.Contains(a.edit.Changed, f.Connection)
		if f.Kind == status.FaultConnection && isReplaced && a.facts.Loaded.Has(f.Connection) {
			return fmt.Errorf("nothing is applied, because pluto has a connection that it could not load again: %v", f)
		}
	}
	if a.restart != "" {
		if err := a.config.Installation.Check(ctx, a.candidate.Config, true); err != nil {
			return fmt.Errorf("nothing is applied: pluto must be restarted because %s, and the next one could not start: %w", a.restart, err)
		}
		return nil
	}
	if a.edit.Empty() {
		return nil
	}
	return a.turn.CheckBuild(ctx)
}

func (a *application) describe() {
	described := describe(a.config.Store.Ledger, a.edit, a.candidate.Config.Text())
	for _, group := range a.groups {
		networks := status.Difference{Key: "networks", Old: networksOf(a.facts.Loaded, group), New: networksOf(a.candidate.Rehearsed, group)}
		described.Changed = append(described.Changed, status.Change{Name: status.Text(group), Settings: []status.Difference{networks}})
		described.Unchanged = max(0, described.Unchanged-1)
	}
	a.describeOnce(described)
	a.result.Restart = cmp.Or(a.restart, a.result.Restart)
}

func networksOf(conns *whack.Loaded, group string) string {
	var networks []string
	for _, c := range conns.OfSection(group) {
		networks = append(networks, strings.TrimPrefix(c.Name, group+"#"))
	}
	slices.Sort(networks)
	return strings.Join(session.Some(networks), ", ")
}
