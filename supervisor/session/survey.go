package session

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/supervisor/converge"
	"pluto-supervisor/supervisor/report"
)

// survey gathers the facts from the kernel, pluto and the host, and makes a plan of them.
func (s *Session) survey(ctx context.Context) (converge.Plan, error) {
	store, began := s.config.Store, time.Now()
	if s.rosterStale {
		s.config.Inbox.scope.Store(nil) // a new connection's policy may come between the dump and the listing
	}
	var listing whack.Listing
	var listErr error
	found, err := store.Keeper.Survey(func(unexplained bool) (*whack.Loaded, []whack.State, error) {
		// Without calibration, any request may have changed the connections.
		if s.rosterStale || unexplained || !s.protocol.Calibrated() {
			listing, listErr = s.listAll(ctx)
		} else {
			listing, listErr = s.pluto.List(ctx, whack.ShowStates)
		}
		if listErr == nil {
			listErr = s.identifyPeers(ctx, listing.States)
		}
		return s.facts.Roster, listing.States, listErr
	}, s.standing)
	if errors.Is(err, state.ErrOutdated) {
		s.config.Inbox.survey.Send()
	} else if listErr == nil && (err != nil || !store.Keeper.Busy()) {
		s.config.Report.Problem(health.ProblemKernel, err)
	}
	if found.Connections == nil {
		return converge.Plan{}, err
	}
	s.config.Report.Fence(found.Fenced)
	for _, selector := range found.Unclaimed {
		s.config.Log.Info("removed what was inherited and not declared again", "selector", selector)
	}
	s.rosterStale = s.rosterStale || someNameHasResolved(s.facts.Roster, listing.States)
	if found.ListingInDoubt {
		s.rosterStale = true
		s.config.Inbox.survey.Send()
	}
	// What the kernel has refused is yet to be done.
	found.Unsure = found.Unsure || found.ListingInDoubt || err != nil

	f := &s.facts
	f.Survey++
	f.Time, f.States, f.Found, f.News = began, listing.States, found, s.config.Inbox.takeNews()
	f.News.Listened, s.listenedSinceSurvey = s.listenedSinceSurvey, false
	s.lookAtHost()
	plan := s.plan()
	store.Ledger.Observe(found, f.Roster, returning(plan, f.Kept))
	return plan, nil
}

// someNameHasResolved reports whether pluto talks to a peer whose address it didn't know when it last listed its connections.
func someNameHasResolved(roster *whack.Loaded, states []whack.State) bool {
	return slices.ContainsFunc(states, func(s whack.State) bool {
		c, _ := roster.Get(s.Name)
		return c.Unresolved
	})
}

// standing adds to the ledger's what we have undertaken ourselves: a connection stays closed while we are bringing it back.
func (s *Session) standing(name string) bridge.Standing {
	standing := s.config.Store.Ledger.Standing(name)
	if !s.protocol.Calibrated() {
		standing.Routed, standing.Up = false, false // a client may have ended that intent unseen
		return standing
	}
	// The last pluto may have acted on auto= and died before anybody looked.
	standing.Pending = standing.Pending || s.facts.Survey == 0 && standing.Automatic
	bringingBack := s.planner.Owes(name) || s.facts.Survey == 0 && standing.WasUp
	standing.Up = standing.Up || standing.Known && !standing.Fenced && !standing.TakenDown && bringingBack
	return standing
}

// returning names the connections that are on their way back to how they were last seen.
func returning(plan converge.Plan, kept []state.Kept) map[string]bool {
	names := maps.Clone(plan.Owed)
	maps.Copy(names, plan.OnLoan) // a trap that pluto puts for one of these is no part of how it was
	for name := range plan.Lacks {
		names[name] = true
	}
	for _, k := range kept {
		names[k.Name] = names[k.Name] || k.Claimed && !k.Draining
	}
	return names
}

// listAll reads the roster anew.
func (s *Session) listAll(ctx context.Context) (whack.Listing, error) {
	listing, err := s.pluto.List(ctx, whack.Status)
	s.rosterStale = err != nil
	if err != nil {
		return whack.Listing{}, err
	}
	s.config.Report.Problem(health.ProblemListing, unreadProblem(listing.Unread))
	s.facts.Roster = whack.LoadedIn(listing)
	if s.protocol.Calibrated() { // otherwise a client may add a connection unseen
		s.config.Inbox.scope.Store(s.facts.Roster.Scope())
	}
	s.facts.Host.NotePluto(listing.Interfaces)
	s.config.Report.KernelError(s.config.Store.Enrol(s.facts.Roster, s.autos()))
	s.facts.RosterSerial = s.config.Store.Ledger.Serial()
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
	unoriented := slices.ContainsFunc(s.facts.Roster.Connections, func(c whack.Connection) bool { return c.Unoriented })
	missing := false
	for section := range s.start.Setup.Autos {
		missing = missing || !s.facts.Roster.Has(section)
	}
	// First, so that a change which comes after the reading brings another survey.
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

// publish shows the last survey and its plan in the status.
func (s *Session) publish(plan converge.Plan) {
	c := s.config
	c.Report.Problem(health.ProblemAddress, plan.HeldBack)
	c.Report.NoteSurvey(report.Survey{Facts: s.facts, Plan: plan, Build: s.protocol.Build, Refusals: maps.Clone(s.refusals)})
	// In this order, there is no moment at which an old list of connections counts as surveyed.
	unsure := s.facts.Found.Unsure || s.rosterStale
	c.Board.Update(func(f *health.Facts) { f.Unsurveyed = f.Unsurveyed || unsure })
	c.Report.Publish()
	c.Board.Update(func(f *health.Facts) { f.Unsurveyed = unsure })
	c.Report.TellVerdict()
}
