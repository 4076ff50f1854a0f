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
	var err error
	if why.keepTunnels {
		l.endAttempt()
		store.Ledger.UpdateGlobals(func(g *intent.Globals) { g.Reload = true })
		l.workOnKernel(func() { err = store.Keeper.Limit() })
		err = errors.Join(err, l.host.storeGuards())
	} else {
		if wasRunning {
			l.awaitProcess(func() { l.shutDownPluto(ctx, why.shutdown) })
		}
		l.endAttempt()
		err = l.teardown(ctx)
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
func (l *loop) shutDownPluto(ctx context.Context, request whack.Request) {
	a := l.attempt
	a.stopSession()
	// First, so that being killed in the midst of this revives nothing.
	_ = l.shared.Store.Ledger.Clear() // the teardown tries again, and reports
	if protocol := a.build.Protocol; request.Bytes == nil || !protocol.Understands(request) {
		request = protocol.Request(whack.Shutdown, "", "")
	}
	l.orders.farewell, _ = a.process.Shutdown(ctx, request) // a pluto that hasn't heard is killed next
}

// teardown removes whatever is left once there is no pluto.
func (l *loop) teardown(ctx context.Context) error {
	var kernelErr, hostErr error
	l.workOnKernel(func() { _, kernelErr = l.shared.Store.Keeper.Teardown(state.Open) })
	ledgerErr := l.shared.Store.Ledger.Clear()
	if l.host.lasting != nil {
		ledgerErr = errors.Join(ledgerErr, l.host.lasting.Remove())
	}
	if ledgerErr != nil {
		const warning = "pluto-supervisor: the shutdown is not stored, so the next start would bring the connections back: %v: remove that file"
		l.orders.farewell += whack.Line(whack.CodeClientProblem, fmt.Sprintf(warning, ledgerErr))
	}
	l.awaitProcess(func() { hostErr = l.shared.Installation.Leave(ctx) })
	return errors.Join(kernelErr, ledgerErr, hostErr)
}
