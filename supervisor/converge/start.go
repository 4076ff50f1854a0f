package converge

import (
	"maps"
	"slices"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/state/intent"
)

// This file decides how much of its config a new pluto gets, and how the first plans for it are sent.

// PlanLaunch keeps the next pluto's config from doing anything that the intent has overruled, even for a moment.
// The start of each bridged connection is held back too, so that it is initiated in its turn.
func PlanLaunch(entries []intent.Entry, kept []state.Kept, setup pluto.Setup, build string) pluto.Launch {
	launch := pluto.Launch{Treatments: map[string]pluto.Treatment{}}
	// A section with subnets= is several connections. It gets the mildest of their treatments, and the first plans see to the rest.
	for _, e := range entries {
		section := whack.Section(e.Name)
		if setup.Autos[section] == "" {
			continue
		}
		treatment := treatmentOf(e, setup.Config, build)
		launch.Treatments[e.Name] = treatment
		if others, seen := launch.Treatments[section]; !seen || treatment < others && len(e.Requests) == 0 && e.Origin == intent.FromConfig {
			launch.Treatments[section] = treatment
		}
	}
	// The files that pluto reads have the edit.
	for _, section := range setup.Applied.TakenBack() {
		launch.Treatments[section] = pluto.Withhold
	}
	for name := range Bridged(kept) {
		// In a new pod the tunnels have no names yet, and any connection may claim one.
		if name == "" {
			launch.Others = pluto.HoldStart
		}
		for _, name := range []string{name, whack.Section(name)} {
			launch.Treatments[name] = max(launch.Treatments[name], pluto.HoldStart)
		}
	}
	return launch
}

func treatmentOf(e intent.Entry, config, build string) pluto.Treatment {
	switch {
	case e.Deleted, e.Overrides(config) && e.Replayable(build):
		return pluto.Withhold
	case e.Route == intent.No, e.TakenDown(), e.AddedByClient():
		return pluto.OnlyLoad
	}
	return pluto.AsConfigured
}

// StartsForPluto picks the held requests of connections that no plan would initiate, which leaves them to pluto's own rules.
func StartsForPluto(conns *whack.Loaded, held map[string]whack.Request) (requests []whack.Request) {
	held = maps.Clone(held)
	for _, c := range conns.Connections {
		if c.Parsed && !c.Template() && !c.Shunt && !c.Leases {
			continue
		}
		for _, name := range []string{c.Name, whack.Section(c.Name)} {
			if r, ok := held[name]; ok {
				requests = append(requests, r)
				delete(held, name)
			}
		}
	}
	return requests
}

// Only has the plan's actions of those kinds.
func (p Plan) Only(ops ...status.Action) []Action {
	return slices.DeleteFunc(slices.Clone(p.Actions), func(a Action) bool { return !slices.Contains(ops, a.Op) })
}

// CanWait reports whether a first plan may wait for pluto's own exchanges. What is taken down must not come up first, so only routes can.
func (p Plan) CanWait() bool {
	return len(p.Actions) > 0 && len(p.Only(status.ActionRoute)) == len(p.Actions)
}

// Batch is how many of the first actions may go to pluto together. With none, the first goes alone.
//
// A dying pluto ends a reply like any other. Once one has died before it was ready, it is worth making sure after each
// action, to know over which. Pluto may answer a delete or a down only when the peer has, so those too go one by one.
func Batch(actions []Action, afterFailure bool) (n int) {
	for !afterFailure && n < len(actions) && (actions[n].Op == status.ActionLoad || actions[n].Op == status.ActionRoute) {
		n++
	}
	return n
}
