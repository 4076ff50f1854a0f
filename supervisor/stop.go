package supervisor

import (
	"context"
	"errors"
	"fmt"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/state/intent"
)

// stop ends pluto, and leaves the kernel and the run directory as the next owner should find them.
func (l *loop) stop(ctx context.Context, why exit) error {
	l.config.Log.Info("stopping", "keep_tunnels", why.keepTunnels)
	wasRunning := l.lifecycle.phase == running
	l.orders.stopping.Store(true)
	l.host.systemd.Stopping()
	l.step(event{phase: stopping})
	l.answerWaiters(errStopping)
	store := l.shared.Store
	// However this ends, the next boot closes what is closed now. A state directory that fails is in the log, and is no reason to fail the stop.
	_ = storeGuards(l.host, l.shared.Report)
	var err error
	if why.keepTunnels {
		l.endAttempt()
		store.Ledger.UpdateGlobals(func(g *intent.Globals) { g.Reload = true })
		l.workOnKernel(func() { err = store.Keeper.Limit() })
	} else {
		// The links stay up for a while after us, so only an operator's stop may open the tunnels' traffic.
		ending := state.Open
		if l.host.shuttingDown != nil && l.host.shuttingDown(ctx) {
			l.config.Log.Info("the host is shutting down, so the guards stay")
			ending = state.StayClosed
		}
		if wasRunning {
			l.awaitProcess(func() { l.shutDownPluto(ctx, why.shutdown, ending) })
		}
		l.endAttempt()
		err = l.teardown(ctx, ending)
	}
	// A client that sees its shutdown end may start another pluto at once, so the directory must be free by then.
	err = errors.Join(err, l.host.runDirectory.Vacate(why.keepTunnels))
	close(l.orders.stopped)
	l.gate.Close()
	if err != nil {
		return fmt.Errorf("while stopping: %w", err)
	}
	return nil
}

func (l *loop) endAttempt() {
	if l.attempt != nil {
		l.attempt.end(errStopping)
		l.awaitProcess(func() { <-l.attempt.ended })
		l.release()
	}
}

// shutDownPluto lets pluto tell the peers and run the updown scripts. It returns when pluto has ended, or has not got the request.
// If pluto hangs instead, the probe ends it.
func (l *loop) shutDownPluto(ctx context.Context, request whack.Request, ending state.Ending) {
	a := l.attempt
	a.stopSession()
	// First, so that being killed in the midst of this revives nothing. But guards that are to stay need the ledger to the last.
	if ending == state.Open {
		_ = l.shared.Store.Ledger.Clear() // the teardown tries again, and reports
	}
	if protocol := a.build.Protocol; request.Bytes == nil || !protocol.Understands(request) {
		request = protocol.Request(whack.Shutdown, "", "")
	}
	l.orders.farewell, _ = a.process.Shutdown(ctx, request) // a pluto that hasn't heard is killed next
}

// teardown removes whatever is left once there is no pluto.
func (l *loop) teardown(ctx context.Context, ending state.Ending) error {
	var kernelErr, hostErr error
	l.workOnKernel(func() {
		keeper := l.shared.Store.Keeper
		var guardErr error
		if ending == state.StayClosed {
			_, guardErr = keeper.Guard(true) // with --preserve=off, Libreswan 5 has just flushed them
		}
		_, kernelErr = keeper.Teardown(ending)
		kernelErr = errors.Join(guardErr, kernelErr)
	})
	ledgerErr := errors.Join(l.shared.Store.Ledger.Clear(), l.shared.Store.Applied.Clear())
	if ledgerErr != nil {
		const warning = "pluto-supervisor: the shutdown is not stored, so the next start would bring the connections back: %v: remove that file"
		l.orders.farewell += whack.Line(whack.CodeClientProblem, fmt.Sprintf(warning, ledgerErr))
	}
	l.awaitProcess(func() { hostErr = l.shared.Installation.Leave(ctx) })
	return errors.Join(kernelErr, ledgerErr, hostErr)
}
