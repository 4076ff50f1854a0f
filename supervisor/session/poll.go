package session

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/supervisor/converge"
	"pluto-supervisor/supervisor/report"
)

// poll gathers the facts from the kernel, pluto and the host, and makes a plan of them.
func (s *Session) poll(ctx context.Context) (converge.Plan, error) {
	store, began := s.config.Store, time.Now()
	if s.loadedStale {
		s.config.Inbox.scope.Store(nil) // a new connection's policy may come between the dump and the listing
	}
	var listing whack.Listing
	var listErr error
	intentOf := func(name string) bridge.Intent {
		return s.planner.IntentOf(name, store.Ledger.IntentOf(name, s.facts.Loaded), s.facts.Poll == 0, !s.protocol.Calibrated())
	}
	takenForUp := map[string]bool{}
	found, err := store.Keeper.Poll(func(unexplained bool) (*whack.Loaded, []whack.State, error) {
		// Without calibration, any request may have changed the connections.
		if s.loadedStale || unexplained || !s.protocol.Calibrated() {
			listing, listErr = s.listAll(ctx)
		} else {
			listing, listErr = s.pluto.List(ctx, whack.ShowStates)
		}
		if listErr == nil {
			listErr = s.identifyPeers(ctx, listing.States)
		}
		return s.facts.Loaded, listing.States, listErr
	}, func(name string) bridge.Intent {
		asked := intentOf(name)
		takenForUp[name] = asked.Up
		return asked
	})
	if errors.Is(err, state.ErrOutdated) {
		s.config.Inbox.poll.Send()
	} else if listErr == nil && (err != nil || !store.Keeper.Busy()) {
		s.config.Report.Problem(status.ProblemKernel, err)
	}
	if found.Connections == nil {
		return converge.Plan{}, err
	}
	s.config.Report.Fence(found.Fenced)
	for _, selector := range found.Unclaimed {
		s.config.Log.Info("removed what was inherited and not declared again", "selector", selector)
	}
	s.loadedStale = s.loadedStale || someNameHasResolved(s.facts.Loaded, listing.States)
	if found.ListingInDoubt {
		s.loadedStale = true
		s.config.Inbox.poll.Send()
	}
	// What the kernel has refused is yet to be done.
	found.Unsure = found.Unsure || found.ListingInDoubt || err != nil

	f := &s.facts
	f.Poll++
	f.Time, f.States, f.Found, f.News = began, listing.States, found, s.config.Inbox.takeNews()
	f.News.Listened, s.listenedSincePoll = s.listenedSincePoll, false
	s.lookAtHost()
	plan := s.plan()
	store.Ledger.Observe(found, f.Loaded, plan.Returning(f.Kept))
	// The poll has kept closed what we then meant to bring up. If this plan gives that up, it takes another poll to open it.
	for name, wasMeant := range takenForUp {
		if wasMeant && found.Connections[name] == nil && !intentOf(name).Up {
			f.Found.Unsure = true
			s.config.Inbox.poll.Send()
		}
	}
	return plan, nil
}

// pollAttempts bounds how long clients wait for pollNow.
const pollAttempts = 10

// pollNow is poll for work that can't wait for the next one. A poll fails for passing reasons, such as a tunnel that comes up
// while the kernel is read. It changes nothing in pluto, so it is tried again.
func (s *Session) pollNow(ctx context.Context) (converge.Plan, error) {
	for attempt := 1; ; attempt++ {
		plan, err := s.poll(ctx)
		if err == nil || attempt == pollAttempts || !wait.Sleep(ctx, pollLull) {
			return plan, err
		}
	}
}

// someNameHasResolved reports whether pluto talks to a peer whose address it didn't know when it last listed its connections.
func someNameHasResolved(conns *whack.Loaded, states []whack.State) bool {
	return slices.ContainsFunc(states, func(s whack.State) bool {
		c, _ := conns.Get(s.Name)
		return c.Unresolved
	})
}

// listAll reads the list of connections anew.
func (s *Session) listAll(ctx context.Context) (whack.Listing, error) {
	listing, err := s.pluto.List(ctx, whack.Status)
	s.loadedStale = err != nil
	if err != nil {
		return whack.Listing{}, err
	}
	s.config.Report.Problem(status.ProblemListing, unreadProblem(listing.Unread))
	s.facts.Loaded = whack.LoadedIn(listing)
	if s.protocol.Calibrated() { // otherwise a client may add a connection unseen
		s.config.Inbox.scope.Store(s.facts.Loaded.Scope())
	}
	s.certificates.noteLoaded(s.facts.Loaded)
	s.facts.Host.NotePluto(listing.Interfaces)
	s.config.Report.KernelError(s.config.Store.Enrol(s.facts.Loaded, s.autos()))
	s.facts.LoadedSerial = s.config.Store.Ledger.Serial()
	return listing, nil
}

func unreadProblem(lines []string) error {
	if len(lines) == 0 {
		return nil
	}
	return fmt.Errorf("%d lines of pluto's status can't be read, so their connections may not be looked after: report the first, %.300q", len(lines), lines[0])
}

// lookAtHost brings the facts about the host up to date.
func (s *Session) lookAtHost() {
	unoriented := slices.ContainsFunc(s.facts.Loaded.Connections, func(c whack.Connection) bool { return c.Unoriented })
	missing := false
	for section := range s.start.Setup.Autos {
		missing = missing || !s.facts.Loaded.Has(section)
	}
	// First, so that a change which comes after the reading brings another poll.
	s.config.Inbox.watchingHost.Store(unoriented || missing)
	s.readAddresses(false)
	s.facts.Host.SecretsErr = nil
	if unoriented {
		s.facts.Host.SecretsErr = s.start.Process.Secrets().Check()
	}
}

// readAddresses reads the host's addresses if they may have changed, or in any case with anew.
func (s *Session) readAddresses(anew bool) {
	host, changes := &s.facts.Host, int(s.config.Inbox.hostChanges.Load())
	if s.config.Addresses == nil || host.Known() && host.Changes == changes && !anew {
		return
	}
	addresses, err := s.config.Addresses()
	if err != nil {
		s.config.Log.Warn("can't read the host's addresses", "error", err)
	}
	host.Changes = changes
	host.NoteHost(addresses)
}

// publish shows the last poll and its plan in the status.
func (s *Session) publish(plan converge.Plan) {
	c := s.config
	c.Report.Problem(status.ProblemAddress, plan.HeldBack)
	c.Report.NotePoll(report.Poll{Facts: s.facts, Plan: plan, Build: s.protocol.Build, Refusals: maps.Clone(s.refusals)})
	// In this order, there is no moment at which an old list of connections counts as polled.
	unsure := s.facts.Found.Unsure || s.loadedStale
	c.Board.Update(func(f *health.Facts) { f.Unpolled = f.Unpolled || unsure })
	c.Report.Publish()
	c.Board.Update(func(f *health.Facts) { f.Unpolled = unsure })
	c.Report.TellVerdict()
}
