package session

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
)

// This file keeps the ledger and pluto in step with the config files.

// reconcileWithConfig comes once pluto has all definitions. It drops the entries that had no definition but the config's,
// and that the config no longer asks for. And it enters the sections that the config does ask for, and that pluto lacks.
func (s *Session) reconcileWithConfig() {
	ledger, conns, autos := s.config.Store.Ledger, s.facts.Loaded, s.start.Setup.Autos
	if autos == nil {
		return
	}
	var gone []string
	for _, e := range ledger.Entries() {
		section := whack.Section(e.Name)
		if len(e.Requests) > 0 || conns.Has(e.Name) {
			continue
		}
		if parent, _ := ledger.Get(section); len(parent.Requests) > 0 && (e.Deleted || !conns.Has(section)) {
			continue
		}
		if autos[section] == "" || !e.Deleted && conns.Has(section) {
			gone = append(gone, e.Name)
		}
	}
	// Unless an operator has asked, what is kept waits to be claimed.
	s.config.Report.KernelError(s.config.Store.Forget(gone, s.editIsOrdered()))
	ledger.EnrolMissing(conns, s.autos())
	s.facts.LoadedSerial = ledger.Serial()
}

// A reading is a connection's add as addconn has read it from the config, and what pluto said to it.
type reading struct {
	add     []byte
	refusal error
}

var errNoDefinition = errors.New("addconn makes nothing of its section; see pluto's log")

// rereadConfig has addconn read the sections of connections that don't work, and gives pluto those that come out differently.
func (s *Session) rereadConfig(ctx context.Context, actions []converge.Action) {
	if len(actions) == 0 {
		return
	}
	sections := map[string]bool{}
	var unedited []converge.Action
	for _, a := range actions {
		// An edit takes effect when the operator says so, and not because an address has changed.
		if s.isEdited(whack.Section(a.Name)) {
			s.planner.Took(a, time.Now(), s.reread[a.Name].refusal)
			continue
		}
		sections[whack.Section(a.Name)], unedited = true, append(unedited, a)
	}
	definitions, _ := readDefinitions(ctx, s.config.Installation, s.start.Build, s.start.Setup.Config, sections)
	bySection := map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(definitions)) {
		bySection[whack.Section(name)] = append(bySection[whack.Section(name)], name)
	}
	for _, a := range unedited {
		names := bySection[whack.Section(a.Name)]
		if slices.Contains(names, a.Name) {
			names = []string{a.Name}
		}
		var refusal error
		if len(names) == 0 {
			refusal = errNoDefinition
		}
		for _, name := range names {
			if s.hasChanged(a, name, definitions[name][0]) {
				refusal = cmp.Or(refusal, s.loadAgain(ctx, a, name, definitions[name]))
			}
			refusal = cmp.Or(refusal, s.reread[name].refusal)
		}
		s.planner.Took(a, time.Now(), refusal)
	}
}

// hasChanged reports whether pluto should get an add that addconn has just read.
func (s *Session) hasChanged(a converge.Action, name string, add []byte) bool {
	add = s.resolved(a.Name, add)
	if last, sent := s.reread[name]; sent && s.protocol.Same(last.add, add) {
		return false
	}
	c, loaded := s.facts.Loaded.Get(a.Name)
	return !loaded || s.facts.Host.Moves(c, whack.Request{Bytes: add})
}

// resolved puts the default route's address in place of %defaultroute, where addconn has left that to pluto.
// The result is only for comparing, and no longer a request.
func (s *Session) resolved(name string, add []byte) []byte {
	const placeholder = "%defaultroute"
	if !s.start.Build.Quirks.ResolvesHost || !bytes.Contains(add, []byte(placeholder)) {
		return add
	}
	c, _ := s.facts.Loaded.Get(name)
	source := s.config.DefaultSource(c.Local.Host.Is6() || c.Remote.Host.Is6())
	return bytes.ReplaceAll(add, []byte(placeholder), []byte(source.String()))
}

// loadAgain notes what pluto says to a definition. It fails if pluto can't be reached.
func (s *Session) loadAgain(ctx context.Context, a converge.Action, name string, requests [][]byte) error {
	s.announce(a)
	s.start.Process.BeforeLoad()
	defer s.start.Process.AfterLoad()
	s.loadedStale = true
	var refusal error
	a.Name, a.Requests = name, requests
	for _, r := range s.requestsFor(a) {
		reply, err := s.pluto.Submit(ctx, r)
		if err != nil {
			return err
		}
		refusal = cmp.Or(refusal, reply.Err())
	}
	s.reread[name] = reading{s.resolved(name, requests[0]), refusal}
	if listen, needed := s.facts.ListenForGroups(name); needed && refusal == nil {
		listen.Repair = true
		s.take(ctx, listen)
	}
	return nil
}

// seesConfigOf reports whether the files that an addconn has read are those that we would read again for its connection.
// If they lack the connection later on, they have been edited.
// It is not enough that the config file is the same, since a container can share that and have includes of its own.
func (s *Session) seesConfigOf(addconn gate.Caller) bool {
	named := libreswan.Args(addconn.Args).Value(libreswan.OptConfig, "")
	theirs, ours := cmp.Or(named, libreswan.DefaultConfig), cmp.Or(named, s.start.Setup.Config)
	return proc.SeesOurFiles(addconn.Pid) && filepath.IsAbs(theirs) && proc.SameFile(theirs, ours)
}

// keepLedgerTidy gathers the names of a second's requests, so that a config file is read once for all of them.
func (s *Session) keepLedgerTidy(ctx context.Context) {
	for wait.Sleep(ctx, wait.UntilPulse(time.Second)) {
		if names := s.config.Inbox.untidy.take(); len(names) > 0 {
			began := time.Now()
			s.tidyLedger(ctx, names)
			wait.Sleep(ctx, 10*time.Since(began)) // since a long config takes addconn seconds
		}
	}
}

// tidyLedger compares the ledger with the config files. That keeps deleted connections from piling up, and
// finds those that addconn read from a file that we can't see, which a restart must not take for removed.
func (s *Session) tidyLedger(ctx context.Context, names map[string]bool) {
	ledger, config := s.config.Store.Ledger, s.start.Setup.Config
	files := map[string]map[string]bool{}
	lacks := func(file, name string) bool {
		if _, read := files[file]; !read {
			sections, err := s.config.Installation.Sections(ctx, file)
			if errors.Is(err, pluto.ErrNoConfig) {
				sections = map[string]bool{}
			} else if err != nil {
				sections = nil // broken or half written, which tells nothing
			}
			files[file] = sections
		}
		return files[file] != nil && !files[file][whack.Section(name)]
	}
	obsolete, elsewhere := map[string]bool{}, map[string]uint64{}
	for name := range names {
		for _, e := range ledger.Reach(name) {
			parent, _ := ledger.Get(whack.Section(e.Name))
			if e.Deleted && len(parent.Requests) == 0 {
				obsolete[e.Name] = lacks(config, e.Name)
			} else if e.Origin == intent.FromAddconn && len(e.Requests) > 0 && lacks(cmp.Or(e.Config, config), e.Name) {
				elsewhere[e.Name] = e.Serial
			}
		}
	}
	if ctx.Err() == nil && len(files) > 0 {
		ledger.Revise(func(e *intent.Entry) bool {
			e.Elsewhere = e.Elsewhere || elsewhere[e.Name] == e.Serial
			return !e.Deleted || !obsolete[e.Name]
		})
		var gone []string
		for name := range obsolete {
			if len(ledger.Reach(whack.Section(name))) == 0 {
				gone = append(gone, whack.Section(name))
			}
		}
		ledger.NoteSections(nil, gone)
	}
}

// A nameSet collects names for another goroutine.
type nameSet struct {
	mu    sync.Mutex
	names map[string]bool
}

func (s *nameSet) add(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.names == nil {
		s.names = map[string]bool{}
	}
	s.names[name] = true
}

func (s *nameSet) take() map[string]bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	names := s.names
	s.names = nil
	return names
}
