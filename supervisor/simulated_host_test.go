package supervisor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/pluto/plutotest"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
	"pluto-supervisor/state/chronicle"
	"pluto-supervisor/state/intent"
)

// This file runs one supervisor after another on the simulation's world.

const (
	simulatedClaimTimeout = 20 * time.Second
	simulatedProbeTimeout = 6 * time.Second
	// restartTime is how long there is no supervisor after one was killed.
	restartTime = 100 * time.Millisecond
)

// An incarnation is one supervisor process.
type incarnation struct {
	sim        *simulation
	supervisor *supervisor
	dir        string
	// stopped is closed when the supervisor has returned, with err.
	stopped chan struct{}
	err     error
	// killed is under the world's lock. From then on, nothing that the supervisor does has any effect.
	killed bool
}

// startSupervisor starts one on the state in dir.
func (s *simulation) startSupervisor(dir string) {
	in := &incarnation{sim: s, dir: dir, stopped: make(chan struct{})}
	config := Config{
		Log: hclog.New(&hclog.LoggerOptions{Output: &s.log, TimeFormat: "04:05.000"}), OnStop: OnStopKeep, Repair: true, WatchAddresses: true,
		ProbeInterval: 5 * time.Second, ProbeTimeout: simulatedProbeTimeout, RequestTimeout: 3 * time.Second, QueueTimeout: time.Minute,
	}
	ledger, ledgerErr := intent.OpenLedger(dir, "epoch")
	keeper, snapshotErr := state.NewKeeper(state.KeeperConfig{
		Kernel: netlink{in}, Dir: dir, Epoch: "epoch", KeepFor: s.keepFor, ClaimTimeout: simulatedClaimTimeout, OtherIKE: func() bool { return false },
		Intent: ledger.Guarded,
	})
	var lasting *intent.Lasting
	var lastingErr error
	stateDir := ""
	if s.hasStateDir {
		lasting, stateDir = intent.LastingIn(dir), dir
		lasting.Restore(ledger)
		lastingErr = lasting.Damage()
	}
	applied, appliedErr := intent.OpenApplied(dir, stateDir, plutotest.ConfigPath)
	in.supervisor = newSupervisor(config, host{
		installation: s.world.Install(func() bool { return in.killed }), store: state.Store{Ledger: ledger, Keeper: keeper, Applied: applied},
		lasting: lasting, history: chronicle.New(""), runDirectory: in, systemd: &health.Systemd{}, kernelAnswers: func() uint64 { return 0 }, addresses: in.addresses,
	}, health.NewBoard("simulated"), newOrders(), gate.Descriptors)
	s.world.Lock()
	defer s.world.Unlock()
	if err := errors.Join(ledgerErr, snapshotErr, lastingErr, appliedErr); err != nil {
		s.fail("the last supervisor's state is damaged: %v", err)
	}
	s.current = in
	go func() {
		defer close(in.stopped)
		defer ledger.Close()
		in.err = in.supervisor.run(context.Background())
	}()
}

func (*incarnation) OpenGate(*whack.Protocol) error { return nil }
func (*incarnation) Gone() bool                     { return false }
func (*incarnation) Vacate(bool) error              { return nil }

func (in *incarnation) addresses() (map[netip.Addr]string, error) {
	in.sim.world.Lock()
	defer in.sim.world.Unlock()
	return in.sim.world.Devices(), nil
}

// kill ends the supervisor and its pluto at this very step. Its goroutines can't be ended like that, so they are cut off from
// the world and told to stop, and the next supervisor gets a copy of the files as they are now. The caller has the world's lock.
func (in *incarnation) kill() { in.killWith("ledger", "snapshot", "guards", "config") }

// killWith names the files that last.
func (in *incarnation) killWith(files ...string) {
	if in.killed {
		return
	}
	s := in.sim
	in.killed = true
	s.world.Daemon.Kill()
	s.note("the supervisor is killed")
	s.deaths++
	s.guardsHindered = time.Now()
	s.noteUnseen()
	next := filepath.Join(s.dir, fmt.Sprint(s.deaths))
	err := os.Mkdir(next, 0o700)
	for _, name := range files {
		if content, readErr := os.ReadFile(filepath.Join(in.dir, name)); readErr == nil {
			err = errors.Join(err, os.WriteFile(filepath.Join(next, name), content, 0o600))
		}
	}
	if err != nil {
		s.fail("copying the state: %v", err)
	}
	in.supervisor.orders.signals <- unix.SIGUSR1
	s.restarting.Go(func() {
		<-in.stopped
		time.Sleep(restartTime)
		s.startSupervisor(next)
	})
}

// netlink is the kernel as one supervisor reaches it.
type netlink struct{ in *incarnation }

func (n netlink) call(f func() error) error {
	s := n.in.sim
	s.world.Lock()
	defer s.world.Unlock()
	if !n.in.killed {
		s.step()
	}
	if n.in.killed {
		return unix.EBADF
	}
	// Nothing is known of a connection that its pluto has not lived to list.
	if !s.world.Daemon.Alive() && s.lastDeclared.After(s.world.LastListedAll) {
		s.noteUnseen()
	}
	if s.netlinkErrors > 0 {
		s.netlinkErrors--
		s.noteNetlinkError()
		return unix.ENOMEM
	}
	return f()
}

func (netlink) TakeTurn() (func(), bool) { return func() {}, true }

func (n netlink) Dump() (dump xfrm.Dump, err error) {
	w := n.in.sim.world
	err = n.call(func() (err error) {
		w.Kernel.Expire()
		w.CountTraffic()
		dump, err = w.Kernel.Dump()
		return err
	})
	return dump, err
}

func (n netlink) Put(p xfrm.Policy) error {
	return n.call(func() error { return n.in.sim.world.Kernel.Put(p) })
}

func (n netlink) DeletePolicy(key xfrm.Key) error {
	return n.call(func() error { return n.in.sim.world.Kernel.DeletePolicy(key) })
}

func (n netlink) DeletePolicyIf(key xfrm.Key, meant func(xfrm.Policy) bool) error {
	return n.call(func() error { return n.in.sim.world.Kernel.DeletePolicyIf(key, meant) })
}

func (n netlink) DeleteSA(id xfrm.SAID) error {
	return n.call(func() error { return n.in.sim.world.Kernel.DeleteSA(id) })
}

func (n netlink) SetLifetime(id xfrm.SAID, lifetime xfrm.Lifetime) error {
	return n.call(func() error { return n.in.sim.world.Kernel.SetLifetime(id, lifetime) })
}

func (n netlink) Spare(pardon xfrm.Pardon, f func()) error {
	s := n.in.sim
	err := n.call(func() error {
		s.world.Kernel.Spared = pardon
		return nil
	})
	if err == nil {
		f()
		s.locked(func() { s.world.Kernel.Spared = nil })
	}
	return err
}

func (n netlink) DropsWithoutSA() (drops bool) {
	s := n.in.sim
	s.locked(func() { drops = s.world.Kernel.DropsWithoutSA() })
	return drops
}

// SetDropsWithoutSA is no netlink request, and has none of their errors.
func (n netlink) SetDropsWithoutSA(drop bool) (err error) {
	s := n.in.sim
	s.locked(func() {
		if !n.in.killed {
			err = s.world.Kernel.SetDropsWithoutSA(drop)
		}
	})
	return err
}

// A client is a whack or an addconn that waits for its answer.
type client struct {
	strings.Builder
	args []string
}

func (c *client) Caller() gate.Caller { return gate.Caller{Pid: 1, Args: c.args} }
func (*client) Typed() <-chan []byte  { return nil }
func (*client) Gone() <-chan struct{} { return nil }
func (*client) HungUp() bool          { return false }
func (*client) Hurry()                {}

// A journal is the log of all supervisors, and of the history.
type journal struct {
	mu    sync.Mutex
	lines []string
}

func (j *journal) Write(p []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, string(p))
	return len(p), nil
}

func (j *journal) tail(n int) string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return strings.Join(j.lines[max(0, len(j.lines)-n):], "")
}
