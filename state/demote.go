package state

import (
	"slices"

	"pluto-supervisor/internal/whack"
)

// Demote soft-expires a Child SA's outbound side, so that the kernel sends on any other SA of its tunnel.
func (k *Keeper) Demote(child whack.State) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	v, err := k.view()
	out, found := v.sas[child.SAs[0]]
	if err != nil || !found {
		return err
	}
	out.Lifetime.SoftAdd, out.Lifetime.SoftPackets = 1, 1
	changes := []change{limitSA{out.SAID, out.Lifetime}}
	// A connected socket keeps its SA until some policy is put.
	if i := slices.IndexFunc(v.sites, func(s *site) bool { return s.guard != nil }); i >= 0 {
		changes = append(changes, put{*v.sites[i].guard})
	}
	return plan{changes}.apply(k.config.Kernel)
}
