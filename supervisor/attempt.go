package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/supervisor/reload"
	"pluto-supervisor/supervisor/session"
)

// An attempt is one try at a pluto, from the preflight to its exit. It has its own goroutine, and tells the loop of each phase.
type attempt struct {
	shared session.Config
	// choose finds the config for this pluto, and calls prepare with it.
	choose func(ctx context.Context, prepare func(*libreswan.Config) error) (reload.Choice, error)
	prober pluto.Prober
	// openGate makes sure that the gate listens, for clients of that protocol.
	openGate func(*whack.Protocol) error
	doubts   pluto.Doubts
	// lastRestart is when a session last restarted its pluto.
	lastRestart time.Time

	// end kills pluto, for a reason.
	end context.CancelCauseFunc
	// The attempt sends each phase that it reaches, and goes on once the loop has entered it.
	reached chan phase
	entered chan struct{}
	// superseded is set by the loop when it has been ordered to make another attempt.
	superseded bool
	// ended is closed when nothing of the attempt runs any more.
	ended chan struct{}

	// The loop may read these from the phase running on, or after the end. They are nil if the attempt did not get that far.
	build   *pluto.Build
	choice  reload.Choice
	setup   pluto.Setup
	process pluto.Process
	session *session.Session
	// stopSession returns once the session has ended, and leaves pluto running.
	stopSession func()
	outcome     outcome
}

// A verdict is our reason for killing a pluto.
type verdict struct {
	cause    status.Cause
	detail   string
	evidence *status.Evidence
}

func (v *verdict) Error() string { return v.detail }

// An outcome is how an attempt ended. With a refusal, Libreswan would not start.
type outcome struct {
	status.Recovery
	exit    proc.Exit
	refusal error
}

func (a *attempt) run(ctx context.Context) {
	defer close(a.ended)
	defer a.end(nil)
	err := a.prepare(ctx)
	if err == nil && a.reach(ctx, spawning) {
		a.process, err = a.shared.Installation.Start(ctx, a.build, session.Launch(a.shared, a.build, a.setup))
	}
	if a.process == nil {
		a.outcome = judge(context.Cause(ctx), nil)
		if ctx.Err() == nil {
			a.outcome.refusal = &StartError{Code: 1, Message: err.Error()}
		}
		return
	}
	context.AfterFunc(ctx, a.process.Kill)
	a.shared.Board.Update(func(f *health.Facts) { f.Pluto.Pid = a.process.Pid() })
	a.session = session.New(a.shared, session.Start{
		Build: a.build, Setup: a.setup, Purpose: a.choice.Purpose, Process: a.process, AfterFailure: a.doubts.AfterFailure, LastRestart: a.lastRestart,
		Restart: func(cause status.Cause, reason string) { a.end(&verdict{cause, reason, nil}) },
	})
	var probing, attending sync.WaitGroup
	sessionCtx, cancel := context.WithCancel(ctx)
	a.stopSession = func() {
		cancel()
		attending.Wait()
	}
	probing.Go(func() {
		if hang := a.prober.AwaitHang(ctx, a.process); hang != nil {
			a.end(&verdict{status.CauseHang, "pluto " + hang.Why, hang.Evidence})
		}
	})
	attending.Go(func() { a.attend(sessionCtx) })
	<-a.process.Done()
	cause := context.Cause(ctx)
	a.end(nil)
	a.outcome = judge(cause, a.process)
	a.stopSession()
	probing.Wait()
}

// reach reports false if ctx has ended before the loop has entered the phase.
func (a *attempt) reach(ctx context.Context, next phase) bool {
	select {
	case a.reached <- next:
		<-a.entered
		return true
	case <-ctx.Done():
		return false
	}
}

func (a *attempt) prepare(ctx context.Context) error {
	installation := a.shared.Installation
	build, err := installation.Measure(ctx, a.doubts)
	if build == nil {
		return err
	}
	// Clients get their refusal from the gate, so it opens even for a pluto that can't start.
	if err := errors.Join(err, a.openGate(build.Protocol)); err != nil {
		return err
	}
	a.build = build
	a.shared.Report.Problem(status.ProblemUpgrade, nil)
	a.shared.Report.Problem(status.ProblemSecrets, nil)
	a.choice, err = a.choose(ctx, func(config *libreswan.Config) (err error) {
		a.setup, err = installation.Prepare(ctx, build, config, a.doubts)
		return err
	})
	a.shared.Board.Update(func(f *health.Facts) { f.Pluto.Version, f.Preserve = string(build.Version), string(a.setup.Preserve) })
	if err != nil {
		return err
	}
	session.RefreshLedger(ctx, a.shared, build, a.setup, a.choice.Purpose)
	return context.Cause(ctx)
}

func (a *attempt) attend(ctx context.Context) {
	if a.process.AwaitAnswer(ctx) && a.reach(ctx, loading) && a.session.Load(ctx) && a.reach(ctx, running) {
		a.session.Attend(ctx)
	}
}

// judge says why an attempt has ended. The cause is why we have ended it, if we have, and process is nil if there was none.
func judge(cause error, process pluto.Process) outcome {
	out := outcome{Recovery: status.Recovery{Time: time.Now(), Evidence: &status.Evidence{}}}
	ours, killed := errors.AsType[*verdict](cause)
	if killed {
		out.Cause, out.Detail = ours.cause, ours.detail
	}
	if process == nil {
		return out
	}
	ending := process.Ending()
	out.exit = ending.Exit
	// A pluto that ends by another signal than ours had crashed already, and was slow over its core dump.
	if killed && ours.cause == status.CauseHang && out.exit.Signal != 0 && out.exit.Signal != unix.SIGKILL {
		killed = false
	}
	switch {
	case killed && ours.evidence != nil:
		out.Evidence = ours.evidence
	case killed:
	case out.exit.Signal != 0:
		out.Cause, out.Detail = status.CauseCrash, fmt.Sprint("pluto ", out.exit)
	default:
		out.Cause, out.Detail = status.CauseExit, fmt.Sprint("pluto ", out.exit)
		if meaning := libreswan.ExplainExit(out.exit.Code); meaning != "" {
			out.Detail += " (" + meaning + ")"
		}
		if process.Heard().IsZero() && out.exit.Code != 0 {
			out.refusal = &StartError{Code: out.exit.Code, Message: out.Detail + ": " + ending.LastWords}
		}
	}
	if ending.Fatal != "" && !killed && out.refusal == nil {
		out.Detail += ": " + ending.Fatal
	}
	out.Evidence.Requests, out.Evidence.Log = ending.Requests, ending.Log
	if out.Cause.Planned() {
		out.Evidence = nil
	}
	return out
}

// blame counts strikes against the connections that may have ended pluto.
func (a *attempt) blame() {
	out := a.outcome
	if !slices.Contains([]status.Cause{status.CauseCrash, status.CauseExit, status.CauseHang}, out.Cause) {
		return // pluto was still answering when we ended it
	}
	fromOutside := out.Cause != status.CauseHang && (out.exit.Signal == unix.SIGKILL || out.exit == proc.Exit{})
	a.session.Blame(!fromOutside)
}
