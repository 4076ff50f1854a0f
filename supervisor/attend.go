package supervisor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

const (
	// A survey follows every change after a lull, and comes round anyway: more often while something is unsettled.
	surveyLull    = 30 * time.Millisecond
	surveyLatest  = 2 * time.Second
	surveyRestful = 15 * time.Second

	// cureInterval is the least time between two restarts for wedged connections.
	cureInterval = 10 * time.Minute
)

// attend follows a ready pluto for the rest of its life.
func (l *life) attend(ctx context.Context) {
	if l.WatchSecrets {
		l.work.Go(func() { l.watchSecrets(ctx) })
	}
	l.work.Go(func() { l.watchPrograms(ctx) })
	l.work.Go(func() { l.keepLedgerTidy(ctx) })
	wedges := health.WedgeWatch{Version: l.build.Version}
	// Time for people to see it; and jitter, since the peers of a wedged host tend to be wedged too.
	cureAfter := 20*time.Second + rand.N(15*time.Second)
	started, acquitted := time.Now(), false
	for {
		l.resurvey.clear()
		began, next, took := time.Now(), surveyLatest, time.Duration(0)
		var states []whack.State
		var due, crossingDue time.Time
		more := false
		_ = l.gate.Exclusive(ctx, func() error {
			began = time.Now()
			l.showLink() // in case the request for which it was hidden has failed
			found, listed, err := l.survey(ctx)
			if took, states = time.Since(began), listed; err != nil {
				return err
			}
			l.pickUpAddresses(ctx)
			wedged := wedges.Look(time.Now(), states)
			l.cure(wedged, cureAfter)
			l.uncross(ctx, found, states)
			if !l.pacer.underWay(time.Now(), states) || len(l.bridged()) == 0 {
				more = l.collect(ctx, states, began)
			}
			var owed map[string]bool
			owed, due = l.owed()
			crossingDue = l.crossings.next()
			l.report.noteSurvey(surveyResult{roster: l.roster, found: found, states: states, owed: owed, wedged: wedged, serial: l.rosterSerial})
			l.board.Update(func(f *health.Facts) { f.Unsurveyed = f.Unsurveyed || found.Unsure })
			l.publish()
			l.board.Update(func(f *health.Facts) { f.Unsurveyed = found.Unsure })
			if !acquitted && time.Since(started) > suspicion {
				l.acquit()
				acquitted = len(l.lastInitiated()) == 0
			}
			if acquitted && !found.Unsure && len(l.keeper.Kept()) == 0 && !slices.ContainsFunc(states, func(s whack.State) bool { return !s.Settled() }) {
				next = surveyRestful
			}
			// Surveys take pluto's time, so they get a twentieth of it at most, unless something asks for one.
			next = max(next, 20*took)
			return nil
		})
		// With many tunnels a survey takes longer than an exchange, so one serves for several rounds. Clients go in between.
		for more && time.Since(began) < 10*took {
			more = false
			_ = l.gate.Exclusive(ctx, func() error {
				more = l.collect(ctx, states, began)
				_, due = l.owed()
				return nil
			})
		}
		if !l.awaitChange(ctx, next, took, sooner(due, crossingDue)) {
			return
		}
	}
}

// awaitChange returns true when it is time for the next survey. due is that of the next debt or crossing, or zero.
func (l *life) awaitChange(ctx context.Context, latest, took time.Duration, due time.Time) bool {
	if !due.IsZero() {
		latest = min(latest, max(surveyLull, time.Until(due)))
	}
	select {
	case <-ctx.Done():
		return false
	case <-time.After(latest):
		return true
	case peerings := <-l.ignored:
		l.renegotiate(ctx, peerings)
	case <-l.resurvey:
	}
	for limit := time.Now().Add(max(time.Second, 20*took)); sleep(ctx, max(surveyLull, min(took, time.Second))); {
		if now := time.Now(); len(l.resurvey) == 0 || now.After(limit) || !due.IsZero() && now.After(due) {
			return true
		}
		l.resurvey.clear()
	}
	return false
}

// survey compares pluto, the kernel and the ledger. The caller has the gate's turn.
func (l *life) survey(ctx context.Context) (found state.Findings, states []whack.State, err error) {
	var listErr error
	found, err = l.keeper.Survey(func(unexplained bool) (*state.Roster, []whack.State, error) {
		var listing whack.Listing
		// Without calibration, any request may have changed the connections.
		if l.rosterStale.Load() || unexplained || l.client.Protocol == nil {
			listing, listErr = l.listAll(ctx)
		} else {
			listing, listErr = l.client.List(ctx, whack.ShowStates)
		}
		states = listing.States
		return l.roster, states, listErr
	}, l.ledger.Standing)
	if errors.Is(err, state.ErrOutdated) {
		l.resurvey.send()
	} else if listErr == nil && (err != nil || len(l.keeper.Kept()) == 0) {
		l.problem(health.ProblemKernel, err)
	}
	if found.Connections == nil {
		return found, nil, err
	}
	l.fence(found.Fenced)
	for _, selector := range found.Abandoned {
		l.Log.Info("removed what was inherited and not declared again", "selector", selector)
	}
	l.owing.Do(func() { l.owe(time.Now()) })
	l.reckon(time.Now(), found)
	l.adopt(l.surveyed, states)
	l.surveyed = states
	owed, _ := l.owed()
	l.ledger.Observe(found, l.roster, func(name string) bool { return owed[name] })
	return found, states, nil
}

// cure restarts pluto for connections that have been wedged for long enough. No request is known to free them.
func (l *life) cure(wedged map[string]time.Time, after time.Duration) {
	for _, name := range slices.Sorted(maps.Keys(wedged)) {
		if age := time.Since(wedged[name]); age > after && (l.lastCure.IsZero() || time.Since(l.lastCure) > cureInterval) {
			l.lastCure = time.Now()
			l.end(&verdict{health.CauseStuck, fmt.Sprintf("pluto had left the exchange of connection %q without a timer for %v", name, age.Round(time.Second)), nil})
		}
	}
}
