package supervisor

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/supervisor/session"
)

// orders are how other goroutines reach the loop. They are the gate's Owner too.
type orders struct {
	// shared is set before the gate or the API listens.
	shared session.Config

	signals chan os.Signal
	// restarts ask for a new pluto. readies take the one that there is, and only cut a back-off short.
	restarts, readies chan chan error
	shutdowns         chan whack.Request

	stopping atomic.Bool
	// stopped is closed once all is cleaned up. farewell is then pluto's answer to its shutdown.
	stopped  chan struct{}
	farewell whack.Reply
}

func newOrders() *orders {
	return &orders{
		signals: make(chan os.Signal, 8), restarts: make(chan chan error), readies: make(chan chan error),
		shutdowns: make(chan whack.Request), stopped: make(chan struct{}),
	}
}

// restart is an operator's. It refuses if the next pluto could not start, and otherwise returns when that is ready.
func (o *orders) restart(ctx context.Context) error {
	hasPlutoToLose := o.shared.Board.Shared().State == health.Running
	if err := o.shared.Installation.Check(ctx, hasPlutoToLose); err != nil {
		return fmt.Errorf("not restarting, because the next pluto could not start: %w", err)
	}
	return o.await(ctx, o.restarts)
}

// await gives the loop an order, and returns when pluto is ready, or why it can't start.
func (o *orders) await(ctx context.Context, kind chan<- chan error) error {
	done := make(chan error, 1)
	select {
	case kind <- done:
	case <-o.stopped:
		return errStopping
	}
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Offline deletes or takes down a connection while pluto can't start.
func (o *orders) Offline(r whack.Request) bool {
	op := r.Ops &^ whack.Async
	if op != whack.Delete && op != whack.Down || len(o.shared.Store.Ledger.Reach(r.Name)) == 0 || o.stopping.Load() {
		return false
	}
	session.Enact(o.shared, state.Told{Ops: r.Ops, Name: r.Name})
	o.shared.Report.Publish()
	return true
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
