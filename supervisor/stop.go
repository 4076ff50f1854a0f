package supervisor

import (
	"context"
	"errors"
	"fmt"
	"time"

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
	err = errors.Join(err, l.lock.Vacate(!keep || !l.gateStored))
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
		<-l.life.ended
	}
	l.gate.Refuse(errStopping)
}

// teardown lets pluto tell the peers and run the updown scripts, if it can, and removes whatever is left.
func (l *loop) teardown(ctx context.Context) error {
	if life := l.current.Load(); life != nil {
		life.settle()
		l.gate.Refuse(errStopping)
		// First, so that being killed in the midst of this revives nothing.
		_ = l.ledger.Clear()
		life.acrossFlush(func() {
			if _, err := life.client.Protocol.Parse(l.shutdown.Bytes); err != nil {
				l.shutdown = life.client.Protocol.Request(whack.Shutdown, "", "")
			}
			l.farewell, _ = life.client.Do(life.ctx, l.shutdown) // if it hangs instead, the probe ends its life
			for {
				select {
				case <-life.child.Done():
					return
				case <-time.After(time.Second):
					l.systemd.Extend()
				}
			}
		})
	}
	l.endLife()
	var err error
	l.workOnKernel(func() { _, err = l.keeper.Teardown(false) })
	return errors.Join(err, l.ledger.Clear(), l.Install.StopNFLog(ctx, l.setup))
}
