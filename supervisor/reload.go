package supervisor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/report"
	"pluto-supervisor/supervisor/session"
)

// This file sees a reload through, however many plutos that takes. The session does the work.

// A reloader serves one reload at a time.
type reloader struct {
	shared session.Config
	orders *orders
	// turn has a value while a reload or a look at the files is under way, and covers the rest.
	turn chan struct{}
	// last is the config as it was last read, and refusal what was wrong with it.
	last    pluto.Review
	refusal error
	// reloaded is the stamp of the files that the last reload has read.
	reloaded string
}

func newReloader(shared session.Config, orders *orders) *reloader {
	return &reloader{shared: shared, orders: orders, turn: make(chan struct{}, 1)}
}

// takeTurn reports false if ctx ends first.
func (r *reloader) takeTurn(ctx context.Context) bool {
	select {
	case r.turn <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (r *reloader) endTurn() { <-r.turn }

// reload returns when the config is in force, as far as Libreswan takes it.
func (r *reloader) reload(ctx context.Context, dryRun bool) (result status.Reload) {
	if !r.takeTurn(ctx) {
		return session.Refused(ctx.Err())
	}
	defer r.endTurn()
	if dryRun {
		result = r.dryRun(ctx)
		result.DryRun = true
		return result
	}
	ledger := r.shared.Store.Ledger
	before := ledger.Entries()
	// A client that hangs up must not leave the work half done.
	result, err := r.seeThrough(context.WithoutCancel(ctx))
	result.Lost = report.Lost(ledger.Losses(before, ledger.Entries()))
	if err != nil {
		result.Refused = session.Refused(err).Refused
	}
	r.refusal, r.reloaded = result.Err(), ""
	if r.last.Text != nil {
		r.reloaded = r.last.Text.Stamp
	}
	if r.refusal != nil {
		r.shared.Log.Error("a reload has not applied all of the config", "error", r.refusal)
	}
	r.showPending()
	if r.refusal == nil {
		if err := r.orders.Stored(); err != nil {
			result.Refused = session.Refused(err).Refused
		}
	}
	return result
}

// dryRun has a running pluto try the new definitions, as a reload would. It waits for no other pluto.
func (r *reloader) dryRun(ctx context.Context) status.Reload {
	ledger := r.shared.Store.Ledger
	review, err := r.shared.Installation.Review(ctx)
	if err != nil {
		return session.Refused(err)
	}
	result, known := session.Preview(ledger, review)
	if result.Err() != nil {
		return result
	}
	if known && len(result.Added)+len(result.Changed) > 0 && r.isRunning() {
		order := session.ReloadOrder{Review: review, DryRun: true, Done: make(chan session.Reloaded, 1)}
		if out, taken := r.offer(order); taken && !out.Again {
			return *out.Result
		}
	}
	result.Lost, known = session.PreviewLosses(ledger, review)
	result.LostUnknown = !known
	return result
}

// seeThrough repeats the order until a pluto has outlived it. The result has the edit as it was first found, and the last refusals.
func (r *reloader) seeThrough(ctx context.Context) (result status.Reload, err error) {
	const tries = 6
	ledger, begun := r.shared.Store.Ledger, false
	for try := range tries {
		if r.last, err = r.shared.Installation.Review(ctx); err != nil {
			return result, err
		}
		preview, known := session.Preview(ledger, r.last)
		if err := preview.Err(); err != nil {
			return result, err
		}
		if try == 0 {
			result = preview
		}
		if !known && r.isRunning() {
			return result, r.applyByRestart(ctx, preview.Restart)
		}
		if len(preview.Setup) > 0 {
			if err := r.shared.Installation.Check(ctx, r.isRunning()); err != nil {
				return status.Reload{}, fmt.Errorf("nothing is applied, because the next pluto could not start: %w", err)
			}
		}
		ledger.UpdateGlobals(func(g *intent.Globals) { g.Applying = true })
		out, waited, err := r.order(ctx)
		if err != nil {
			return result, err // the next pluto that does start applies the edit
		}
		// A pluto that has started meanwhile has left the session nothing to find.
		begun = begun || waited
		if out.Result != nil && !begun {
			result, begun = *out.Result, true
		}
		if !out.Again {
			ledger.UpdateGlobals(func(g *intent.Globals) { g.Applying = false })
			result.Refused = out.Result.Refused
			return result, nil
		}
	}
	return result, errors.New(`pluto or the config's files keep changing under the reload: see "pluto-supervisor status"`)
}

// applyByRestart is for an edit that can't be told from the rest of the config.
func (r *reloader) applyByRestart(ctx context.Context, reason string) error {
	ledger := r.shared.Store.Ledger
	ledger.UpdateGlobals(func(g *intent.Globals) { g.Applying = true })
	err := r.orders.replacePluto(ctx, status.CauseReload, "a reload needs a new pluto, because "+reason)
	if err != nil && r.isRunning() { // the restart was refused, so a later crash is not to finish this reload
		ledger.UpdateGlobals(func(g *intent.Globals) { g.Applying = false })
	}
	return err
}

func (r *reloader) isRunning() bool { return r.shared.Board.Shared().State == status.Running }

// order gives the last review to a session, and reports whether it had to wait for one. It fails if pluto can't start.
func (r *reloader) order(ctx context.Context) (_ session.Reloaded, waited bool, err error) {
	order := session.ReloadOrder{Review: r.last, Done: make(chan session.Reloaded, 1)}
	for waited = !r.isRunning(); ; waited = true {
		if err := r.orders.awaitReady(ctx); err != nil {
			return session.Reloaded{}, waited, err
		}
		if out, taken := r.offer(order); taken {
			return out, waited, nil
		}
	}
}

// offer reports false if the pluto that was ready has ended already.
func (r *reloader) offer(order session.ReloadOrder) (_ session.Reloaded, taken bool) {
	select {
	case r.shared.Inbox.Reloads <- order:
		return <-order.Done, true
	case <-time.After(time.Second):
		return session.Reloaded{}, false
	}
}

// showPending makes the status say how the last review differs from what pluto has, and reports whether it does.
func (r *reloader) showPending() (pending bool) {
	installation := r.shared.Installation
	if installation.Text().Stamp == installation.Accepted() {
		r.shared.Report.Problem(status.ProblemConfig, nil)
		return false
	}
	var differences string
	if r.last.Text != nil {
		preview, known := session.Preview(r.shared.Store.Ledger, r.last)
		if differences = sumUp(preview); differences == "" && known {
			installation.Accept(r.last) // whatever was refused was not about the config
			r.shared.Report.Problem(status.ProblemConfig, nil)
			return false
		}
	}
	var problem error
	if r.refusal != nil {
		problem = fmt.Errorf("pluto doesn't have the config as it is now: %w", r.refusal)
	} else if differences != "" {
		problem = fmt.Errorf(`the config differs from what pluto has (%s): run %s`, differences, status.Command("reload", status.OwnUnit()))
	} else if r.last.Text == nil {
		return false // a look follows
	}
	r.shared.Report.Problem(status.ProblemConfig, problem)
	return problem != nil
}

func sumUp(preview status.Reload) string {
	if err := preview.Err(); err != nil {
		return err.Error()
	}
	var changed, parts []string
	for _, c := range preview.Changed {
		changed = append(changed, c.Name)
	}
	for _, kind := range []struct {
		verb  string
		names []string
	}{{"added", preview.Added}, {"changed", changed}, {"removed", preview.Removed}} {
		if len(kind.names) > 0 {
			parts = append(parts, kind.verb+": "+strings.Join(session.Some(kind.names), ", "))
		}
	}
	if len(preview.Setup) > 0 {
		parts = append(parts, "changed: config setup")
	}
	return strings.Join(parts, "; ")
}
