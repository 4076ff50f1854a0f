package supervisor

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/reload"
	"pluto-supervisor/supervisor/session"
)

// orders are how other goroutines reach the loop. They are the gate's Owner too.
type orders struct {
	// These are set before the gate or the API listens.
	shared   session.Config
	reloader *reload.Reloader

	signals chan os.Signal
	// restarts ask for a new pluto. readies take the one that there is, and only cut a back-off short.
	restarts  chan restartOrder
	readies   chan chan error
	shutdowns chan whack.Request

	stopping atomic.Bool
	// stopped is closed once all is cleaned up. farewell is then pluto's answer to its shutdown.
	stopped  chan struct{}
	farewell whack.Reply
}

// A restartOrder's done gets one value, and must have room for that.
type restartOrder struct {
	why  *verdict
	done chan error
}

func newOrders() *orders {
	return &orders{
		signals: make(chan os.Signal, 8), restarts: make(chan restartOrder), readies: make(chan chan error),
		shutdowns: make(chan whack.Request), stopped: make(chan struct{}),
	}
}

// restart is an operator's.
func (o *orders) restart(ctx context.Context) error {
	if err := o.reloader.TakeFiles(ctx); err != nil {
		return fmt.Errorf("not restarting, and nothing is applied: %w", err)
	}
	if err := o.replacePluto(ctx, status.CauseOperator, "an operator asked for a restart"); err != nil {
		return err
	}
	if err := o.reloader.PutBackAfterStart(context.WithoutCancel(ctx)); err != nil {
		return fmt.Errorf("pluto is restarted, and has the last definitions of what it rejects: %w", err)
	}
	return o.Stored()
}

// open is an operator's too.
func (o *orders) open(name string) (status.Opened, error) {
	if o.stopping.Load() {
		return status.Opened{}, errStopping
	}
	opened, err := session.Open(o.shared, name)
	if err != nil {
		return opened, err
	}
	return opened, o.Stored()
}

// renewCertificate refuses if the next pluto could not start.
func (o *orders) renewCertificate(ctx context.Context) error {
	if applied := o.shared.Store.Applied.Config(); applied != nil {
		if err := o.shared.Installation.Check(ctx, applied, true); err != nil {
			return fmt.Errorf("not restarting, because the next pluto could not start: %w", err)
		}
	}
	return o.replacePluto(ctx, status.CauseCertificate, "the certificate's files have changed")
}

// replacePluto returns when the next pluto is ready.
func (o *orders) replacePluto(ctx context.Context, cause status.Cause, reason string) error {
	order := restartOrder{&verdict{cause, reason, nil}, make(chan error, 1)}
	select {
	case o.restarts <- order:
		return awaitAnswer(ctx, order.done)
	case <-o.stopped:
		return errStopping
	}
}

// awaitReady returns when pluto is ready, or why it can't start.
func (o *orders) awaitReady(ctx context.Context) error {
	done := make(chan error, 1)
	select {
	case o.readies <- done:
		return awaitAnswer(ctx, done)
	case <-o.stopped:
		return errStopping
	}
}

func awaitAnswer(ctx context.Context, done <-chan error) error {
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Offline deletes or takes down a connection, or ends a peer's bridges, while pluto can't start.
func (o *orders) Offline(r whack.Request) (reply whack.Reply, done bool) {
	switch op := r.Ops &^ whack.Async; {
	case o.stopping.Load():
		return "", false
	case session.RefuseSuspended(o.shared, r) != "":
		return session.RefuseSuspended(o.shared, r), true
	case op != 0 && op&^whack.Dismissals == 0:
		var err error
		reply, _, err = session.Dismiss(o.shared, r.Dismissal())
		done = err == nil
	case (op == whack.Delete || op == whack.Down) && len(o.shared.Store.Ledger.Reach(r.Name)) > 0:
		session.Enact(o.shared, intent.Request{Ops: r.Ops, Name: r.Name})
		done = true
	default:
		reply, _ = session.DeleteClosed(o.shared, r) // the status has the kernel's error, and the client gets pluto's
		done = reply != ""
	}
	if done {
		o.shared.Report.Publish()
	}
	return reply, done
}

// Stored comes before anybody is told that a change of the intent has succeeded.
func (o *orders) Stored() error {
	select {
	case <-o.stopped:
		return errStopping // the file may be the next supervisor's by now
	default:
	}
	if err := cmp.Or(o.shared.Store.Ledger.EnsureStored(), o.shared.Store.Applied.EnsureStored()); err != nil {
		return fmt.Errorf("this is in force but not stored, so it would end with the supervisor: %w: make that directory writable, with room to spare", err)
	}
	return nil
}

// Shutdown stops the supervisor.
func (o *orders) Shutdown(r whack.Request) whack.Reply {
	select {
	case o.shutdowns <- r:
	case <-o.stopped:
	}
	<-o.stopped
	return o.farewell
}

// Observe counts a request.
func (o *orders) Observe(op whack.Op, took time.Duration, failed bool) {
	o.shared.Board.Metrics.Requested(op, took, failed)
}
