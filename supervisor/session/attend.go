package session

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
)

const (
	// A poll follows every change after a lull, and comes round anyway: more often while something is unsettled.
	pollLull    = 30 * time.Millisecond
	longestLull = 200 * time.Millisecond
	pollLatest  = 2 * time.Second
	// PollRestful is the time between two polls of a pluto at rest.
	PollRestful = 15 * time.Second
	// The kernel lists all policies or none, so among very many the rest is longer. This keeps it to about half a percent of a core.
	restPerPolicy = time.Millisecond
)

var errUpgraded = fmt.Errorf("Libreswan's programs have changed since pluto started: run %s, which keeps the traffic", status.Command("restart", status.OwnUnit())) //nolint:staticcheck // a name

// wedgePatience leaves time for people to see the wedge. It is random, since the peers of a wedged host tend to be wedged too.
func wedgePatience() time.Duration { return 20*time.Second + rand.N(15*time.Second) }

// Attend follows a pluto that is ready, until ctx ends.
func (s *Session) Attend(ctx context.Context) {
	var helpers sync.WaitGroup
	defer helpers.Wait()
	if s.config.WatchSecrets {
		helpers.Go(func() { s.followSecrets(ctx) })
	}
	helpers.Go(func() { s.serveOrders(ctx) })
	helpers.Go(func() { s.followCertificates(ctx) })
	helpers.Go(func() { s.lookups.serve(ctx) })
	helpers.Go(func() {
		if s.config.Installation.AwaitUpgrade(ctx, s.start.Build) {
			s.config.Report.Problem(status.ProblemUpgrade, errUpgraded)
		}
	})
	s.probationEnds = time.Now().Add(converge.Suspicion)
	for s.awaitChange(ctx, s.converge(ctx)) {
	}
}

// A schedule says when the next poll comes.
type schedule struct {
	// latest is the longest wait, and took is what the last poll needed.
	latest, took time.Duration
	// due is that of the plan's next action, or zero.
	due time.Time
}

// converge polls once, and carries out the plan.
func (s *Session) converge(ctx context.Context) schedule {
	s.config.Inbox.poll.Clear()
	next := schedule{latest: pollLatest}
	var polled time.Time
	var initiates []converge.Action
	_ = s.config.Exclusive(ctx, func() error { // a poll that fails is tried again after the longest wait
		polled = time.Now()
		s.start.Process.AfterLoad() // in case the request that BeforeLoad was for has failed
		s.pacer.beforePoll()
		plan, err := s.poll(ctx)
		next.took = time.Since(polled)
		if err != nil {
			s.config.Board.Update(func(f *health.Facts) { f.Unpolled = true })
			return err
		}
		othersUnderWay := s.pacer.UnderWay(time.Now(), s.facts.States)
		initiates, next.due = s.carryOut(ctx, plan.Actions, othersUnderWay), plan.Next
		if len(plan.Actions) > 0 {
			next.due = time.Now() // only another poll shows what has come of them, and what is left
		} else if !s.isNegotiating() {
			s.config.Inbox.Calm.Send()
		}
		s.publish(plan)
		if s.reviewProbation() && s.isAtRest() {
			next.latest = max(PollRestful, restPerPolicy*time.Duration(s.facts.Found.Policies))
		}
		// Polls take pluto's time, so they get a twentieth of it at most, unless something asks for one.
		next.latest = max(next.latest, 20*next.took)
		return nil
	})
	// With many tunnels a poll takes longer than an exchange, so one serves for several turns of initiates. Clients go in between.
	stale := polled.Add(20 * next.took)
	if !next.due.IsZero() {
		s.courtesy.giveWay(ctx, polled)
	}
	for len(initiates) > 0 && time.Now().Before(stale) {
		began := time.Now()
		initiates = s.initiateMore(ctx, initiates)
		s.courtesy.giveWay(ctx, began)
	}
	return next
}

// initiateMore takes another turn for the initiates that the last one has left, and returns those that are left again.
// Planning for a thousand tunnels takes as long as an exchange, so it is done again only if a client has changed the intent.
func (s *Session) initiateMore(ctx context.Context, initiates []converge.Action) (left []converge.Action) {
	_ = s.config.Exclusive(ctx, func() error { // it fails only when the session ends
		if s.toldSincePlan {
			initiates = s.plan().Only(status.ActionInitiate)
		}
		left = s.carryOut(ctx, initiates, false)
		return nil
	})
	return left
}

func (s *Session) isNegotiating() bool {
	return slices.ContainsFunc(s.facts.States, func(st whack.State) bool { return !st.Settled() })
}

func (s *Session) isAtRest() bool {
	return !s.facts.Found.Unsure && !s.config.Store.Keeper.Busy() && !s.isNegotiating()
}

// awaitChange returns true when it is time for the next poll.
func (s *Session) awaitChange(ctx context.Context, next schedule) bool {
	latest, nudge := next.latest, s.config.Inbox.poll
	if !next.due.IsZero() {
		latest = min(latest, max(pollLull, time.Until(next.due)))
	}
	select {
	case <-ctx.Done():
		return false
	case <-time.After(latest):
		return true
	case <-nudge:
	}
	// Changes come in bursts, and one poll at the end of a burst will do.
	lull := max(pollLull, min(next.took, longestLull, latest))
	for limit := time.Now().Add(max(time.Second, 20*next.took)); wait.Sleep(ctx, lull); {
		now := time.Now()
		if actionIsDue := !next.due.IsZero() && now.After(next.due); len(nudge) == 0 || now.After(limit) || actionIsDue {
			return true
		}
		nudge.Clear()
	}
	return false
}

// reviewProbation clears connections of their strikes once pluto has outlived their initiates, and reports whether all are.
func (s *Session) reviewProbation() (over bool) {
	if s.probationEnds.IsZero() || time.Now().Before(s.probationEnds) {
		return s.probationEnds.IsZero()
	}
	suspects := s.planner.Suspects(s.start.Process.Heard())
	s.config.Store.Ledger.Revise(func(e *intent.Entry) bool {
		if !e.SetAside() && !slices.Contains(suspects, e.Name) {
			e.Strikes = 0
		}
		return true
	})
	if len(suspects) == 0 {
		s.probationEnds = time.Time{}
	}
	return len(suspects) == 0
}

// Blame counts a strike against each connection that pluto was busy with for us when it came to grief. It comes after Attend has returned.
// An initiate takes a while, so it counts only byItself, and not if pluto was killed from outside.
func (s *Session) Blame(byItself bool) {
	var suspects []string
	if s.suspect != "" {
		suspects = []string{s.suspect}
	} else if byItself {
		suspects = s.planner.Suspects(s.start.Process.Heard())
	}
	s.config.Store.Ledger.Update(suspects, func(e *intent.Entry) {
		e.Strikes++
		if e.SetAside() {
			s.config.Log.Error("pluto keeps ending over one connection; setting that aside until a client or a restart asks for it", "connection", e.Name)
		}
	})
}
