package supervisor

import (
	"context"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/reload"
	"pluto-supervisor/supervisor/report"
	"pluto-supervisor/supervisor/session"
)

// A loop decides when a pluto starts and ends. Only its own goroutine touches it.
type loop struct {
	config Config
	host   host
	shared session.Config
	gate   *gate.Gate
	orders *orders

	reloader *reload.Reloader

	lifecycle lifecycle
	// attempt is nil during a back-off, which ends with retry, or earlier with mended. stopWatching gives up on the latter.
	attempt      *attempt
	retry        <-chan time.Time
	mended       <-chan struct{}
	stopWatching func()
	// readyAt is when the attempt's pluto became ready, and lastRestart when a session last restarted its own.
	readyAt, lastRestart time.Time
	crashes              crashLoop
	// waiters want to know when pluto is ready again.
	waiters []chan error
}

// An exit is why the loop has ended.
type exit struct {
	keepTunnels bool
	// shutdown is the client's request that ended it, if one did.
	shutdown whack.Request
	err      error
}

// run returns when it is time to stop. Pluto may still be running.
func (l *loop) run(ctx context.Context) exit {
	interval := time.Second
	if due := l.host.systemd.WatchdogInterval(); due > 0 {
		interval = min(interval, due)
	}
	tick := time.NewTimer(wait.UntilPulse(interval))
	defer tick.Stop()
	for l.start(ctx, false); ; {
		var reached <-chan phase
		var ended <-chan struct{}
		if l.attempt != nil {
			reached, ended = l.attempt.reached, l.attempt.ended
		}
		select {
		case next := <-reached:
			l.advance(next)
		case <-ended:
			if out, over := l.recover(ctx); over {
				return out
			}
		case <-l.retry:
			l.start(ctx, false)
		case <-l.mended:
			l.start(ctx, false)
		case order := <-l.orders.restarts:
			l.restart(ctx, order)
		case done := <-l.orders.readies:
			l.awaitReady(ctx, done)
		case request := <-l.orders.shutdowns:
			return exit{keepTunnels: request.Ops.Has(whack.LeaveState), shutdown: request}
		case sig := <-l.orders.signals:
			if sig != unix.SIGHUP { // which pluto ignores too
				return exit{keepTunnels: l.keepsOn(ctx, sig)}
			}
		case <-tick.C:
			l.beat()
			tick.Reset(wait.UntilPulse(interval))
			if l.lifecycle.phase == running {
				l.shared.Report.Problem(status.ProblemCrashLoop, l.crashes.whileReady(time.Since(l.readyAt)))
			}
			if l.host.runDirectory.Gone() {
				return exit{keepTunnels: l.config.OnStop == OnStopKeep, err: fmt.Errorf("the run directory %s has been removed", l.config.Dir)}
			}
		}
	}
}

// keepsOn reports whether the tunnels stay after a signal to stop.
func (l *loop) keepsOn(ctx context.Context, sig os.Signal) bool {
	if sig == unix.SIGUSR1 || l.config.OnStop != OnStopSystemd {
		return sig == unix.SIGUSR1 || l.config.OnStop == OnStopKeep
	}
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	ordered, err := l.host.systemd.StopIsOrdered(ctx)
	if err != nil {
		l.config.Log.Warn(`systemd doesn't say whether this is a stop or a restart, so the tunnels are kept; "pluto-supervisor cleanup" removes them`, "error", err)
	}
	return !ordered
}

// step takes the lifecycle one step on, and makes the gate and the status follow.
func (l *loop) step(e event) {
	l.lifecycle = l.lifecycle.step(e)
	next := l.lifecycle
	if why := next.turnsAway(); why != nil {
		l.gate.Refuse(why)
	} else if next.phase == running {
		l.gate.Open(l.attempt.session)
	} else {
		l.gate.Queue()
	}
	l.shared.Board.Update(func(f *health.Facts) {
		if f.State == status.Running {
			f.AwaySince = time.Now()
		}
		f.State, f.Pluto.Error, f.Silence = next.state(), "", 0
		if next.refusal != nil {
			f.Pluto.Error = next.refusal.Error()
		}
	})
	l.shared.Report.TellSystemd()
}

// start begins an attempt. With asked, an operator has cut the back-off short.
func (l *loop) start(ctx context.Context, asked bool) {
	if l.mended != nil {
		l.stopWatching()
	}
	l.step(event{phase: preparing, asked: asked})
	ctx, end := context.WithCancelCause(ctx)
	l.attempt = &attempt{
		shared: l.shared, choose: l.chooseConfig, openGate: l.host.runDirectory.OpenGate, lastRestart: l.lastRestart,
		prober: pluto.Prober{
			Interval: l.config.ProbeInterval, Timeout: l.config.ProbeTimeout, Problem: l.shared.Report.Problem, Answered: l.shared.Board.Metrics.Probed,
			Silent: func(silence time.Duration) { l.shared.Board.Update(func(f *health.Facts) { f.Silence = silence }) },
		},
		doubts: pluto.Doubts{
			MayBeRefused: l.lifecycle.refusal != nil || !l.lifecycle.everReady, AfterFailure: l.lifecycle.unready > 0,
			Reload: l.shared.Store.Ledger.Globals().Reload,
		},
		end: end, reached: make(chan phase), entered: make(chan struct{}), ended: make(chan struct{}),
	}
	l.retry, l.mended, l.readyAt = nil, nil, time.Time{}
	go l.attempt.run(ctx)
}

// chooseConfig runs on the attempt's goroutine.
func (l *loop) chooseConfig(ctx context.Context, prepare func(*libreswan.Config) error) (reload.Choice, error) {
	// Systemd's job is to fail over files that don't pass, so that scripts notice. Its next try then takes the applied config.
	howStarted := func(ctx context.Context) reload.Start {
		bySystemctl := l.config.OnStop == OnStopSystemd && l.host.systemd.StartIsOrdered(ctx)
		asPluto := l.config.Started != nil
		return reload.Start{Ordered: bySystemctl, Awaited: bySystemctl || asPluto}
	}
	return l.reloader.ForPluto(ctx, howStarted, prepare)
}

// advance enters the phase that the attempt has reached.
func (l *loop) advance(next phase) {
	first := !l.lifecycle.everReady
	// A restart that was asked for during this attempt has ended it, and is served by the next.
	// Only the loop knows of that in time, so it is the loop that takes an order for carried out.
	served := next == running && !l.attempt.superseded
	if next == running {
		l.reloader.NoteReady(l.attempt.choice, l.attempt.setup.Autos, served)
	}
	l.step(event{phase: next})
	l.attempt.entered <- struct{}{}
	if first && l.lifecycle.unready == 0 {
		l.host.systemd.Extend() // a slow host is not cut short, and a pluto that keeps ending is
	}
	if next != running {
		return
	}
	l.readyAt = time.Now()
	l.host.systemd.Ready()
	l.config.Log.Info("pluto is ready", "pid", l.attempt.process.Pid())
	if first && l.config.Started != nil {
		l.config.Started()
	}
	if served {
		l.answerWaiters(nil)
	}
}

func (l *loop) answerWaiters(err error) {
	for _, waiter := range l.waiters {
		waiter <- err
	}
	l.waiters = nil
}

// recover deals with the end of an attempt, and reports whether that is the supervisor's end too.
func (l *loop) recover(ctx context.Context) (exit, bool) {
	a, before := l.attempt, l.lifecycle
	out := a.outcome
	e := ending{cause: out.Cause, refusal: out.refusal, detail: out.Detail}
	if before.phase == running {
		e.readyFor = max(1, time.Since(l.readyAt))
	}
	// Without calibration we can't see a client's shutdown pass, but pluto's exit code shows it.
	shutDown := e.readyFor > 0 && !a.build.Protocol.Calibrated() && out.Cause == status.CauseExit && out.exit.Code == 0
	// Whoever waits for our start, be it a script or systemctl, hears of a refusal at once, as they would from pluto.
	awaited := !before.everReady && (l.config.Started != nil || l.config.OnStop == OnStopSystemd)
	if shutDown || awaited && out.refusal != nil {
		return exit{keepTunnels: !shutDown, err: out.refusal}, true
	}

	l.step(event{phase: bridging, ending: e})
	l.release()
	delay := l.lifecycle.delay
	if a.process != nil {
		a.blame()
		l.noteRecovery(out, delay)
		delay = max(delay, l.bridge())
	}
	l.step(event{phase: waiting})
	l.retry = time.After(delay)
	if why := l.lifecycle.turnsAway(); why != nil {
		if before.refusal == nil || before.refusal.Error() != l.lifecycle.refusal.Error() {
			l.config.Log.Error("pluto can't start; its tunnels are kept, and it is tried again, at once if its files change", "error", l.lifecycle.refusal)
		}
		l.answerWaiters(why)
		ctx, l.stopWatching = context.WithCancel(ctx)
		l.mended = l.shared.Installation.Mended(ctx)
	}
	return exit{}, false
}

// release lets go of an attempt that has ended. The gate must have let go of its session.
func (l *loop) release() {
	if process := l.attempt.process; process != nil {
		process.Release()
	}
	l.attempt = nil
	l.shared.Board.Update(func(f *health.Facts) { f.Pluto.Pid, f.Unpolled = 0, true })
}

func (l *loop) noteRecovery(out outcome, delay time.Duration) {
	if out.refusal != nil {
		return
	}
	if out.Cause == status.CauseStuck || out.Cause == status.CausePeerMoved {
		l.lastRestart = out.Time
	}
	l.shared.Board.Recover(out.Recovery)
	l.shared.Report.NoteRecovery(out.Recovery)
	l.host.recovered.Send()
	l.config.Log.Warn(out.Detail+"; keeping its tunnels and starting another", "cause", string(out.Cause), "in", delay)
	l.shared.Report.Problem(status.ProblemCrashLoop, l.crashes.after(out.Recovery))
}

// bridge makes the kernel safe for the next pluto, and returns how long that must wait at the least.
func (l *loop) bridge() time.Duration {
	l.workOnKernel(func() {
		fenced, err := l.shared.Store.Keeper.Bridge()
		l.shared.Report.Problem(status.ProblemKernel, err)
		l.shared.Report.Fence(fenced)
	})
	// No earlier, or the tunnels would seem down until they have their bridges.
	l.shared.Report.NotePoll(report.Poll{})
	l.shared.Inbox.Retire.Send()
	l.shared.Report.Publish()
	return l.shared.Store.Keeper.UntilDistinct()
}

// awaitReady answers once there is a pluto that is ready, or none can start.
func (l *loop) awaitReady(ctx context.Context, done chan error) {
	if l.lifecycle.phase == running && !l.attempt.superseded {
		done <- nil
		return
	}
	l.waiters = append(l.waiters, done)
	if l.attempt == nil {
		l.start(ctx, false)
	}
}

// restart replaces pluto. Only an operator's makes the config the truth again, and gives what was fenced or set aside another chance.
func (l *loop) restart(ctx context.Context, order restartOrder) {
	l.waiters = append(l.waiters, order.done)
	byOperator := order.why.cause == status.CauseOperator
	if byOperator {
		ledger := l.shared.Store.Ledger
		ledger.UpdateGlobals(func(g *intent.Globals) { g.Reload = true })
		ledger.Revise(func(e *intent.Entry) bool {
			e.Fenced, e.Strikes = false, 0
			return true
		})
	}
	if l.attempt == nil {
		l.start(ctx, byOperator)
		return
	}
	if byOperator && l.lifecycle.phase == running {
		l.attempt.session.ForgetLostSettings()
	}
	l.attempt.superseded = true
	l.attempt.end(order.why)
}
