package guard

import (
	"slices"

	"pluto-supervisor/internal/xfrm"
)

// This file is for connections whose packets meet their policies only by way of updown's route, which comes and goes with pluto's policy.
// Without that route they stray past the guard, so they are closed as they then look. With it they are not, since whatever looks so then
// is not the tunnel's, and passes on bare pluto.

// routes are the selectors that have their route.
type routes struct {
	has map[xfrm.Key]bool
	// toLinks are those among them that may lead to an XFRM interface or a VTI.
	toLinks []xfrm.Selector
}

func routesOf(tunnels []Tunnel) routes {
	r := routes{has: map[xfrm.Key]bool{}}
	for _, t := range tunnels {
		if !t.Routed && !t.Carries {
			continue
		}
		r.has[t.Key] = true
		if t.Key.IfID != 0 || t.Key.Mark != (xfrm.Mark{}) {
			r.toLinks = append(r.toLinks, t.Key.Selector)
		}
	}
	return r
}

// strays gives the keys of the packets that miss an outbound selector for want of its route.
func (r routes) strays(out xfrm.Key, t Traffic) (keys []xfrm.Key) {
	// Where the peer's side has one of the hosts, other routes go ahead of updown's, and a policy can't tell their packets from the strays.
	if r.has[out] || out.Dst.Contains(t.Local) || out.Dst.Contains(t.Peer) {
		return nil
	}
	// So it is with our own subnet within the peer's. And for all addresses the routes are the operator's.
	hasOtherRoutes := out.Dst.Bits() == 0 || out.Dst.Bits() <= out.Src.Bits() && out.Dst.Overlaps(out.Src)
	if t.RouteSetsLink && !hasOtherRoutes {
		out.IfID, out.Mark = 0, xfrm.Mark{}
		keys = append(keys, out)
	}
	if t.RouteSetsSource && t.Local.Is4() == out.Dst.Addr().Is4() {
		out.Src = hostPrefix(t.Local)
		keys = append(keys, out)
	}
	// The kernel checks a packet against these before it reaches any link, so they would stop another tunnel's too.
	return slices.DeleteFunc(keys, func(key xfrm.Key) bool {
		return key.IfID == 0 && key.Mark == xfrm.Mark{} && slices.ContainsFunc(r.toLinks, key.Overlaps)
	})
}
