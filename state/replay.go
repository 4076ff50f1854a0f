package state

import (
	"slices"

	"pluto-supervisor/internal/whack"
)

// A Step is one request of a replay. Requests is set for an add.
type Step struct {
	Op       whack.Op
	Name     string
	Requests [][]byte
}

// PlanLoad brings a pluto that has loaded its config to the connections of the ledger.
// It leaves out those that are set aside, or recorded for another build.
func PlanLoad(entries []Entry, roster *Roster, build string) []Step {
	var deletes, adds []Step
	for _, e := range entries {
		_, loaded := roster.Get(e.Name)
		usable := len(e.Requests) > 0 && e.Build == build && !e.SetAside()
		if loaded && (e.Deleted || usable && e.Origin == FromWhack) {
			deletes = append(deletes, Step{Op: whack.Delete, Name: e.Name})
		}
		if usable && (e.Origin == FromWhack || !roster.Loaded(e.Name)) {
			adds = append(adds, Step{Op: whack.Add, Name: e.Name, Requests: e.Requests})
		}
	}
	return append(deletes, adds...)
}

// PlanWishes undoes what the config does against clients' wishes, and routes what they asked for. It initiates nothing.
func PlanWishes(entries []Entry, roster *Roster) []Step {
	var steps []Step
	for _, e := range entries {
		c, loaded := roster.Get(e.Name)
		step := func(op whack.Op) { steps = append(steps, Step{Op: op, Name: e.Name}) }
		if !loaded {
			continue
		}
		if e.Deleted {
			step(whack.Delete)
			continue
		}
		if c.Up && (e.Fenced || e.Up == No && len(e.Peers) == 0) {
			step(whack.Down)
		}
		if c.Routed && (e.Fenced || e.Route == No) {
			step(whack.Unroute)
		} else if !c.Routed && !e.Idle() && (e.Route == Yes || e.Trapped) {
			step(whack.Route)
		}
	}
	return steps
}

// With returns a roster that also has the connections of these adds, by name alone.
func (r *Roster) With(adds []Step) *Roster {
	connections := slices.Clone(r.Connections)
	for _, step := range adds {
		connections = append(connections, whack.Connection{Name: step.Name})
	}
	return NewRoster(connections)
}
