package session

import (
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
)

// Launch is how to start the next pluto, so that its config does nothing that the intent has overruled, not even for a moment.
// The start of each bridged connection is held back too, for the session to initiate it in its turn.
func Launch(config Config, build *pluto.Build, setup pluto.Setup) pluto.Launch {
	config.Inbox.reset()
	launch := pluto.Launch{Log: logListener{config.Inbox, config.Store, config.Report}, Treatments: map[string]pluto.Treatment{}}
	// A section with subnets= is several connections. It gets the mildest of their treatments, and the planner sees to the rest.
	for _, e := range config.Store.Ledger.Entries() {
		section := whack.Section(e.Name)
		if setup.Autos[section] == "" {
			continue
		}
		treatment := treatmentOf(e, build, setup)
		launch.Treatments[e.Name] = treatment
		if others, seen := launch.Treatments[section]; !seen || treatment < others && len(e.Requests) == 0 && e.Origin == intent.FromConfig {
			launch.Treatments[section] = treatment
		}
	}
	for name := range bridged(config.Store.Keeper) {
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

func treatmentOf(e intent.Entry, build *pluto.Build, setup pluto.Setup) pluto.Treatment {
	overridden := e.Overrides(setup.Config) && e.Replayable(build.Protocol.Build)
	switch {
	case e.Deleted, overridden:
		return pluto.Withhold
	case e.Route == intent.No, e.TakenDown(), e.AddedByClient():
		return pluto.OnlyLoad
	}
	return pluto.AsConfigured
}
