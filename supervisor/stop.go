package supervisor

import (
	"context"
	"errors"
	"fmt"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// stop ends pluto, and leaves the kernel and the run directory as the next owner should find them.
func (l *loop) stop(ctx context.Context, keep bool) error {
	l.Log.Info("stopping", "keep_tunnels", keep)
	l.stopping.Store(true)
	l.systemd.Stopping()
	l.enter(health.Stopping)
	l.answerWaiters(errStopping)
	var err error
	if keep {
		l.endLife()
		l.ledger.UpdateGlobals(func(g *state.Globals) { g.Reload = true })
		l.workOnKernel(func() { err = l.keeper.Limit() })
	} else {
		err = l.teardown(ctx)
	}
	// In systemd's store the gate goes on listening, and the next supervisor answers those who called meanwhile.
	err = errors.Join(err, l.lock.Vacate(!keep || !l.gateIsStored()))
	// A client that sees its shutdown end may start another pluto at once.
	l.lock.Close()
	close(l.stopped)
	l.gate.Close()
	if err != nil {
		return fmt.Errorf("while stopping: %w", err)
	}
	return nil
}

func (l *loop) endLife() {
	if l.life != nil {
		l.life.end(errStopping)
		l.awaitProcess(func() { <-l.life.ended })
	}
	l.gate.Refuse(errStopping)
}

// teardown lets pluto tell the peers and run the updown scripts, if it can, and removes whatever is left.
func (l *loop) teardown(ctx context.Context) error {
	if life := l.current.Load(); life != nil {
		l.awaitProcess(func() { l.shutDownPluto(life) })
	}
	l.endLife()
	var kernelErr, nflogErr error
	l.workOnKernel(func() { _, kernelErr = l.keeper.Teardown(false) })
	ledgerErr := l.ledger.Clear()
	l.awaitProcess(func() { nflogErr = l.Install.StopNFLog(ctx, l.setup) })
	return errors.Join(kernelErr, ledgerErr, nflogErr)
}

// shutDownPluto returns when pluto has ended. If it hangs instead, the probe ends it.
func (l *loop) shutDownPluto(life *life) {
	life.settle()
	l.gate.Refuse(errStopping)
	// First, so that being killed in the midst of this revives nothing.
	_ = l.ledger.Clear()
	if l.shutdown.Bytes == nil || !life.client.Protocol.Understands(l.shutdown) {
		l.shutdown = life.client.Protocol.Request(whack.Shutdown, "", "")
	}
	life.acrossFlush(func() {
		var err error
		l.farewell, err = life.client.Do(life.ctx, l.shutdown)
		if errors.Is(err, whack.ErrUnsent) {
			life.end(errStopping) // pluto hasn't heard, and goes on answering the probe
		}
		<-life.child.Done()
	})
}
