package supervisor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/xfrm"
)

// This file tells a node's retirement from a rollout, without asking the API server. A pod gets the same SIGTERM for both. But a
// DaemonSet that may surge replaces a pod while that is still ending, for as long as it wants one on the node. So a hold that is
// told to stop, and sees neither a successor nor a gateway, is the last that can remove what the gateway has kept.

// A departure is how long a hold that was told to stop stays, and what it looks at meanwhile.
type departure struct {
	patience                 time.Duration
	hasSuccessor, hasGateway func() bool
}

// isLast waits until it is known whether the node is left without gateway and hold. That takes twice the patience at most.
func (d departure) isLast() bool {
	const interval = 250 * time.Millisecond
	began := time.Now()
	for gatewaySeen := began; !d.hasSuccessor(); time.Sleep(interval) {
		if d.hasGateway() {
			if gatewaySeen = time.Now(); gatewaySeen.Sub(began) >= d.patience {
				return false
			}
		} else if time.Since(gatewaySeen) >= d.patience {
			return true
		}
	}
	return false
}

// A presence shows other holds that this one means to stay. It is a shared lock, so it ends with the process.
type presence struct{ file *os.File }

func announce(dir rundir.Dir) (presence, error) {
	if err := os.MkdirAll(string(dir), 0o755); err != nil {
		return presence{}, err
	}
	file, err := bounded.Open(filepath.Join(string(dir), "hold.lock"), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return presence{}, err
	}
	if err := unix.Flock(int(file.Fd()), unix.LOCK_SH); err != nil {
		return presence{}, errors.Join(err, file.Close())
	}
	return presence{file}, nil
}

// yield ends the presence, and reports whether another hold has one. Any failure counts as yes, which leaves the tunnels closed.
func (p presence) yield() (toAnother bool) {
	err := unix.Flock(int(p.file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	return errors.Join(err, unix.Flock(int(p.file.Fd()), unix.LOCK_UN)) != nil
}

// supervisorAnswers doesn't try the directory's lock, since that would turn away a supervisor that is just starting.
func supervisorAnswers(dir rundir.Dir) bool {
	conn, err := net.DialTimeout("unix", dir.API(), time.Second)
	if err == nil {
		conn.Close()
	}
	return err == nil
}

// HoldThenCleanup is Hold, which goes on after ctx has ended until another hold takes over or the gateway proves to stay.
// If the gateway has been away for the whole of patience instead, it ends with Cleanup.
func HoldThenCleanup(ctx context.Context, config HoldConfig, dir rundir.Dir, stateDir string, patience time.Duration) error {
	log := config.Log
	reaper, err := proc.NewReaper()
	if err != nil {
		return err
	}
	ours, err := announce(dir)
	if err != nil {
		return fmt.Errorf("--cleanup-after needs the supervisor's run directory: %w: mount it, or name it with --rundir", err)
	}
	defer ours.file.Close()
	continued := make(chan os.Signal, 1)
	signal.Notify(continued, unix.SIGCONT)
	defer signal.Stop(continued)
	holding, stopHolding := context.WithCancel(context.WithoutCancel(ctx))
	defer stopHolding()
	held := make(chan error, 1)
	go func() { held <- Hold(holding, config) }()
	var continuedAt time.Time
	for ctx.Err() == nil {
		select {
		case err := <-held:
			return err
		case <-continued:
			continuedAt = time.Now()
		case <-ctx.Done():
		}
	}
	// A pod can't ask the node's init whether it is shutting down. But that follows its SIGTERM with a SIGCONT, which no container
	// runtime does, and the two may reach us in either order. A unit of systemd's gets both at any stop, and Cleanup asks for it.
	justContinued, isUnit := time.Since(continuedAt) < time.Second, os.Getenv("INVOCATION_ID") != ""
	nodeIsShuttingDown := func() bool { return !isUnit && (justContinued || len(continued) > 0) }

	log.Info("told to stop; waiting for another hold, or for the gateway to stay or go", "cleanup_after", patience)
	last := departure{
		patience:     patience,
		hasSuccessor: func() bool { return nodeIsShuttingDown() || ours.yield() }, // which then comes with the next boot
		hasGateway:   func() bool { return xfrm.IKERunning() || supervisorAnswers(dir) },
	}.isLast()
	stopHolding()
	if err := <-held; err != nil || !last {
		log.Info("leaving the tunnels as they are")
		return err
	}
	removed, err := Cleanup(context.WithoutCancel(ctx), reaper, dir, stateDir, false)
	if err != nil {
		return fmt.Errorf("cleaning up after the gateway: %w", err)
	}
	log.Info("the gateway has left for good; its SAs and policies are removed", "removed", len(removed))
	return nil
}
