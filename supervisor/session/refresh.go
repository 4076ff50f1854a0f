package session

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/guard"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
)

// A refresh makes the ledger fit for the pluto that is about to start, or for an edit that the running one gets.
type refresh struct {
	config Config
	build  *pluto.Build
	setup  pluto.Setup
	// The config file is the truth for the edited sections, and after an operator's restart for all.
	edited  map[string]bool
	restart bool
	// anyMayBeEdited is set if an edit can't be told from the rest.
	anyMayBeEdited bool
}

func (r refresh) yields(e intent.Entry) bool {
	return r.restart || r.edited[whack.Section(e.Name)]
}

// RefreshLedger comes before each start. After an operator's restart the config file is the truth for what came from it,
// and after an upgrade every recording must be made again.
func RefreshLedger(ctx context.Context, config Config, build *pluto.Build, setup pluto.Setup, purpose Purpose) {
	ledger, protocol := config.Store.Ledger, build.Protocol
	if !protocol.Calibrated() {
		return
	}
	r := refresh{config: config, build: build, setup: setup, restart: purpose.Restart}
	if purpose.Edit {
		edit, known := converge.Compare(configOf(setup), ledger.Entries(), ledger.Sections(), nil)
		r.edited, r.anyMayBeEdited = edit.Sections(), !known
	}
	bySource := map[*libreswan.Config][]intent.Entry{}
	for _, e := range ledger.Entries() {
		switch outdated := e.Build != protocol.Build; {
		case len(e.Requests) == 0:
		case e.Origin == intent.FromAddconn && !e.Elsewhere && (outdated || r.anyMayBeEdited || r.yields(e)):
			if source, err := r.sourceOf(e); err == nil {
				bySource[source] = append(bySource[source], e)
			} else {
				config.Log.Warn("can't read a config file again; its connection stays as it was", "file", e.Config, "connection", e.Name, "error", err)
			}
		case outdated:
			if request, ok := r.encodeAgain(ctx, e.Args); ok {
				recording := intent.Recording{Requests: [][]byte{protocol.Definition(request)}, Build: protocol.Build, Args: e.Args}
				ledger.Update([]string{e.Name}, func(e *intent.Entry) { e.Recording = recording })
			}
		}
	}
	for source, entries := range bySource {
		r.readAgain(ctx, source, entries)
	}
	r.encodeSettingsAgain(ctx)
	if r.restart || len(r.edited) > 0 {
		r.yieldToConfig()
	}
}

// takeDefinitions is RefreshLedger for the edited sections of a reload, which addconn has read already.
func (r refresh) takeDefinitions(definitions pluto.Definitions) {
	var addedByClients []intent.Entry
	for _, e := range r.config.Store.Ledger.Entries() {
		if r.yields(e) && e.Origin == intent.FromAddconn && len(e.Requests) > 0 {
			addedByClients = append(addedByClients, e)
		}
	}
	r.redefine(r.setup.Config, addedByClients, definitions.Sections(), definitions.Requests)
	r.yieldToConfig()
}

// yieldToConfig ends what lasts only until the config is the truth again: clients' deletes, the hold that their adds put on auto=,
// fences and strikes.
func (r refresh) yieldToConfig() {
	ledger := r.config.Store.Ledger
	addedFromConfig := map[string]bool{}
	for _, e := range ledger.Entries() {
		// A connection that pluto has made of another's definition has no requests, and goes by its section.
		if e.Origin == intent.FromAddconn && len(e.Requests) > 0 && !e.IsFromAnotherFile(r.setup.Config) {
			addedFromConfig[whack.Section(e.Name)] = true
		}
	}
	ledger.Revise(func(e *intent.Entry) bool {
		if !r.yields(*e) {
			return true
		}
		e.Trapped, e.Fenced, e.Strikes = e.Trapped && e.Origin == intent.FromWhack, false, 0
		if section := whack.Section(e.Name); e.Origin == intent.FromAddconn && addedFromConfig[section] {
			e.Auto = r.setup.Autos[section]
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

// readAgain has addconn read connections by name.
func (r refresh) readAgain(ctx context.Context, source *libreswan.Config, entries []intent.Entry) {
	// What a broken file lacks has not been removed.
	if source != r.setup.Applied {
		review, err := r.config.Installation.Review(ctx, source, pluto.Depth{})
		if err != nil || review.Refused() {
			r.config.Log.Warn("can't read a config file again; its connections stay as they were", "file", source.Root, "error", cmp.Or(err, status.Check{Faults: review.Faults}.Err()))
			return
		}
	}
	sections := map[string]bool{}
	for _, e := range entries {
		if section := whack.Section(e.Name); source.Text().Sections[section] != "" {
			sections[section] = true
		}
	}
	if fresh, _ := r.config.Installation.Define(ctx, r.build, source, slices.Sorted(maps.Keys(sections))); ctx.Err() == nil {
		r.redefine(source.Root, entries, sections, fresh.Requests)
	}
}

// redefine gives entries that clients have added from a file what addconn has now read there. What it could not read keeps its old
// definition. Where the file is the truth, those whose section it no longer has are gone.
func (r refresh) redefine(file string, entries []intent.Entry, sections map[string]bool, fresh map[string][][]byte) {
	ledger := r.config.Store.Ledger
	read, named := map[string]bool{}, map[string]string{}
	for name := range fresh {
		read[whack.Section(name)] = true
	}
	var gone []string
	for _, e := range entries {
		section := whack.Section(e.Name)
		named[section] = e.Config
		removed := !sections[section] && r.yields(e)
		switch {
		case removed && file == r.setup.Config && r.setup.Autos != nil:
			// It goes as the config's own do, once it is known whether another section has its traffic. Being a client's, it leaves none closed.
			ledger.Update([]string{e.Name}, func(e *intent.Entry) {
				e.Origin, e.Recording, e.Traffic = intent.FromConfig, intent.Recording{}, guard.Traffic{}
			})
		case removed:
			gone = append(gone, e.Name)
		case read[section] && fresh[e.Name] == nil:
			// 4.x's addconn makes several connections of subnets=, and 5.x's one, so the names can change.
			ledger.Update([]string{e.Name}, func(e *intent.Entry) { e.Recording = intent.Recording{} })
		}
	}
	for _, name := range slices.Sorted(maps.Keys(fresh)) {
		if config, added := named[whack.Section(name)]; added {
			ledger.Redefine(name, config, intent.Recording{Requests: fresh[name], Build: r.build.Protocol.Build})
		}
	}
	r.config.Report.KernelError(r.config.Store.Forget(gone, true))
}
