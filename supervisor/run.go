package supervisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"runtime/debug"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/nss"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
	"pluto-supervisor/state/chronicle"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/state/natt"
	"pluto-supervisor/supervisor/report"
	"pluto-supervisor/supervisor/session"
)

// This file wires the supervisor to the real host.

// Run supervises pluto until a signal or a client ends it.
func Run(config Config) error {
	orders, board := newOrders(), health.NewBoard(config.Version)
	signal.Notify(orders.signals, unix.SIGTERM, unix.SIGINT, unix.SIGUSR1, unix.SIGHUP)
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE) // a log that nobody reads any more must not end us

	descriptors, err := proc.SetFileLimit()
	if err != nil {
		return err
	}
	shares := shareDescriptors(descriptors)
	kernel, err := xfrm.Open()
	if err != nil {
		return err
	}
	defer kernel.Close()
	ownGate := slices.ContainsFunc(config.Inherited, func(f *os.File) bool { return f.Name() == gateName })
	lock, err := rundir.Acquire(config.Dir, ownGate)
	if err != nil {
		return err
	}
	defer lock.Close()
	if config.Listen != "" {
		public, err := net.Listen("tcp", config.Listen)
		if err != nil {
			return fmt.Errorf("--listen: %w: choose a free address, such as 127.0.0.1:9642", err)
		}
		defer health.Serve(public, health.Handler(board, nil), shares.http, config.Log)()
	}
	r := &realHost{config: config, board: board, kernel: kernel, lock: lock, systemd: &health.Systemd{}, sasFlushed: wait.NewNudge()}
	r.history = chronicle.New(cmp.Or(config.StateDir, config.Dir.State()))
	if config.StateDir != "" {
		r.lasting = intent.LastingIn(config.StateDir)
	}
	return r.run(orders, shares)
}

// A realHost is what Run has acquired.
type realHost struct {
	config     Config
	board      *health.Board
	kernel     *xfrm.Kernel
	lock       *rundir.Lock
	systemd    *health.Systemd
	sasFlushed wait.Nudge
	lasting    *intent.Lasting
	history    *chronicle.Chronicle
}

func (r *realHost) problem(code status.ProblemCode, err error) {
	report.Problem(r.board, r.config.Log, code, err)
}

func (r *realHost) run(orders *orders, shares descriptorShares) error {
	config := r.config
	if err := r.occupy(); err != nil {
		return err
	}
	hold, inheritedGate := r.inherit()
	store, err := r.openStore(hold)
	if err != nil {
		return err
	}
	defer store.Ledger.Close()
	watcher, err := watch.New(func() time.Duration { return wait.UntilPulse(time.Second) })
	if err != nil {
		config.Log.Warn("changed files will be noticed up to a second later; raise fs.inotify.max_user_instances", "error", err)
	}
	defer watcher.Close()
	directory := &directory{
		dir: config.Dir, lock: r.lock, log: config.Log, systemd: r.systemd, watcher: watcher, store: store, problem: r.problem, inheritedGate: inheritedGate,
	}
	installation := pluto.New(pluto.Config{
		Log: config.Log, Install: config.Install, Args: config.argsForCertDir(), Dir: config.Dir, Lock: r.lock, Watcher: watcher, Preserve: config.Preserve,
		Problem: r.problem, Vetoed: r.board.Metrics.Vetoed, Kernel: r.kernel, SAsFlushed: r.sasFlushed, Pause: store.Keeper.Pause, HeldPorts: hold.Ports,
	})
	installation, followCertDir := r.withCertDir(installation, orders, watcher)
	recovered := wait.NewNudge()
	r.inheritEvidence()
	s := newSupervisor(config, host{
		installation: installation, store: store, lasting: r.lasting, runDirectory: directory, systemd: r.systemd, kernelAnswers: r.kernel.Answers,
		addresses: xfrm.Addresses, defaultSource: xfrm.DefaultSource, addedRoutes: xfrm.AddedRoutes, recovered: recovered,
		shuttingDown: health.HostIsShuttingDown, history: r.history,
		certificates: func(ctx context.Context, dir string) ([]nss.Item, error) {
			return nss.Read(ctx, config.Install.Reaper, dir)
		},
	}, r.board, orders, shares.gate)
	routes := health.WithOrders(health.WithReload(health.Handler(r.board, orders.restart), s.reloader.Reload), health.Orders{
		Open: orders.open, Suspend: s.maintenance.suspend, Resume: s.maintenance.resume, Renew: s.maintenance.renew, History: s.shared.Report.History,
	})
	directory.serve = func(listener net.Listener) func() { return health.Serve(listener, routes, shares.http, config.Log) }
	directory.gate = s.gate
	if err := directory.openAPI(); err != nil {
		return err
	}
	defer directory.closeAPI()

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	r.watchKernel(ctx, s)
	config.Log.Info("supervising pluto", "version", config.Version, "rundir", string(config.Dir))
	r.replaceLeftoverCurtain(ctx, store.Keeper)
	directory.saveEvidence = r.saveEvidence
	keepEvidence := func(ctx context.Context) { r.keepEvidenceStored(ctx, recovered) }
	return s.run(ctx, directory.keepFiles, directory.keepStateStored, keepEvidence, returnMemory, followCertDir)
}

// occupy takes over the run directory from the last supervisor.
func (r *realHost) occupy() error {
	leftover, err := r.lock.EndLeftover()
	if err != nil {
		return err
	}
	if leftover != 0 {
		r.config.Log.Warn("killed the pluto of an earlier supervisor", "pid", leftover)
	}
	if err := r.lock.Occupy(); err != nil {
		return fmt.Errorf("preparing the run directory: %w", err)
	}
	return nil
}

// inherit takes on the sockets from systemd's descriptor store. The gate is nil if it is not among them.
func (r *realHost) inherit() (hold *natt.Hold, gate net.Listener) {
	hold = &natt.Hold{Opened: func(port xfrm.Port, socket *xfrm.EncapSocket) { r.systemd.Store(port.String(), socket.Conn()) }}
	for _, file := range r.config.Inherited {
		var err error
		if file.Name() == gateName {
			gate, err = net.FileListener(file)
		} else {
			err = hold.Adopt(file)
		}
		file.Close()
		if err != nil {
			r.config.Log.Warn("ignoring a socket from systemd", "name", file.Name(), "error", err)
		}
	}
	return hold, gate
}

// openStore reads what the last supervisor has stored. Damage to that is a problem in the status, and no error.
func (r *realHost) openStore(hold *natt.Hold) (state.Store, error) {
	epoch, err := state.Epoch()
	if err != nil {
		return state.Store{}, fmt.Errorf("identifying this boot and network namespace: %w: mount /proc", err)
	}
	dir := r.config.Dir.State()
	ledger, ledgerErr := intent.OpenLedger(dir, epoch)
	keeper, snapshotErr := state.NewKeeper(state.KeeperConfig{
		Kernel: r.kernel, Dir: dir, Epoch: epoch, KeepFor: r.config.KeepFor, ClaimTimeout: r.config.ClaimTimeout, OtherIKE: xfrm.IKERunning,
		Intent: ledger.Guarded, Hold: hold, Keepalives: keepalives(r.config.Keepalives, natt.SupervisorsPause, r.config.Log),
		Questions: questions(r.config.Keepalives, r.config.Log),
	})
	applied, appliedErr := intent.OpenApplied(dir, r.config.StateDir, r.config.PlutoArgs.ConfigPath())
	r.problem(status.ProblemDamaged, errors.Join(ledgerErr, snapshotErr, appliedErr))
	if r.lasting != nil {
		r.lasting.Restore(ledger)
		r.problem(status.ProblemStateDir, r.lasting.Damage())
	}
	return state.Store{Ledger: ledger, Keeper: keeper, Applied: applied}, nil
}

// replaceLeftoverCurtain is for a supervisor that was killed between pluto's flush and the restore. The SAs and policies are
// lost, and only its curtain keeps their traffic from leaving in the clear. So guards must stand before that is lifted.
func (r *realHost) replaceLeftoverCurtain(ctx context.Context, keeper *state.Keeper) {
	keys, there := xfrm.LeftoverCurtain()
	if !there {
		return
	}
	r.config.Log.Warn("the last supervisor ended while it waited for pluto's flush; guarding its selectors again", "selectors", len(keys))
	err := keeper.CloseAgain(keys)
	if err == nil {
		err = pluto.LiftCurtain(ctx, r.config.Install.Reaper)
	}
	if err != nil {
		r.problem(status.ProblemRestore, fmt.Errorf("the nftables table pluto-supervisor is left over, and drops unprotected traffic: %w", err))
	}
}

// returnMemory is there because Go would keep what a recovery or a long listing took for many minutes, and a host may run hundreds of supervisors.
func returnMemory(ctx context.Context) {
	for wait.Sleep(ctx, wait.UntilPulse(session.PollRestful)) {
		debug.FreeOSMemory()
	}
}
