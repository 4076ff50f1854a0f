package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/veto"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// A life is one attempt at a pluto, from the preflight to its exit.
type life struct {
	*supervisor
	ctx context.Context //nolint:containedctx // it is the life's span
	// end kills pluto, for a reason.
	end     context.CancelCauseFunc
	history history

	// ready and ended are closed for the loop, which keeps readyAt and may then read outcome.
	ready, ended chan struct{}
	readyAt      time.Time
	outcome      outcome

	// These are set before the probe and the work begin.
	build    *build
	preserve Preserve
	secrets  secretFiles
	// leftoverLink is set if pluto must not see ipsec1 while it loads connections.
	leftoverLink bool
	held         heldStarts
	client       *whack.Client
	child        *proc.Child
	log          *plutoLog
	probing      sync.WaitGroup
	// The work is the replay and then the surveys. stopWork ends it early.
	work     sync.WaitGroup
	stopWork context.CancelFunc
	// These are the replay's, and stay as it has left them.
	unpinSocket  func()
	lostSettings []state.Setting
	toggled      []uint64 // by serial

	resurvey    nudge
	rosterStale atomic.Bool
	ignored     chan []state.Peering
	abandoned   nameSet
	// The rest is for whoever has the gate's turn.
	roster *state.Roster
	// rosterSerial was the ledger's when the roster was read. Later entries can't be in it.
	rosterSerial uint64
	// surveyed has the states of the last survey.
	surveyed []whack.State
	// replayed has pluto's answer for each connection that a client has yet to declare again.
	replayed map[string]whack.Reply
	debts    map[state.Peering]*debt
	// owing enters the ledger's debts, at the first survey.
	owing     sync.Once
	pacer     pacer
	crossings crossingWatch
	addresses addressWatch
	// suspect is the connection that pluto is loading or routing for us.
	suspect string
}

// A verdict is our reason for killing a pluto.
type verdict struct {
	cause    health.Cause
	detail   string
	evidence *health.Evidence
}

func (v *verdict) Error() string { return v.detail }

// An outcome is how a life ended. With a refusal, Libreswan would not start.
type outcome struct {
	health.Recovery
	exit    proc.Exit
	refusal *StartError
}

func (s *supervisor) newLife(ctx context.Context, h history) *life {
	l := &life{
		supervisor: s, history: h, ready: make(chan struct{}), ended: make(chan struct{}), stopWork: func() {}, pacer: pacer{added: s.saAdded},
		resurvey: newNudge(), ignored: make(chan []state.Peering, 16), replayed: map[string]whack.Reply{}, debts: map[state.Peering]*debt{},
	}
	l.ctx, l.end = context.WithCancelCause(ctx)
	return l
}

func (l *life) run() {
	defer close(l.ended)
	defer l.end(nil)
	defer l.showLink()
	err := l.preflight()
	if err == nil {
		if l.history.unready < hopelessAfter {
			l.gate.Queue()
		}
		err = l.launch()
	}
	if err != nil {
		if l.outcome = l.judge(); l.ctx.Err() == nil {
			l.outcome.refusal = &StartError{Code: 1, Message: err.Error()}
		}
		return
	}
	<-l.child.Done()
	l.outcome = l.judge()
	l.end(nil)
	l.work.Wait()
	l.probing.Wait()
	l.closeTap()
	l.gate.Queue()
	if l.unpinSocket != nil {
		l.unpinSocket()
	}
	l.current.Store(nil)
	l.report.noteSurvey(surveyResult{})
	l.board.Update(func(f *health.Facts) { f.Pluto.Pid, f.Unsurveyed = 0, true })
	l.blame()
}

// launch starts pluto and all that attends it.
func (l *life) launch() (err error) {
	bridged := l.bridged() // the keeper may be paused below
	l.client = &whack.Client{Protocol: l.build.protocol, Install: l.Install, Socket: l.plutoSocket(len(bridged) > 0)}
	l.secrets.tree = &libreswan.Tree{Root: l.setup.Secrets}
	l.awaitWhole(l.secrets.tree)
	l.secrets.noteStart()
	l.findLeftoverLink()
	l.hideLink()
	l.acrossFlush(func() {
		if err = l.spawn(); err != nil {
			return
		}
		context.AfterFunc(l.ctx, l.child.Kill)
		l.probing.Go(l.probe)
		l.holdStarts(bridged)
		if l.preserve == PreserveRestore {
			l.awaitFlush()
		}
	})
	if err != nil {
		return err
	}
	var ctx context.Context
	ctx, l.stopWork = context.WithCancel(l.ctx)
	l.work.Go(func() {
		if l.awaitAnswer(ctx) && l.replayUntilDone(ctx) {
			l.current.Store(l)
			l.gate.Open(l.client)
			close(l.ready)
			l.attend(ctx)
		}
	})
	return nil
}

func (l *life) spawn() error {
	reader, writer, err := logPipe()
	if err != nil {
		return err
	}
	defer writer.Close()
	spec := proc.Spec{
		Path: l.Install.Pluto, Args: append([]string{l.Install.Pluto}, l.PlutoArgs.ForChild(l.Dir.Private(), l.setup)...),
		Env: proc.Environ(), Files: []*os.File{writer, writer},
	}
	var listener *veto.Listener
	if l.preserve == PreserveVeto {
		spec.Prepare = func() (err error) {
			listener, err = veto.Install()
			return err
		}
	}
	if l.child, err = l.Install.Reaper.Start(spec); err != nil {
		if reader.Close(); listener != nil {
			listener.Close()
		}
		return err
	}
	l.client.Running = l.child.Running
	if listener != nil {
		go listener.Serve(l.child.Pid, l.board.Metrics.Vetoed)
	}
	// A core file has every key in it, and would by default land in the run directory.
	if !l.setup.DumpsCore {
		l.child.ForbidCore()
	}
	l.log = followLog(reader, l.Log.Named("pluto"), l.heed)
	if err := l.lock.NoteChild(l.child.Pid); err != nil {
		l.Log.Debug("can't record pluto's identity", "error", err)
	}
	l.board.Update(func(f *health.Facts) { f.Pluto.Pid = l.child.Pid })
	return nil
}

// heed takes from a line of pluto's log what its listings don't tell.
func (l *life) heed(line string) {
	if e, ok := whack.ParseEstablished(line); ok {
		l.keeper.NoteEstablished(e)
		l.kernelChanged.send()
	} else if name, ok := whack.ParseAbandoned(line); ok {
		l.noteAbandoned(name)
	}
	if name, news := whack.ParseInstalling(line); news {
		if l.keeper.NoteInstalling(name); name != "" {
			l.kernelChanged.send()
		}
	}
}

// awaitAnswer returns true once pluto's event loop runs.
func (l *life) awaitAnswer(ctx context.Context) bool {
	for began := time.Now(); l.client.Probe(ctx) != nil; {
		if !sleep(ctx, pollPause(began)) {
			return false
		}
	}
	return true
}

// settle ends the work and leaves pluto running.
func (l *life) settle() {
	l.stopWork()
	l.work.Wait()
}

// judge says why the life has ended.
func (l *life) judge() outcome {
	out := outcome{Recovery: health.Recovery{Time: time.Now(), Evidence: &health.Evidence{}}}
	ours, killed := errors.AsType[*verdict](context.Cause(l.ctx))
	if killed {
		out.Cause, out.Detail = ours.cause, ours.detail
	}
	if l.child == nil {
		return out
	}
	out.exit = l.child.Wait()
	l.log.drain()
	// A pluto that ends by another signal than ours had crashed already, and was slow over its core dump.
	if killed && ours.cause == health.CauseHang && out.exit.Signal != 0 && out.exit.Signal != unix.SIGKILL {
		killed = false
	}
	switch {
	case killed && ours.evidence != nil:
		out.Evidence = ours.evidence
	case killed:
	case out.exit.Signal != 0:
		out.Cause, out.Detail = health.CauseCrash, fmt.Sprint("pluto ", out.exit)
	default:
		out.Cause, out.Detail = health.CauseExit, fmt.Sprint("pluto ", out.exit)
		if meaning := libreswan.ExplainExit(out.exit.Code); meaning != "" {
			out.Detail += " (" + meaning + ")"
		}
		if l.client.Heard().IsZero() && out.exit.Code != 0 {
			out.refusal = &StartError{Code: out.exit.Code, Message: out.Detail + ": " + l.log.lastWords(l.setup.LogFile)}
		}
	}
	if fatal := l.log.fatalLine(l.setup.LogFile); fatal != "" && !killed && out.refusal == nil {
		out.Detail += ": " + fatal
	}
	out.Evidence.Requests, out.Evidence.Log = l.client.Recent(), l.log.tail()
	if out.Cause == health.CauseOperator {
		out.Evidence = nil
	}
	return out
}

// blame counts a strike against each connection that pluto was busy with for us when it came to grief.
func (l *life) blame() {
	out := l.outcome
	var suspects []string
	switch {
	case out.Cause == health.CauseOperator, out.Cause == health.CauseStuck, errors.Is(context.Cause(l.ctx), errStopping):
	case l.suspect != "":
		suspects = append(suspects, l.suspect)
	// An initiate takes a while, and a kill from outside in that time is no sign against it.
	case out.Cause == health.CauseHang, out.exit.Signal != unix.SIGKILL && out.exit != proc.Exit{}:
		suspects = l.lastInitiated()
	}
	l.ledger.Update(suspects, func(e *state.Entry) {
		if e.Strikes++; e.SetAside() {
			l.Log.Error("pluto keeps ending over one connection; setting that aside until a client or a restart asks for it", "connection", e.Name)
		}
	})
}
