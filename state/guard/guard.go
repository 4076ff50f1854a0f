// Package guard says which policies must stand in the kernel, so that what is meant to be protected never travels in the clear.
//
// A guard is a block policy of the lowest precedence, so it takes only the packets that no policy of pluto's does.
// It closes a selector out, in and forward. A gap is a policy just ahead of some guards that lets packets pass them:
// those of a passthrough, and those without which the tunnel could never come up. IKE over UDP and ESP need none. Those sockets
// have policies of their own, and the kernel checks an ESP packet only once it is decrypted.
//
// For is a pure function, and all that decides about guards. Whoever calls it makes the kernel match the result.
package guard

import (
	"maps"
	"math"
	"slices"

	"pluto-supervisor/internal/xfrm"
)

// User is the value of the selector's user field that tells guards and gaps from pluto's policies, which so never replace them.
// It is a stored format: a later release finds it in the kernel.
const User = 0x70730002

// lowestPriority is that of a guard, unless it must go ahead of a gap.
const lowestPriority = math.MaxUint32 - 1

// A Connection is one of the intent's, or what an edit has left closed of one.
type Connection struct {
	Name string
	Traffic
	// InForce is set if it has its effect even without a tunnel: its selectors are closed, or for a passthrough, open.
	InForce bool
	// OfClient is set if a client has declared it, and not the config.
	OfClient bool
}

// A Tunnel is an outbound selector on which pluto has or had a tunnel or a trap, and which is closed for that alone.
type Tunnel struct {
	// Name is its connection's, if that is known.
	Name string
	Key  xfrm.Key
	// Carries is set while it has SAs, be they pluto's or a bridge's.
	Carries bool
	// Routed is set while the running pluto has a policy there, and so has had updown add its route.
	Routed bool
}

// An Intent is all that the guards depend on.
type Intent struct {
	Connections []Connection
	Tunnels     []Tunnel
	// Found is what the kernel has. It stands in for connections that are not known yet, as in a new pod.
	Found Set
}

// WithoutClients is what the config alone asks for.
func (in Intent) WithoutClients() Intent {
	ofClients := map[string]bool{}
	for _, c := range in.Connections {
		ofClients[c.Name] = ofClients[c.Name] || c.OfClient
	}
	in.Connections = slices.DeleteFunc(slices.Clone(in.Connections), func(c Connection) bool { return c.OfClient })
	in.Tunnels = slices.DeleteFunc(slices.Clone(in.Tunnels), func(t Tunnel) bool { return ofClients[t.Name] })
	return in
}

// A Set has policies by their keys.
type Set map[xfrm.Key]xfrm.Policy

// For gives all guards and gaps. A selector is closed if any connection closes it.
func For(intent Intent) Set {
	byName := make(map[string]Traffic, len(intent.Connections))
	for _, c := range intent.Connections {
		if _, seen := byName[c.Name]; !seen && c.Known() { // what an edit has left comes after the connection of that name
			byName[c.Name] = c.Traffic
		}
	}

	r := rules{guards: make([]rule, 0, 3*(len(intent.Tunnels)+len(intent.Connections)))}
	routes := routesOf(intent.Tunnels)
	closeWhole := func(key xfrm.Key, traffic Traffic) {
		r.close(key, traffic)
		for _, stray := range routes.strays(key, traffic) {
			r.guards = append(r.guards, rule{stray, rankOf(key.Selector, traffic)})
		}
	}
	carrying := map[string]bool{}
	for _, t := range intent.Tunnels {
		traffic := byName[t.Name]
		carrying[t.Name] = carrying[t.Name] || t.Carries
		if t.Carries || !traffic.FailsOpen {
			closeWhole(t.Key, traffic)
		}
	}
	for _, c := range intent.Connections {
		// What the peer has left out of such a tunnel is no traffic of the connection's, and passes as on bare pluto.
		narrowed := c.Negotiable && carrying[c.Name]
		if !c.InForce || c.FailsOpen || narrowed {
			continue
		}
		for _, key := range c.Keys() {
			if c.Passthrough {
				r.pass(key, c.Traffic)
			} else {
				closeWhole(key, c.Traffic)
			}
		}
	}

	kept := keptForUnknown(intent, byName)
	for key, p := range kept {
		if p.Block { // so that the passthroughs within it get their gaps
			r.guards = append(r.guards, rule{key, rankOf(key.Reversed(xfrm.Out).Selector, Traffic{})})
		}
	}
	set := r.policies()
	standInForPluto(set)
	if len(byName) == 0 { // only their own priorities tell how they go together
		maps.Copy(set, kept)
	}
	return set
}

// keptForUnknown leaves a tunnel the inbound guards that it has until its connection is known, and all the gaps until any is.
func keptForUnknown(intent Intent, known map[string]Traffic) Set {
	unknown := map[xfrm.Key]bool{}
	for _, t := range intent.Tunnels {
		if !known[t.Name].Known() {
			unknown[t.Key.Outline()] = true
		}
	}
	if len(unknown) == 0 {
		return nil
	}
	kept := Set{}
	for key, p := range intent.Found {
		isTheirs := p.Block && key.Dir != xfrm.Out && unknown[key.Reversed(xfrm.Out).Outline()]
		if isTheirs || !p.Block && len(known) == 0 {
			kept[key] = p
		}
	}
	return kept
}

// directions gives the keys of all policies that a connection has for one outbound selector.
func directions(out xfrm.Key, t Traffic) []xfrm.Key {
	// A member of a group calls us only after its first packet, or we call it for that packet's answer.
	// And without its connection, nothing tells which mark the inbound packets have, or whether it is such a group.
	if t.Opportunistic || !t.Known() {
		return []xfrm.Key{out}
	}
	in := out.Reversed(xfrm.In)
	in.Mark = t.InMark
	if t.Transport {
		return []xfrm.Key{out, in}
	}
	forward := in
	forward.Dir = xfrm.Forward
	return []xfrm.Key{out, in, forward}
}

func (r *rules) close(out xfrm.Key, t Traffic) {
	rank := rankOf(out.Selector, t)
	for _, key := range directions(out, t) {
		r.guards = append(r.guards, rule{key, rank})
	}
	if out.Src.Contains(t.Local) {
		r.keepHostWorking(t, rank)
	}
	// Neighbours on a link are on both sides of the selector, or else one of them is this host.
	if out.Src.Addr().Is6() && (out.Src.Contains(t.Local) || out.Src.Overlaps(out.Dst)) {
		r.keepLinksWorking(rank)
	}
}

func (r *rules) pass(out xfrm.Key, t Traffic) {
	for _, key := range directions(out, t) {
		r.gaps = append(r.gaps, rule{key, rankOf(out.Selector, t)})
	}
}
