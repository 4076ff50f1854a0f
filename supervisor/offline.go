package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
	"pluto-supervisor/state/guard"
	"pluto-supervisor/state/intent"
)

// This file has what is done to the kernel before the first supervisor of a boot, and after the last.

// Guard puts the guards that are stored in stateDir, and says what it has done. It removes nothing, and changes no file.
// A store that is damaged is an error, and what can be read of it is put all the same.
func Guard(dir rundir.Dir, stateDir string) (outcome string, err error) {
	// Clients may have opened some since, and those must stay open through a restart or a rollout.
	if epoch, err := state.Epoch(); err == nil && intent.HasLedger(dir.State(), epoch) {
		return "a supervisor has run since the boot, so the guards stay as they are", nil
	}
	connections, damage := intent.LastingIn(stateDir).Read()
	if len(connections) == 0 {
		return "no guards to put", damage
	}
	kernel, err := xfrm.Open()
	if err != nil {
		return "", errors.Join(damage, err)
	}
	defer kernel.Close()
	keeper, _ := state.NewKeeper(state.KeeperConfig{Kernel: kernel, Intent: func() []guard.Connection { return connections }}) // it reads no snapshot
	if _, err := keeper.Guard(false); err != nil {
		return "", errors.Join(damage, fmt.Errorf("some traffic is open, since the kernel has refused its guards: %w", err))
	}
	return fmt.Sprint("the stored guards stand; connections: ", len(connections)), damage
}

// Cleanup removes the kernel state that a stopped pluto left, and its ledger, and lists the former. With dryRun it only lists.
// With a stateDir it also removes the guards and the config that are stored there. While the host shuts down, the guards stay in both places.
func Cleanup(ctx context.Context, reaper *proc.Reaper, dir rundir.Dir, stateDir string, dryRun bool) ([]string, error) {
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
	if dryRun {
		return keeper.Teardown(state.DryRun)
	}
	if err := errors.Join(intent.RemoveLedger(dir.State()), intent.RemoveApplied(dir.State()), removeCertificate(dir)); err != nil {
		return nil, err
	}
	if health.HostIsShuttingDown(ctx) {
		return keeper.Teardown(state.StayClosed)
	}
	removed, err := keeper.Teardown(state.Open)
	if _, there := xfrm.LeftoverCurtain(); there { // a supervisor was killed in the midst of a restore
		err = errors.Join(err, pluto.LiftCurtain(ctx, reaper))
	}
	if stateDir != "" {
		err = errors.Join(err, intent.LastingIn(stateDir).Remove(), intent.RemoveApplied(stateDir))
	}
	return removed, err
}
