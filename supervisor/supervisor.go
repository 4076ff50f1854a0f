package supervisor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
)

type supervisor struct {
	Config
	lock    *rundir.Lock
	kernel  *xfrm.Kernel
	ledger  *state.Ledger
	keeper  *state.Keeper
	hold    *state.Hold
	gate    *gate.Gate
	board   *health.Board
	systemd health.Systemd
	watcher *watch.Watcher
	shares  descriptorShares
	sockets sockets

	// current is the life whose pluto is ready, if any.
	current atomic.Pointer[life]
	builds  builds
	report  reporter
	// untidy has the names that tidyLedger should look at.
	untidy   nameSet
	stopping atomic.Bool
	// addressesChanged is set by the kernel's events, and cleared by whoever reads the host's addresses.
	addressesChanged atomic.Bool

	// Only the goroutine of a life, or the loop between lives, uses these.
	setup       libreswan.Setup
	configTree  libreswan.Tree
	configStamp string
	lastCure    time.Time

	// To the loop.
	signals  chan os.Signal
	restarts chan chan error
	stops    chan whack.Request
	// From the kernel.
	kernelChanged, saFlushed nudge
	// saAdded has the peers of new SAs, as far as it has room.
	saAdded chan netip.Addr

	// stopped is closed once all is cleaned up; farewell is then pluto's answer to its shutdown.
	stopped  chan struct{}
	farewell whack.Reply
}

// A nudge wakes a goroutine. Any number of them before it wakes count as one.
type nudge chan struct{}

func newNudge() nudge { return make(nudge, 1) }

func (n nudge) send() {
	select {
	case n <- struct{}{}:
	default:
	}
}

func (n nudge) clear() {
	select {
	case <-n:
	default:
	}
}

// sleep reports false if ctx ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// pollPause is for a wait that has no event to go by. It overshoots by a fiftieth.
func pollPause(began time.Time) time.Duration {
	return min(time.Millisecond+time.Since(began)/50, 250*time.Millisecond)
}

// Run supervises pluto until a signal or a client ends it.
func Run(config Config) error {
	s := &supervisor{
		Config: config, board: health.NewBoard(config.Version),
		signals: make(chan os.Signal, 8), restarts: make(chan chan error), stops: make(chan whack.Request),
		kernelChanged: newNudge(), saFlushed: newNudge(), saAdded: make(chan netip.Addr, 16), stopped: make(chan struct{}),
	}
	s.configTree.Root = s.PlutoArgs.Value(libreswan.OptConfig, libreswan.DefaultConfig)
	s.setup = libreswan.ParseSetup(s.PlutoArgs, "")
	signal.Notify(s.signals, unix.SIGTERM, unix.SIGINT, unix.SIGUSR1, unix.SIGHUP)
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE) // a log that nobody reads any more must not end us

	descriptors, err := proc.SetFileLimit()
	if err != nil {
		return err
	}
	s.shares = shareDescriptors(descriptors)
	if s.kernel, err = xfrm.Open(); err != nil {
		return err
	}
	defer s.kernel.Close()
	ownGate := slices.ContainsFunc(s.Inherited, func(f *os.File) bool { return f.Name() == gateName })
	if s.lock, err = rundir.Acquire(s.Dir, ownGate); err != nil {
		return err
	}
	defer s.lock.Close()
	var public net.Listener
	if s.Listen != "" {
		if public, err = net.Listen("tcp", s.Listen); err != nil {
			return fmt.Errorf("--listen: %w: choose a free address, such as 127.0.0.1:9642", err)
		}
		defer health.Serve(public, health.Handler(s.board, nil), s.shares.http, s.Log)()
	}
	if err := s.occupy(); err != nil {
		return err
	}
	defer s.ledger.Close()
	if err := s.openAPI(); err != nil {
		return err
	}
	defer s.closeAPI()

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if err := xfrm.Watch(ctx, s.kernelEvent); err != nil {
		return err
	}
	if s.WatchAddresses {
		if err := xfrm.WatchAddresses(ctx, s.addressEvent); err != nil {
			return err
		}
	}
	s.Log.Info("supervising pluto", "version", s.Version, "rundir", string(s.Dir))
	s.replaceLeftoverCurtain(ctx)
	s.bridge()
	if kept := len(s.keeper.Kept()); kept > 0 {
		s.board.Recover(health.Recovery{Time: time.Now(), Cause: health.CauseTakeover, Detail: fmt.Sprintf("the supervisor started over %d kept tunnels, traps and shunts", kept)})
	}
	if s.watcher, err = watch.New(func() time.Duration { return untilPulse(time.Second) }); err != nil {
		s.Log.Warn("changed files will be noticed up to a second later; raise fs.inotify.max_user_instances", "error", err)
	}
	defer s.watcher.Close()
	var tending sync.WaitGroup
	tendCtx, stopTending := context.WithCancel(ctx)
	tending.Go(func() { s.tend(tendCtx) })
	tending.Go(func() { s.keepRunDirectory(tendCtx) })
	tending.Go(func() { s.keepStateStored(tendCtx) })

	l := &loop{supervisor: s}
	keep, err := l.run(ctx)
	stopTending()
	tending.Wait()
	return errors.Join(err, l.stop(ctx, keep))
}

// occupy takes over the run directory and what the last supervisor left in it.
func (s *supervisor) occupy() error {
	leftover, err := s.lock.EndLeftover()
	if err != nil {
		return err
	}
	if leftover != 0 {
		s.Log.Warn("killed the pluto of an earlier supervisor", "pid", leftover)
	}
	if err := s.lock.Occupy(); err != nil {
		return fmt.Errorf("preparing the run directory: %w", err)
	}
	epoch, err := state.Epoch()
	if err != nil {
		return fmt.Errorf("identifying this boot and network namespace: %w: mount /proc", err)
	}
	s.hold = &state.Hold{Opened: func(port xfrm.Port, socket *xfrm.EncapSocket) { s.systemd.Store(port.String(), socket.Conn()) }}
	for _, file := range s.Inherited {
		if file.Name() == gateName {
			s.sockets.inheritedGate, err = net.FileListener(file)
		} else {
			err = s.hold.Adopt(file)
		}
		if file.Close(); err != nil {
			s.Log.Warn("ignoring a socket from systemd", "name", file.Name(), "error", err)
		}
	}
	var ledgerErr, snapshotErr error
	s.ledger, ledgerErr = state.OpenLedger(s.Dir.State(), epoch)
	s.keeper, snapshotErr = state.NewKeeper(state.KeeperConfig{
		Kernel: s.kernel, Dir: s.Dir.State(), Epoch: epoch, KeepFor: s.KeepFor, ClaimTimeout: s.ClaimTimeout,
		OtherIKE: xfrm.IKEListening, Hold: s.hold,
	})
	s.problem(health.ProblemDamaged, errors.Join(ledgerErr, snapshotErr))
	s.gate = gate.New(gate.Config{
		Owner: gateOwner{s}, Log: s.Log.Named("gate"), RequestTimeout: s.RequestTimeout, QueueTimeout: s.QueueTimeout, Descriptors: s.shares.gate,
	})
	return nil
}

// problem raises or, with a nil error, clears a problem.
func (s *supervisor) problem(code health.ProblemCode, err error) {
	if s.board.SetProblem(code, err) {
		s.Log.Warn(err.Error(), "problem", string(code))
	}
}

func (s *supervisor) kernelEvent(event xfrm.Event) {
	switch event.Kind {
	case xfrm.PoliciesFlushed:
		s.keeper.NoteFlush()
	case xfrm.SAsFlushed:
		s.saFlushed.send()
	case xfrm.SAAdded:
		select {
		case s.saAdded <- event.Dst:
		default:
		}
	case xfrm.Changed:
	}
	s.kernelChanged.send()
	if l := s.current.Load(); l != nil {
		l.resurvey.send()
	}
}

// bridge makes the kernel safe for the next pluto.
func (s *supervisor) bridge() {
	s.workOnKernel(func() {
		fenced, err := s.keeper.Bridge()
		s.problem(health.ProblemKernel, err)
		s.fence(fenced)
	})
	s.kernelChanged.send()
	s.publish()
}

func (s *supervisor) fence(names []string) {
	s.ledger.Update(names, func(e *state.Entry) {
		// What the config says, it says again at every start, so there is nothing to hold back.
		if e.Origin != state.FromConfig && !e.Fenced {
			e.Fenced = true
			s.Log.Warn("another process has deleted a connection's policies; it is fenced until a client or a restart asks for it", "connection", e.Name)
		}
	})
}

// tend retires what was kept, on its own goroutine: neither a busy pluto nor a missing one may hold that up.
func (s *supervisor) tend(ctx context.Context) {
	for idle := time.Duration(0); ; {
		var again <-chan time.Time
		if len(s.keeper.Kept()) > 0 {
			again = time.After(idle)
		}
		select {
		case <-ctx.Done():
			return
		case <-s.kernelChanged:
			idle = 0
		case <-again:
		}
		began := time.Now()
		retry, changed, err := s.keeper.Tend()
		if err != nil {
			s.problem(health.ProblemKernel, err)
		}
		if l := s.current.Load(); l != nil && len(retry) > 0 {
			l.askAgain(retry)
		}
		if changed {
			s.publish()
		}
		// Only counters show that a packet has come: look often after a change, then less and less.
		took := time.Since(began)
		idle = max(min(2*idle+10*time.Millisecond, 500*time.Millisecond), min(idle+took, 20*took))
		sleep(ctx, 3*took)
	}
}
