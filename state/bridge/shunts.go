package bridge

import (
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// This file tells which traps and shunts pluto may have installed.

func isLiveShunt(p xfrm.Policy) bool {
	return p.Dir == xfrm.Out && p.User == 0 && kernel.TagOf(p.Lifetime) == 0 && !kernel.IsTunnel(p)
}

// Concerns reports whether a policy is an outbound trap or shunt, of whatever kind, in a place where pluto may put one.
func Concerns(r *whack.Loaded, p xfrm.Policy) bool {
	_, possible := installer(r, p)
	return possible || isLiveShunt(p) && len(r.At(p.Key)) > 0
}

// installer finds a connection for which pluto could install an outbound trap or shunt at any moment.
func installer(r *whack.Loaded, p xfrm.Policy) (name string, found bool) {
	if r == nil || !isLiveShunt(p) {
		return "", false
	}
	for _, c := range r.At(p.Key) {
		if couldInstall(c, p) {
			return c.Name, true
		}
	}
	for _, c := range r.Templates() {
		if c.Opportunistic && !c.Group && p.Dst.IsSingleIP() && c.Spans(p.Key) {
			return c.Name, true
		}
	}
	return "", false
}

// couldInstall reports whether a trap or shunt is of the kind that routing the connection makes.
func couldInstall(c whack.Connection, p xfrm.Policy) bool {
	if c.Shunt {
		return p.Block || len(p.Templates) == 0
	}
	return len(p.Templates) > 0
}
