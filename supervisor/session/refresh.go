package session

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// A refresh makes the ledger fit for the pluto that is about to start.
type refresh struct {
	config Config
	build  *pluto.Build
	// reload is set after an operator's restart.
	reload bool
}

// RefreshLedger comes before each start. After an operator's restart the config file is the truth for what came from it,
// and after an upgrade every recording must be made again.
func RefreshLedger(ctx context.Context, config Config, build *pluto.Build, setup pluto.Setup) {
	ledger, protocol := config.Store.Ledger, build.Protocol
	if !protocol.Calibrated() {
		return
	}
	r := refresh{config, build, ledger.Globals().Reload}
	byFile := map[string][]state.Entry{}
	for _, e := range ledger.Entries() {
		switch outdated := e.Build != protocol.Build; {
		case len(e.Requests) == 0:
		case e.Origin == state.FromAddconn && !e.Elsewhere && (outdated || r.reload):
			file := cmp.Or(e.Config, setup.Config)
			byFile[file] = append(byFile[file], e)
		case outdated:
			if request, ok := r.encodeAgain(ctx, e.Args); ok {
				recording := state.Recording{Requests: [][]byte{protocol.Definition(request)}, Build: protocol.Build, Args: e.Args}
				ledger.Update([]string{e.Name}, func(e *state.Entry) { e.Recording = recording })
			}
		}
	}
	for file, entries := range byFile {
		r.readAgain(ctx, file, entries)
	}
	r.encodeSettingsAgain(ctx)
	if r.reload {
		r.yieldToConfig(setup)
	}
}

// yieldToConfig ends what lasts only until an operator's restart: clients' deletes, and the hold that their adds put on auto=.
func (r refresh) yieldToConfig(setup pluto.Setup) {
	ledger := r.config.Store.Ledger
	addedFromConfig := map[string]bool{}
	for _, e := range ledger.Entries() {
		// A connection that pluto has made of another's definition has no requests, and goes by its section.
		if e.Origin == state.FromAddconn && len(e.Requests) > 0 && !e.Overrides(setup.Config) {
			addedFromConfig[state.Section(e.Name)] = true
		}
	}
	ledger.Revise(func(e *state.Entry) bool {
		e.Trapped = e.Trapped && e.Origin == state.FromWhack
		if section := state.Section(e.Name); e.Origin == state.FromAddconn && addedFromConfig[section] {
			e.Auto = setup.Autos[section]
		}
		return !e.Deleted
	})
}

// encodeAgain has the installed whack repeat a client's command, if that is known.
func (r refresh) encodeAgain(ctx context.Context, args libreswan.Args) (whack.Request, bool) {
	r.config.Progress()
	if args == nil {
		return whack.Request{}, false
	}
	request, err := r.config.Installation.Encode(ctx, r.build, args)
	if err != nil {
		r.config.Log.Warn("the installed whack rejects a command that an earlier one took", "command", args, "error", err)
	}
	return request, err == nil
}

// readAgain has addconn read connections by name. What it can't read keeps its old definition.
// After a restart, those that the file no longer has are gone.
func (r refresh) readAgain(ctx context.Context, file string, entries []state.Entry) {
	ledger := r.config.Store.Ledger
	sections, err := r.config.Installation.Sections(ctx, file)
	if err != nil {
		r.config.Log.Warn("can't read a config file again; its connections stay as they were", "file", file, "error", err)
		return
	}
	wanted := map[string]bool{}
	for _, e := range entries {
		if section := state.Section(e.Name); sections[section] {
			wanted[section] = true
		}
	}
	fresh := readDefinitions(ctx, r.config.Installation, r.build, file, wanted)
	if ctx.Err() != nil {
		return
	}
	read := map[string]bool{}
	for name := range fresh {
		read[state.Section(name)] = true
	}
	// 4.x's addconn makes several connections of subnets=, and 5.x's one, so the names can change.
	var gone []string
	for _, e := range entries {
		section := state.Section(e.Name)
		if !sections[section] && r.reload {
			gone = append(gone, e.Name)
		} else if read[section] && fresh[e.Name] == nil {
			ledger.Update([]string{e.Name}, func(e *state.Entry) { e.Recording = state.Recording{} })
		}
	}
	for _, name := range slices.Sorted(maps.Keys(fresh)) {
		ledger.Redefine(name, entries[0].Config, state.Recording{Requests: fresh[name], Build: r.build.Protocol.Build})
	}
	r.config.Report.KernelError(r.config.Store.Forget(gone, true))
}

// readDefinitions returns the requests for each connection that addconn makes of these sections: its add, and then its keys.
func readDefinitions(ctx context.Context, from pluto.Installation, build *pluto.Build, file string, sections map[string]bool) map[string][][]byte {
	definitions := map[string][][]byte{}
	if len(sections) == 0 {
		return definitions
	}
	name := ""
	for _, data := range from.ReadSections(ctx, build, file, slices.Sorted(maps.Keys(sections))) {
		if r, err := build.Protocol.Parse(data); err == nil && r.Ops.Has(whack.Add) {
			name = r.Name
		}
		definitions[name] = append(definitions[name], data)
	}
	return definitions
}
