package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
)

// Cleanup removes the kernel state that a stopped pluto left, and its ledger, and lists the former. With dryRun it only lists.
func Cleanup(ctx context.Context, reaper *proc.Reaper, dir rundir.Dir, dryRun bool) ([]string, error) {
	kernel, err := xfrm.Open()
	if err != nil {
		return nil, err
	}
	defer kernel.Close()
	config := state.KeeperConfig{Kernel: kernel, OtherIKE: xfrm.IKEListening}
	if _, err := os.Stat(string(dir)); err == nil {
		lock, err := rundir.Acquire(dir, false)
		if err != nil {
			return nil, err
		}
		defer lock.Close()
		config.Dir = dir.State()
	}
	if xfrm.IKEListening() {
		return nil, errors.New("an IKE daemon is listening in this network namespace, and the tunnels may be its own: stop it first")
	}
	if config.Epoch, err = state.Epoch(); err != nil {
		return nil, err
	}
	keeper, _ := state.NewKeeper(config) // without a snapshot, the guards say what is ours
	if !dryRun {
		if err := errors.Join(state.RemoveLedger(dir.State()), removeCertificate(dir)); err != nil {
			return nil, err
		}
		_ = pluto.LiftCurtain(ctx, reaper) // there is one only if a supervisor was killed in the midst of a restore
	}
	return keeper.Teardown(dryRun)
}

// Hold looks after a namespace's tunnels while their supervisor is away, until ctx ends.
func Hold(ctx context.Context, log hclog.Logger, keepFor time.Duration) error {
	kernel, err := xfrm.Open()
	if err != nil {
		return err
	}
	defer kernel.Close()
	changed := wait.NewNudge()
	if err := xfrm.Watch(ctx, func(xfrm.Event) { changed.Send() }); err != nil {
		return err
	}
	hold := &state.Hold{Prune: true, Opened: func(port xfrm.Port, _ *xfrm.EncapSocket) { log.Info("holding a NAT-T port", "port", port.String()) }}
	// Beside a daemon that binds the wildcard address as we do, our socket would take its IKE packets.
	hold.ServeStock = func() bool { return !xfrm.IKEOnWildcard() }
	log.Info("holding", "keep_for", keepFor)
	// A pluto that is just starting has no socket yet, and no SA either; so one look is enough.
	abandoned := func() bool { return !xfrm.IKEListening() }
	for lastErr, due := "", true; ; {
		began := time.Now()
		if due {
			changed.Clear()
			limited, err := hold.Watch(kernel, keepFor, abandoned)
			if limited > 0 {
				log.Info("pluto has gone; its SAs now have a time limit", "sas", limited)
			}
			if err != nil && fmt.Sprint(err) != lastErr {
				log.Warn("can't hold everything", "error", err)
			}
			lastErr = fmt.Sprint(err)
		}
		// Bounded, because keepalives are due however slow the host is.
		if !wait.Sleep(ctx, min(50*time.Millisecond+4*time.Since(began), time.Second)) {
			return nil
		}
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
			due = true
		case <-time.After(time.Second):
			due = abandoned()
		}
	}
}
