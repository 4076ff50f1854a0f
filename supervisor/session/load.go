package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
)

// Launch is how to start the next pluto.
func Launch(config Config, build *pluto.Build, setup pluto.Setup) pluto.Launch {
	config.Inbox.reset()
	launch := converge.PlanLaunch(config.Store.Ledger.Entries(), config.Store.Keeper.Kept(), setup, build.Protocol.Build)
	for _, e := range config.Store.Ledger.Entries() {
		if section := whack.Section(e.Name); e.Suspended {
			// Only pluto can tell which traffic an edited section is to close, so it gets that for a moment.
			treatment := pluto.OnlyLoad
			if last, _ := config.Store.Ledger.Section(section); last == setup.Applied.Text().Of(section) {
				treatment = pluto.Withhold
			}
			launch.Treatments[e.Name], launch.Treatments[section] = treatment, treatment
		}
	}
	if name := config.Inbox.contact.Load(); name != nil { // it is defined anew before it has routes to lose
		for _, name := range []string{*name, whack.Section(*name)} {
			launch.Treatments[name] = max(launch.Treatments[name], pluto.OnlyLoad)
		}
	}
	launch.Log = logListener{config.Inbox, config.Store, config.Report}
	return launch
}

// Load brings a new pluto to the intent, but for initiating. No client may reach pluto or the ledger meanwhile.
// It reports false if ctx ends first. A pluto that is dying ends that, and the probe sees to one that hangs.
func (s *Session) Load(ctx context.Context) bool {
	// A pluto that dies cuts the work short once, or twice if it is slow about it. More often, the cause is another.
	const explainedByDeath = 2
	for failures := 1; ; failures++ {
		err := s.load(ctx)
		if err == nil {
			s.config.Report.Problem(status.ProblemReplay, s.settings.problem())
			return true
		}
		s.config.Log.Debug("the replay was cut short", "error", err)
		if failures > explainedByDeath && ctx.Err() == nil {
			s.config.Report.Problem(status.ProblemReplay, fmt.Errorf("pluto runs, but can't be given its connections, which is tried again each second: %w", err))
		}
		if !wait.Sleep(ctx, time.Second) {
			return false
		}
	}
}

func (s *Session) load(ctx context.Context) error {
	globals := s.config.Store.Ledger.Globals()
	stages := []func(context.Context) error{s.awaitConfig, s.loadTakenBack, s.replaySettings, s.loadDefinitions, s.fillReplayedGroups, s.loadContact, s.loadRoutes}
	for _, stage := range stages {
		if err := stage(ctx); err != nil {
			return err
		}
	}
	if globals.Deaf {
		if _, err := s.submit(ctx, whack.Unlisten, ""); err != nil {
			return err
		}
	}
	if err := s.pluto.Probe(ctx); err != nil {
		return err
	}
	s.config.Board.Update(func(f *health.Facts) { f.Deaf = globals.Deaf })
	// An operator who has edited the config must find what it no longer covers gone when the restart returns.
	if s.start.Purpose.Edit && s.config.Store.Keeper.Busy() {
		if _, err := s.pollNow(ctx); err != nil {
			// If pluto is ending, the order is left to the next one. An error of the kernel must not keep a sound one from its clients.
			return cmp.Or(ctx.Err(), s.pluto.Probe(ctx))
		}
	}
	return nil
}

// submit sends a request of our own that takes no more than a name.
func (s *Session) submit(ctx context.Context, op whack.Op, name string) (whack.Reply, error) {
	return s.pluto.Submit(ctx, s.protocol.Request(op, name, ""))
}

// awaitConfig reads the list of connections of a pluto that has loaded its config and listens.
func (s *Session) awaitConfig(ctx context.Context) error {
	held, err := s.start.Process.AwaitConfig(ctx, s.config.Progress)
	if err != nil {
		return err
	}
	s.start.Setup.Autos = maps.Clone(s.start.Setup.Autos)
	for section := range held { // addconn may have failed to list them
		if s.start.Setup.Autos == nil {
			s.start.Setup.Autos = map[string]libreswan.Auto{}
		}
		s.start.Setup.Autos[section] = libreswan.AutoStart
	}
	listing, err := s.listAll(ctx)
	if err != nil {
		return err
	}
	var requests []whack.Request
	if len(listing.Interfaces) == 0 { // its addconn has failed to tell it
		requests = append(requests, s.protocol.Request(whack.Listen, "", ""))
	}
	requests = append(requests, converge.StartsForPluto(s.facts.Loaded, held)...)
	for _, r := range requests {
		if _, err := s.pluto.Submit(ctx, r); err != nil {
			return err
		}
	}
	if len(requests) > 0 {
		_, err = s.listAll(ctx)
	}
	s.facts.NoteGroups()
	return err
}

// loadDefinitions gives pluto the connections of the ledger, and takes from it those that clients had deleted.
func (s *Session) loadDefinitions(ctx context.Context) error {
	actions := s.plan().Only(status.ActionDelete, status.ActionLoad)
	if len(actions) == 0 {
		return nil
	}
	s.start.Process.BeforeLoad()
	err := s.runAll(ctx, actions)
	s.start.Process.AfterLoad()
	if err != nil {
		return err
	}
	// Listing a connection takes pluto nearly as long as loading it. Where the outcome is plain, that can wait until pluto is ready.
	var names []string
	plain := true
	for _, a := range actions {
		reached := s.config.Store.Ledger.Reach(a.Name)
		addsOne := a.Op == status.ActionLoad && len(reached) == 1 && reached[0].Origin == intent.FromWhack
		plain = plain && addsOne && s.replayed[a.Name].Added()
		names = append(names, a.Name)
	}
	if plain {
		s.facts.Loaded = s.facts.Loaded.With(names)
		return nil
	}
	_, err = s.listAll(ctx)
	return err
}

// fillReplayedGroups is a stage of its own, since a replay that is cut short doesn't load again what it has loaded.
func (s *Session) fillReplayedGroups(ctx context.Context) error {
	return s.fillGroups(ctx, slices.Sorted(maps.Keys(s.replayed))...)
}

// loadRoutes routes what is meant to be routed, and undoes what the config has done against clients' requests.
func (s *Session) loadRoutes(ctx context.Context) error {
	s.takeConfig()
	plan := s.plan()
	if plan.CanWait() {
		s.awaitCalm(ctx)
	}
	return s.runAll(ctx, plan.Actions)
}

// awaitCalm lets the exchanges end that pluto has begun by itself, for auto=start.
func (s *Session) awaitCalm(ctx context.Context) {
	for len(converge.Bridged(s.config.Store.Keeper.Kept())) > 0 {
		began := time.Now()
		listing, err := s.pluto.List(ctx, whack.ShowStates)
		if err != nil || !s.pacer.UnderWay(time.Now(), listing.States) || !wait.Sleep(ctx, converge.LeastPace+min(time.Since(began), converge.MostPace/10)) {
			return
		}
	}
}

// runAll carries out actions that are plain requests. It fails if pluto can't be reached, and not if pluto refuses one.
func (s *Session) runAll(ctx context.Context, actions []converge.Action) (err error) {
	for len(actions) > 0 && err == nil {
		if n := converge.Batch(actions, s.start.AfterFailure); n > 0 {
			actions, err = actions[n:], s.runBatch(ctx, actions[:n])
		} else {
			actions, err = actions[1:], s.runOne(ctx, actions[0])
		}
	}
	return err
}

var operations = map[status.Action]whack.Op{
	status.ActionDelete: whack.Delete, status.ActionDown: whack.Down, status.ActionUnroute: whack.Unroute, status.ActionRoute: whack.Route,
}

func (s *Session) requestsFor(a converge.Action) []whack.Request {
	if a.Op != status.ActionLoad {
		name := a.Name
		if a.Child.Serial != 0 {
			name = fmt.Sprint("#", a.Child.Serial) // one instance of the template
		}
		return []whack.Request{s.protocol.Request(operations[a.Op], name, "")}
	}
	requests := []whack.Request{{Ops: whack.Add, Name: a.Name, Bytes: a.Requests[0]}}
	for _, key := range a.Requests[1:] {
		requests = append(requests, whack.Request{Ops: whack.Key, Name: a.Name, Bytes: key})
	}
	return requests
}

func (s *Session) runBatch(ctx context.Context, actions []converge.Action) error {
	var requests []whack.Request
	var owners []converge.Action
	for _, a := range actions {
		for _, r := range s.requestsFor(a) {
			requests, owners = append(requests, r), append(owners, a)
		}
	}
	s.loadedStale = true
	return s.pluto.DoAll(ctx, requests, func(i int, reply whack.Reply) { s.noteReply(owners[i], requests[i], reply) })
}

// runOne carries out one action. If pluto ends over it, its connection is to blame.
func (s *Session) runOne(ctx context.Context, a converge.Action) error {
	s.loadedStale = true
	for _, r := range s.requestsFor(a) {
		if s.start.AfterFailure || s.facts.Poll > 0 {
			s.suspect = a.Name
		}
		reply, err := s.pluto.Submit(ctx, r)
		if err == nil || errors.Is(err, whack.ErrUnsent) {
			s.suspect = ""
		}
		if err != nil {
			return err
		}
		s.noteReply(a, r, reply)
	}
	return nil
}

// noteReply takes in pluto's answer to one request of an action.
func (s *Session) noteReply(a converge.Action, r whack.Request, reply whack.Reply) {
	s.config.Progress()
	refusal := reply.Err()
	if r.Ops != whack.Key {
		s.planner.Took(a, time.Now(), refusal)
	}
	switch {
	case refusal == nil && r.Ops == whack.Add && a.Requests != nil:
		s.replayed[r.Name] = reply
	case refusal != nil:
		s.config.Log.Warn("pluto rejects a request that an earlier one took", "request", r.String(), "error", refusal)
	}
	if refusal != nil && !r.Ops.Has(whack.Add|whack.Route) && s.refusals[r.Name] == nil {
		s.refusals[r.Name] = fmt.Errorf("pluto refused the replay's %v: %w", r.Ops, refusal)
	}
}
