package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

var errStopping = errors.New("the supervisor is stopping")

// loop is the state that only the loop's goroutine touches.
type loop struct {
	*supervisor
	history history
	// life is nil during a back-off, and retry is then its end.
	life  *life
	retry <-chan time.Time
	// refusal is why clients are turned away, and inputs are the files whose change could end that.
	refusal     error
	inputs      watch.Files
	inputsStamp string
	// mended is closed by such a change, during the back-off after a refusal, unless stopWatching is called first.
	mended       <-chan struct{}
	stopWatching func()
	crashes      crashLoop
	// waiters want to know when pluto is ready again.
	waiters   []chan error
	everReady bool
	// shutdown is the client's request that ended the loop, if one did.
	shutdown whack.Request
}

// run returns when it is time to stop, with whether to keep the tunnels. Pluto may still be running.
func (l *loop) run(ctx context.Context) (keep bool, err error) {
	interval := time.Second
	if due := l.systemd.WatchdogInterval(); due > 0 {
		interval = min(interval, due)
	}
	tick := time.NewTimer(untilPulse(interval))
	defer tick.Stop()
	// Go would keep what a recovery or a long listing took for many minutes, and a host may run hundreds of supervisors.
	shrink := time.NewTimer(untilPulse(surveyRestful))
	defer shrink.Stop()
	for l.start(ctx); ; {
		var ready, ended <-chan struct{}
		if l.life != nil {
			ended = l.life.ended
			if l.life.readyAt.IsZero() {
				ready = l.life.ready
			}
		}
		select {
		case <-ready:
			l.becameReady()
		case <-ended:
			if done, err := l.recover(ctx); done {
				return err != nil, err
			}
		case <-l.retry:
			l.start(ctx)
		case <-l.mended:
			l.start(ctx)
		case done := <-l.restarts:
			l.restartNow(ctx, done)
		case l.shutdown = <-l.stops:
			return l.shutdown.Ops.Has(whack.LeaveState), nil
		case sig := <-l.signals:
			if sig != unix.SIGHUP { // which pluto ignores too
				return l.keepsOn(ctx, sig), nil
			}
		case <-shrink.C:
			debug.FreeOSMemory()
			shrink.Reset(untilPulse(surveyRestful))
		case <-tick.C:
			l.beat()
			tick.Reset(untilPulse(interval))
			if l.life != nil && !l.life.readyAt.IsZero() && l.crashes.outlasted(time.Since(l.life.readyAt)) {
				l.problem(health.ProblemCrashLoop, nil)
			}
			if l.lock.Gone() {
				return l.OnStop == OnStopKeep, fmt.Errorf("the run directory %s has been removed", l.Dir)
			}
		}
	}
}

// keepsOn reports whether the tunnels stay after a signal to stop.
func (l *loop) keepsOn(ctx context.Context, sig os.Signal) bool {
	if sig == unix.SIGUSR1 || l.OnStop != OnStopSystemd {
		return sig == unix.SIGUSR1 || l.OnStop == OnStopKeep
	}
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	ordered, err := l.systemd.StopIsOrdered(ctx)
	if err != nil {
		l.Log.Warn(`systemd doesn't say whether this is a stop or a restart, so the tunnels are kept; "pluto-supervisor cleanup" removes them`, "error", err)
	}
	return !ordered
}

func (l *loop) enter(next health.State) {
	l.board.Update(func(f *health.Facts) {
		if f.State == health.Running {
			f.AwaySince = time.Now()
		}
		f.State, f.Pluto.Error, f.Silence = next, "", 0
		if l.refusal != nil {
			f.Pluto.Error = l.refusal.Error()
		}
	})
	l.tellSystemd()
}

func (l *loop) start(ctx context.Context) {
	if l.mended != nil {
		l.stopWatching()
		l.mended = nil
	}
	// Otherwise the last stamp stays, which spares a recovery the work. At worst that makes one try too many.
	if l.refusal != nil || !l.everReady {
		l.inputs = watch.Join{l.Install, &libreswan.Tree{Root: l.setup.Config}, &libreswan.Tree{Root: l.setup.Secrets}}
		l.inputsStamp = l.inputs.Stamp()
	}
	next := health.Starting
	if l.everReady {
		next = health.Recovering
	}
	l.enter(next)
	l.life, l.retry = l.newLife(ctx, l.history), nil
	go l.life.run()
}

func (l *loop) becameReady() {
	l.life.readyAt, l.refusal = time.Now(), nil
	l.enter(health.Running)
	l.systemd.Ready()
	l.Log.Info("pluto is ready", "pid", l.life.child.Pid)
	if !l.everReady && l.Started != nil {
		l.Started()
	}
	l.everReady = true
	if l.life.ctx.Err() == nil {
		l.answerWaiters(nil)
	}
}

func (l *loop) answerWaiters(err error) {
	for _, waiter := range l.waiters {
		waiter <- err
	}
	l.waiters = nil
}

// recover deals with the end of a life, and reports whether that is the supervisor's end too.
func (l *loop) recover(ctx context.Context) (bool, error) {
	life := l.life
	l.life = nil
	out := life.outcome
	e := ending{asked: out.Cause == health.CauseOperator, refused: out.refusal != nil}
	if !life.readyAt.IsZero() {
		e.readyFor = max(1, time.Since(life.readyAt))
	}
	// Without calibration we can't see a client's shutdown pass, but pluto's exit code shows it.
	if e.readyFor > 0 && life.client.Protocol == nil && out.Cause == health.CauseExit && out.exit.Code == 0 {
		return true, nil
	}
	// Whoever waits for our start, be it a script or systemctl, hears of a refusal at once, as they would from pluto.
	if awaited := l.Started != nil || l.OnStop == OnStopSystemd; out.refusal != nil && !l.everReady && awaited {
		return true, out.refusal
	}
	delay, refuse := l.history.after(e)
	repeated := l.refusal != nil && out.refusal != nil && l.refusal.Error() == out.refusal.Error()
	if l.refusal = nil; out.refusal != nil {
		l.refusal = out.refusal
	} else if refuse {
		l.refusal = fmt.Errorf("%d plutos in a row have ended before they were ready; the last time, %s", l.history.unready, out.Detail)
	}
	if l.retry = time.After(delay); delay > 0 {
		l.enter(health.Backoff)
	} else {
		l.enter(health.Recovering)
	}
	if life.child != nil {
		if out.refusal == nil {
			l.board.Recover(out.Recovery)
			l.Log.Warn(out.Detail+"; keeping its tunnels and starting another", "cause", string(out.Cause), "in", delay)
			l.problem(health.ProblemCrashLoop, l.crashes.after(out.Recovery))
		}
		l.bridge()
	}
	if l.refusal != nil {
		if !repeated {
			l.Log.Error("pluto can't start; its tunnels are kept, and it is tried again as soon as its config or secrets change", "error", l.refusal)
		}
		why := fmt.Errorf("pluto can't start: %w", l.refusal)
		l.gate.Refuse(why)
		l.answerWaiters(why)
		l.mended, l.stopWatching = l.awaitMending(ctx, l.inputs, l.inputsStamp)
	}
	return false, nil
}

func (l *loop) restartNow(ctx context.Context, done chan error) {
	l.waiters = append(l.waiters, done)
	l.ledger.UpdateGlobals(func(g *state.Globals) { g.Reload = true })
	l.ledger.Revise(func(e *state.Entry) bool {
		e.Fenced, e.Strikes = false, 0
		return true
	})
	if ready := l.current.Load(); ready != nil {
		ready.forgetLostSettings()
	}
	if l.life != nil {
		l.life.end(&verdict{health.CauseOperator, "an operator asked for a restart", nil})
		return
	}
	l.history = history{}
	l.start(ctx)
}

// restart is an operator's. It refuses if the next pluto could not start, and otherwise returns when that is ready.
func (s *supervisor) restart(ctx context.Context) error {
	err := s.Install.CheckConfig(ctx, s.PlutoArgs)
	if l := s.current.Load(); err == nil && l != nil {
		err = s.Install.Selftest(ctx, s.PlutoArgs, s.Dir.Private()+"/selftest")
	}
	if err != nil {
		return fmt.Errorf("not restarting, because the next pluto could not start: %w", err)
	}
	done := make(chan error, 1)
	select {
	case s.restarts <- done:
	case <-s.stopped:
		return errStopping
	}
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
