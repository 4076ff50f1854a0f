package supervisor

import (
	"cmp"
	"context"
	"maps"
	"os"
	"slices"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// recorder is for a caller that has the lock of the builds.
func (l *life) recorder() whack.Recorder {
	return whack.Recorder{Install: l.Install, Socket: l.Dir.Recorder(), Network: l.build.protocol.Network()}
}

// refreshLedger makes the ledger fit for the pluto that is about to start. After an operator's restart the
// config file is the truth for what came from it, and after an upgrade every recording must be made again.
func (l *life) refreshLedger() {
	protocol := l.build.protocol
	if protocol == nil {
		return
	}
	l.builds.Lock()
	defer l.builds.Unlock()
	recorder := l.recorder()
	reload := l.ledger.Globals().Reload
	byConfig := map[string][]state.Entry{}
	for _, e := range l.ledger.Entries() {
		switch outdated := e.Build != protocol.Build; {
		case len(e.Requests) == 0:
		case e.Origin == state.FromAddconn && !e.Elsewhere && (outdated || reload):
			config := cmp.Or(e.Config, l.setup.Config)
			byConfig[config] = append(byConfig[config], e)
		case outdated:
			if r, ok := l.encodeAgain(recorder, e.Args); ok {
				recording := state.Recording{Requests: [][]byte{protocol.Definition(r)}, Build: protocol.Build, Args: e.Args}
				l.ledger.Update([]string{e.Name}, func(e *state.Entry) { e.Recording = recording })
			}
		}
	}
	for config, entries := range byConfig {
		l.readAgain(recorder, config, entries, reload)
	}
	l.refreshSettings(recorder)
	if reload {
		l.ledger.Revise(func(e *state.Entry) bool {
			e.Trapped = e.Trapped && e.Origin == state.FromWhack
			return !e.Deleted
		})
	}
}

// encodeAgain has the installed whack repeat a client's command, if that is known.
func (l *life) encodeAgain(recorder whack.Recorder, args libreswan.Args) (whack.Request, bool) {
	l.progress()
	if args == nil {
		return whack.Request{}, false
	}
	requests, err := recorder.Whack(l.ctx, args)
	if err != nil {
		requests, err = recorder.Whack(l.ctx, args.Renamed())
	}
	if err != nil || len(requests) != 1 {
		l.Log.Warn("the installed whack rejects a command that an earlier one took", "command", args, "error", err)
		return whack.Request{}, false
	}
	r, err := l.build.protocol.Parse(requests[0])
	return r, err == nil
}

// readAgain has addconn read connections by name. With dropMissing, those that the file no longer has are gone.
func (l *life) readAgain(recorder whack.Recorder, config string, entries []state.Entry, dropMissing bool) {
	sections, err := l.Install.Sections(l.ctx, config)
	if err != nil {
		l.Log.Warn("can't read a config file again; its connections stay as they were", "file", config, "error", err)
		return
	}
	names := map[string]bool{}
	for _, e := range entries {
		if section := state.Section(e.Name); sections[section] {
			names[section] = true
		}
	}
	var recorded [][]byte
	if len(names) > 0 {
		recorded, _ = recorder.Addconn(l.ctx, config, slices.Sorted(maps.Keys(names))...) // what it can't read keeps its old definition
	}
	if l.ctx.Err() != nil {
		return
	}
	fresh, read := map[string][][]byte{}, map[string]bool{}
	name := ""
	for _, data := range recorded {
		// A connection's keys follow it.
		if r, err := l.build.protocol.Parse(data); err == nil && r.Ops.Has(whack.Add) {
			name, read[state.Section(r.Name)] = r.Name, true
		}
		fresh[name] = append(fresh[name], data)
	}
	// 4.x's addconn makes several connections of subnets=, and 5.x's one, so the names can change.
	var gone []string
	for _, e := range entries {
		section := state.Section(e.Name)
		if !sections[section] && dropMissing {
			gone = append(gone, e.Name)
		} else if read[section] && fresh[e.Name] == nil {
			l.ledger.Update([]string{e.Name}, func(e *state.Entry) { e.Recording = state.Recording{} })
		}
	}
	for _, name := range slices.Sorted(maps.Keys(fresh)) {
		l.ledger.Redefine(name, entries[0].Config, state.Recording{Requests: fresh[name], Build: l.build.protocol.Build})
	}
	l.forget(gone, true)
}

// forget drops connections from the ledger, and with release, what is kept for them from the kernel.
func (s *supervisor) forget(names []string, release bool) {
	gone := map[string]bool{}
	for _, name := range names {
		for _, e := range s.ledger.Reach(name) {
			gone[e.Name] = true
		}
	}
	if len(gone) == 0 {
		return
	}
	if release {
		s.release(slices.Collect(maps.Keys(gone)), false)
	}
	s.ledger.Revise(func(e *state.Entry) bool { return !gone[e.Name] })
}

func (s *supervisor) release(names []string, stayClosed bool) {
	if err := s.keeper.Release(names, stayClosed); err != nil {
		s.problem(health.ProblemKernel, err)
	}
}

// forgetMissing drops the entries that had no definition but the config's, now that pluto hasn't loaded them.
// One that the config still asks for stays, as a connection that can't be loaded.
func (l *life) forgetMissing(ctx context.Context, roster *state.Roster, reload bool) {
	var auto map[string]bool
	var gone []string
	for _, e := range l.ledger.Entries() {
		section := state.Section(e.Name)
		if len(e.Requests) > 0 || roster.Loaded(e.Name) {
			continue
		}
		if parent, _ := l.ledger.Get(section); len(parent.Requests) > 0 && (e.Deleted || !roster.Loaded(section)) {
			continue
		}
		if auto == nil {
			var err error
			if auto, err = l.Install.AutoSections(ctx, l.setup.Config); err != nil {
				return
			}
		}
		if !auto[section] || !e.Deleted && roster.Loaded(section) {
			gone = append(gone, e.Name)
		}
	}
	l.forget(gone, reload)
}

// keepLedgerTidy gathers the names of a second's requests, so that a config file is read once for all of them.
func (l *life) keepLedgerTidy(ctx context.Context) {
	for sleep(ctx, untilPulse(time.Second)) {
		if names := l.untidy.take(); len(names) > 0 {
			l.tidyLedger(ctx, names)
		}
	}
}

// tidyLedger compares the ledger with the config files. That keeps deleted connections from piling up, and
// finds those that addconn read from a file that we can't see, which a restart must not take for removed.
func (l *life) tidyLedger(ctx context.Context, names map[string]bool) {
	files := map[string]map[string]bool{}
	lacks := func(config, name string) bool {
		if _, read := files[config]; !read {
			tree := &libreswan.Tree{Root: config}
			stamp := tree.Stamp()
			sections, err := l.Install.Sections(ctx, config)
			_, statErr := os.Stat(config)
			if err != nil && statErr == nil || watch.BeingWritten(tree) || tree.Stamp() != stamp {
				sections = nil // broken or half written, which tells nothing
			}
			files[config] = sections
		}
		return files[config] != nil && !files[config][state.Section(name)]
	}
	obsolete, elsewhere := map[string]bool{}, map[string]uint64{}
	for name := range names {
		for _, e := range l.ledger.Reach(name) {
			parent, _ := l.ledger.Get(state.Section(e.Name))
			if e.Deleted && len(parent.Requests) == 0 {
				obsolete[e.Name] = lacks(l.setup.Config, e.Name)
			} else if e.Origin == state.FromAddconn && len(e.Requests) > 0 && lacks(cmp.Or(e.Config, l.setup.Config), e.Name) {
				elsewhere[e.Name] = e.Serial
			}
		}
	}
	if ctx.Err() == nil && len(files) > 0 {
		l.ledger.Revise(func(e *state.Entry) bool {
			e.Elsewhere = e.Elsewhere || elsewhere[e.Name] == e.Serial
			return !e.Deleted || !obsolete[e.Name]
		})
	}
}
