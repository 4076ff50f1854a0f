package state

import (
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/kernel"
)

// Demote soft-expires a Child SA's outbound side, so that the kernel sends on any other SA of its tunnel.
func (k *Keeper) Demote(child whack.State) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	v, err := k.view()
	out, found := v.SAs[child.SAs[0]]
	if err != nil || !found {
		return err
	}
	out.Lifetime.SoftAdd, out.Lifetime.SoftPackets = 1, 1
	changes := []kernel.Change{kernel.LimitSA{SAID: out.SAID, Lifetime: out.Lifetime}}
	// A connected socket keeps its SA until some policy is put.
	if i := slices.IndexFunc(v.Selectors, func(s *kernel.Selector) bool { return s.Guard != nil }); i >= 0 {
		changes = append(changes, kernel.Put{Policy: *v.Selectors[i].Guard})
	}
	return kernel.Plan{changes}.Apply(k.config.Kernel)
}
