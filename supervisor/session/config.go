package session

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/supervisor/converge"
)

// This file keeps the ledger and pluto in step with the applied config.

// reconcileWithConfig comes once pluto has all definitions. It drops the entries that had no definition but the config's,
// and that the config no longer asks for. And it enters the sections that the config does ask for, and that pluto lacks.
func (s *Session) reconcileWithConfig(release bool) {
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
	s.config.Report.KernelError(s.config.Store.Forget(gone, release))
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
	for _, a := range actions {
		sections[whack.Section(a.Name)] = true
	}
	definitions := Turn{s}.Read(ctx, s.start.Setup.Applied, slices.Sorted(maps.Keys(sections))).Requests
	bySection := map[string][]string{}
	for _, name := range slices.Sorted(maps.Keys(definitions)) {
		bySection[whack.Section(name)] = append(bySection[whack.Section(name)], name)
	}
	for _, a := range actions {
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
