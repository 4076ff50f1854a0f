package reload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
	"pluto-supervisor/supervisor/session"
)

// This file gives a candidate to a running pluto, or has that replaced if it can't take it.

// An application is a job's turn with one pluto.
type application struct {
	*job
	// inForce is the applied config that the candidate was judged against.
	inForce *libreswan.Config
	// again is set if the job needs another turn.
	again bool

	turn     session.Turn
	facts    converge.Facts
	edit     converge.Edit
	handover converge.Handover
	// groups has the policy groups whose file has other networks than pluto, and restart says why it takes a new pluto.
	groups  []string
	restart string
}

func (a *application) run(ctx context.Context, turn session.Turn) error {
	var err error
	a.turn = turn
	if a.facts, err = turn.Poll(ctx); err != nil {
		a.again = true
		pause(ctx)
		return ctx.Err()
	}
	a.decide()
	if err := a.check(ctx); err != nil {
		if !a.described {
			a.result = status.Reload{Unchecked: a.result.Unchecked}
		}
		a.refuse(err)
		return nil
	}
	a.describe()
	if a.options.DryRun {
		a.edit.Changed = slices.Concat(a.edit.Changed, a.groups)
		a.foreseeLosses(a.edit)
		a.result.Refused = refusalsOf(a.candidate.reported())
		a.refuse(turn.Secrets().Check())
		return nil
	}

	if a.applied == nil {
		a.autosBefore, a.touched = turn.Setup().Autos, a.tunnelsTouched()
	}
	if a.again = !a.commit(a.inForce, a.candidate.Config); a.again {
		return nil
	}
	return a.carryOut(ctx)
}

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

	obstacle, routeOwners := a.turn.Obstacle(a.handover)
	a.handover.KeepRoutesOf(routeOwners, a.facts)
	switch {
	case a.edit.Setup:
		a.restart = `"config setup" has changed`
	case len(a.groups) > 0:
		a.restart = fmt.Sprintf("the file of policy group %q has changed, and a running pluto loses networks or aborts over that", a.groups[0])
	default:
		a.restart = cmp.Or(obstacle, a.facts.RestartForGroups(a.edit, review.Config.Text()))
	}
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

func (a *application) carryOut(ctx context.Context) error {
	turn := a.turn
	skipped, err := turn.RereadSecrets(ctx)
	if err != nil {
		return err
	}
	if err := turn.Begin(ctx, a.handover); err != nil {
		return err
	}
	if a.again = a.restart != ""; a.again {
		turn.ReplacePluto(ctx, a.restart)
		return nil
	}

	// A revert has no definitions yet.
	definitions := a.candidate.Definitions.Of(a.edit.Sections())
	defined := definitions.Sections()
	definitions = definitions.With(turn.Read(ctx, a.applied, slices.DeleteFunc(a.edit.Defined(), func(section string) bool { return defined[section] })))
	if err := turn.LetGo(ctx, a.handover); err != nil {
		return err
	}
	rejected, err := turn.Load(ctx, definitions)
	if err != nil {
		return err
	}
	restored, err := a.putBack(ctx, rejected)
	if err != nil {
		return err
	}
	if err := turn.Finish(ctx, a.applied, a.candidate.Autos, a.edit, definitions, slices.Concat(a.handover.Siblings, restored)); err != nil {
		return err
	}
	a.config.Store.Ledger.UpdateGlobals(func(g *intent.Globals) { g.Config = a.applied.Digest() })

	// The running pluto has had the last word on the secrets.
	lacking := slices.DeleteFunc(a.candidate.reported(), func(f status.Fault) bool { return f.Kind == status.FaultSecret })
	a.result.Refused = append(a.result.Refused, refusalsOf(lacking)...)
	for _, secret := range skipped {
		a.refuse(secret)
	}
	return nil
}

// putBack is for the sections that pluto has rejected although they have passed: there was no rehearsal, or that lacked what clients
// have declared. They get their last definitions again, while their tunnels are on their bridges. It returns those that had one.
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
	a.candidate.Config = a.applied

	restored = slices.DeleteFunc(sections, func(section string) bool { return !a.wasLoaded(section) })
	_, err = a.turn.Load(ctx, a.turn.Read(ctx, a.applied, restored)) // one that pluto rejects again shows as stuck
	return restored, err
}

// wasLoaded reports whether pluto had a section when the job began, or was meant to.
func (a *application) wasLoaded(section string) bool {
	return a.facts.Loaded.Has(section) || a.autosBefore[section] != ""
}

// leaveOut takes sections out of the edit, and out of what the result says of it.
func (a *application) leaveOut(sections []string) {
	isLeftOut := func(name string) bool { return slices.Contains(sections, name) }
	a.edit = a.edit.Without(isLeftOut)
	a.result.Added, a.result.Removed = slices.DeleteFunc(a.result.Added, isLeftOut), slices.DeleteFunc(a.result.Removed, isLeftOut)
	a.result.Changed = slices.DeleteFunc(a.result.Changed, func(c status.Change) bool { return isLeftOut(c.Name) })
}
