package supervisor

import (
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/internal/xfrm/xfrmtest"
)

// This file has the limits that package state has for the promises. What pluto installs in the moment before a death,
// and no connection explains afterwards, can't be told from another program's. The supervisor must leave it alone.

// noteUnseen comes when a supervisor is killed, or has had no look. It may not have seen the newest tunnels and opportunistic shunts,
// or the traps that Libreswan 4 has left in the place of tunnels.
func (s *simulation) noteUnseen() {
	lastLook := time.Now()
	if s.world.Daemon != nil && s.world.Daemon.Frozen {
		lastLook = s.frozenAt
	}
	// A poll that fails sees nothing.
	if time.Since(s.world.LastUnanswered) < settleTime {
		lastLook = s.world.LastListed
	}
	// While pluto lets go of a tunnel's SAs, only the supervisor keeps them.
	if s.world.Kernel.Spared != nil {
		for name := range s.editedAt {
			s.change(name, s.intents[name])
		}
	}
	recent := uint64(lastLook.Add(-settleTime).Unix())
	for _, sa := range s.world.Kernel.SAs {
		if sa.Added >= recent {
			s.unseen.SAs = append(s.unseen.SAs, sa)
		}
	}
	for _, p := range s.world.Kernel.Policies {
		isTunnel := len(p.Templates) > 0 && !p.Templates[0].Dst.IsUnspecified()
		if p.Added >= recent && p.User == 0 && (isTunnel || p.Priority == 0 || s.isLeftTrap(p)) {
			s.unseen.Policies = append(s.unseen.Policies, p)
		}
	}
}

// isLeftTrap reports whether a policy is at the selector of a connection that pluto has routed unasked.
func (s *simulation) isLeftTrap(p xfrm.Policy) bool {
	for _, in := range s.intents {
		if in.routed() && in.definition.Selector() == p.Selector {
			return false
		}
	}
	for _, r := range cast {
		in := s.intents[r.name]
		if s.world.LeftRouted[r.name] && (in == nil || !in.routed()) && slices.Contains(r.subnets, p.Dst.String()) {
			return true
		}
	}
	return false
}

// removeUnknowable takes those things out of the kernel, if they are still there without a tag.
func (s *simulation) removeUnknowable(restarts int) {
	kernel, listing := &s.world.Kernel, s.world.Daemon.Listing()
	isListed := func(sa xfrm.SA) bool {
		return slices.ContainsFunc(listing.States, func(st whack.State) bool { return slices.Contains(st.SAs, sa.SAID) })
	}
	kernel.SAs = slices.DeleteFunc(kernel.SAs, func(sa xfrm.SA) bool {
		unseen := slices.ContainsFunc(s.unseen.SAs, func(other xfrm.SA) bool { return other.SAID == sa.SAID })
		half := s.world.HalfInstalled(sa.Src) || s.world.HalfInstalled(sa.Dst)
		return sa.Lifetime.SoftUse == 0 && !isListed(sa) && (unseen || half)
	})
	group := s.intents["group"]
	// Without its address, pluto doesn't list a group's subnets.
	groupWasHidden := s.addressWasAway && s.deaths+restarts > 0 && (group == nil || !group.routed())
	kernel.Policies = slices.DeleteFunc(slices.Clone(kernel.Policies), func(p xfrm.Policy) bool {
		inUse := len(p.Templates) > 0 && slices.ContainsFunc(kernel.SAs, func(sa xfrm.SA) bool {
			return sa.Reqid == p.Templates[0].Reqid && sa.Src == p.Templates[0].Src && sa.Dst == p.Templates[0].Dst
		})
		unseen := slices.ContainsFunc(s.unseen.Policies, func(other xfrm.Policy) bool {
			// The kernel counts whole seconds, so only the templates tell a tunnel's policy from the trap that took its place.
			return other.Key == p.Key && other.Added == p.Added && slices.Equal(other.Templates, p.Templates)
		})
		half := p.Dir != xfrm.Out && len(p.Templates) > 0 && s.world.HalfInstalled(p.Templates[0].Src)
		// A later tunnel with that peer may have the same reqid.
		inUse = inUse && (p.Dir == xfrm.Out || s.hasPolicy(xfrmtest.Reverse(p.Selector)))
		groupsTrap := groupWasHidden && p.Dst.Contains(withoutIKE) && !p.Dst.IsSingleIP()
		return p.User == 0 && p.Lifetime.SoftUse == 0 && !inUse && (unseen || half || groupsTrap)
	})
}

// hasOutrankedBridge reports whether a packet's bridge is still where its tunnel was before it was narrowed. A new pluto routes the
// narrower definition as it loads its config, and that trap outranks the bridge until the first poll.
func (s *simulation) hasOutrankedBridge(packet xfrm.Selector) bool {
	const bridgeUser = 0x70730001
	first := s.world.Kernel.Lookup(xfrm.Out, packet)
	isTrap := first != nil && len(first.Templates) > 0 && first.Templates[0].Dst.IsUnspecified()
	return isTrap && slices.ContainsFunc(s.world.Kernel.Policies, func(p xfrm.Policy) bool {
		return p.User == bridgeUser && p.Dir == xfrm.Out && p.Overlaps(packet) && p.Dst.Bits() < first.Dst.Bits()
	})
}
