package supervisor

import (
	"context"
	"errors"
	"os"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
	"pluto-supervisor/state/intent"
)

// Cleanup removes the kernel state that a stopped pluto left, and its ledger, and lists the former. With dryRun it only lists.
func Cleanup(ctx context.Context, reaper *proc.Reaper, dir rundir.Dir, dryRun bool) ([]string, error) {
	kernel, err := xfrm.Open()
	if err != nil {
		return nil, err
	}
	defer kernel.Close()
	config := state.KeeperConfig{Kernel: kernel, OtherIKE: xfrm.IKERunning}
	if _, err := os.Stat(string(dir)); err == nil {
		lock, err := rundir.Acquire(dir, false)
		if err != nil {
			return nil, err
		}
		defer lock.Close()
		config.Dir = dir.State()
	}
	if xfrm.IKERunning() {
		return nil, errors.New("an IKE daemon is listening in this network namespace, and the tunnels may be its own: stop it first")
	}
	if config.Epoch, err = state.Epoch(); err != nil {
		return nil, err
	}
	keeper, _ := state.NewKeeper(config) // without a snapshot, the guards say what is ours
	if !dryRun {
		if err := errors.Join(intent.RemoveLedger(dir.State()), removeCertificate(dir)); err != nil {
			return nil, err
		}
		_ = pluto.LiftCurtain(ctx, reaper) // there is one only if a supervisor was killed in the midst of a restore
	}
	if dryRun {
		return keeper.Teardown(state.DryRun)
	}
	return keeper.Teardown(state.Open)
}
