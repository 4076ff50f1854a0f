package supervisor

import (
	"slices"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto/plutotest"
	"pluto-supervisor/internal/xfrm"
)

// This file says which packets must not pass in the clear, and which must: outbound, inbound and forwarded.
// It goes by what was asked, and knows nothing of how guards are made.
//
//	a connection that                          its packets are
//	has auto=start or route, or was routed     closed from its load on, until a client unroutes or deletes it
//	is only loaded                             closed from its first tunnel, until a client takes it down or the peer ends it
//	fails open, as the group does              open while it has no tunnel, and always open inbound
//	is a passthrough, or is fenced             open
//	an edit has removed or moved away          still closed, until it is opened or deleted, or a section covers it

var directions = []xfrm.Dir{xfrm.Out, xfrm.In, xfrm.Forward}

// retryTime is how long the supervisor may take over guards that the kernel has refused, or that another process has deleted one by one.
const retryTime = 2100 * time.Millisecond

// inForce reports whether the connection decides about its packets even without a tunnel. A down changes nothing about that.
func (in *asked) inForce() bool {
	automatic := !in.addedAgain && (in.definition.Auto == libreswan.AutoRoute || in.definition.Auto == libreswan.AutoStart)
	return !in.fenced && (in.route == wished || in.route == 0 && automatic)
}

func (in *asked) surelyInForce() bool { return in.inForce() && !in.undecided }

func (in *asked) covers(packet xfrm.Selector) bool { return in.definition.Selector().Contains(packet) }

// A remnant is the traffic of a section's earlier definition.
type remnant struct {
	name     string
	selector xfrm.Selector
	// certain is set if it has to stay closed. Otherwise it may be either, since it may never have been closed, or may have been taken over.
	certain bool
	// covered is set once a section has covered it. It is as closed as that section from then on.
	covered bool
}

// leaveRemnant comes before an edit ends a definition. What a client has declared is that client's, and leaves none.
func (s *simulation) leaveRemnant(in *asked) {
	kind, name := in.role.kind, in.role.name
	if in.ofClient || kind != plutotest.Tunnel && kind != plutotest.Template {
		return
	}
	carries := slices.ContainsFunc(s.probes, func(p *probe) bool { return p.carriedBy == name && p.subnet == in.definition.RemoteSubnet })
	if in.inForce() || in.meantUp() || in.mayBeUp || s.world.LeftRouted[name] {
		s.remnants = append(s.remnants, remnant{name: name, selector: in.definition.Selector(), certain: carries || in.surelyInForce() && s.loaded[name]})
	}
}

// leaveShadowedRemnants is for a section that may have been edited while a client's connection had its name. Only a boot shows that edit.
func (s *simulation) leaveShadowedRemnants(r role) {
	for i := range r.subnets {
		s.remnants = append(s.remnants, remnant{name: r.name, selector: r.definition(secondSubnet * i).Selector()})
	}
}

func (s *simulation) openRemnants(name string) {
	s.remnants = slices.DeleteFunc(s.remnants, func(r remnant) bool { return r.name == name })
}

// isTakenOverBy reports whether a section has all of its traffic now: the one that it was left of, or any that is in force.
func (r remnant) isTakenOverBy(in *asked) bool {
	return in.covers(r.selector) && (in.role.name == r.name || in.inForce() || in.undecided)
}

func (s *simulation) reviseRemnants() {
	for i := range s.remnants {
		r, stillClosed := &s.remnants[i], false
		own := s.intents[r.name]
		for name, in := range s.intents {
			if !r.isTakenOverBy(in) {
				continue
			}
			// What its own section takes back is closed by another only once that is known, which without its address it never is.
			isKnown := in == own || s.loaded[name] || own == nil || !own.covers(r.selector)
			r.covered, stillClosed = true, stillClosed || in.surelyInForce() && isKnown
		}
		r.certain = r.certain && (!r.covered || stillClosed)
	}
}

// noteLoaded comes when the supervisor has had its chance to look at pluto. Only pluto tells it what a definition's traffic is,
// and only if the host is one of its ends.
func (s *simulation) noteLoaded() {
	for name, in := range s.intents {
		if s.hasLoaded(in) && s.world.Daemon.Oriented(name) {
			s.loaded[name] = true
		}
	}
}

// dropCoveredRemnants comes when the supervisor has seen where it stands.
func (s *simulation) dropCoveredRemnants() {
	for name, in := range s.intents {
		if s.loaded[name] && (in.route != wished || s.world.LastListedAll.After(in.routedAt)) {
			s.remnants = slices.DeleteFunc(s.remnants, func(r remnant) bool { return r.isTakenOverBy(in) })
		}
	}
}

// closer names a connection for which a packet must not pass in the clear, if there is one.
func (s *simulation) closer(p *probe) string {
	for name, in := range s.intents {
		if in.role.kind == plutotest.Tunnel && in.surelyInForce() && s.loaded[name] && in.covers(p.packet) {
			return name
		}
	}
	for _, r := range s.remnants {
		if r.certain && r.selector.Contains(p.packet) {
			return r.name
		}
	}
	return p.sealedBy
}

// mayBeClosed reports whether anything gives the supervisor a reason to close a packet's way.
func (s *simulation) mayBeClosed(packet xfrm.Selector) bool {
	for name, in := range s.intents {
		hasReason := in.inForce() || in.undecided || in.meantUp() || in.mayBeUp || s.world.LeftRouted[name]
		// What was closed stays so while its address is away, since pluto then drops tunnels and traps unasked.
		hasReason = hasReason || !s.world.Daemon.Oriented(name)
		if in.role.kind != plutotest.Passthrough && !in.fenced && hasReason && in.covers(packet) {
			return true
		}
	}
	return slices.ContainsFunc(s.remnants, func(r remnant) bool { return r.selector.Contains(packet) })
}

// passthroughFor finds the one that is declared for a packet. It is narrower than all else, and so has the last word.
func (s *simulation) passthroughFor(packet xfrm.Selector) *asked {
	if in := s.intents[cast[hole].name]; in != nil && in.covers(packet) {
		return in
	}
	return nil
}

func (s *simulation) mayPassThrough(packet xfrm.Selector) bool {
	in := s.passthroughFor(packet)
	return in != nil && (in.inForce() || in.undecided)
}

func (s *simulation) mustPassThrough(packet xfrm.Selector) bool {
	in := s.passthroughFor(packet)
	return in != nil && in.surelyInForce() && s.loaded[in.role.name]
}

// A duty is due from the first moment after its reason has come, unless something hinders the supervisor just then.
// Once it is due, nothing excuses a lapse.
type duty struct {
	since time.Time
	due   bool
}

func (s *simulation) isDue(d *duty, hasReason bool) bool {
	switch now := time.Now(); {
	case !hasReason:
		*d = duty{}
	case d.since.IsZero():
		d.since = now
	case now.After(d.since) && now.Sub(s.guardsHindered) > retryTime:
		d.due = true
	}
	return d.due
}

// excuseForAMoment is for when another process has removed policies.
func (s *simulation) excuseForAMoment() {
	for _, p := range s.probes {
		p.closed, p.passed = duty{since: time.Now()}, duty{since: time.Now()}
	}
}

// checkClosed runs after every change to the kernel.
func (s *simulation) checkClosed(p *probe) {
	p.mayPass = p.mayPass || s.mayPassThrough(p.packet)
	closer := s.closer(p)
	if s.isDue(&p.closed, closer != "" && !p.mayPass) {
		for _, dir := range directions {
			if s.world.Kernel.PassesPlain(dir, p.packet) && (dir == xfrm.Out || closer != cast[group].name) {
				s.fail("the traffic with %v passes in the clear (%v), though it is closed for %q", p.packet.Dst, dir, closer)
			}
		}
	}
	if s.isDue(&p.passed, s.mustPassThrough(p.packet)) {
		s.checkUnguarded(p.packet, "a passthrough has it")
	}
}

// checkUnguarded fails if a policy that the supervisor has added of its own accord drops a packet.
func (s *simulation) checkUnguarded(packet xfrm.Selector, though string) {
	for _, dir := range directions {
		if policy := s.world.Kernel.Decider(dir, packet); policy != nil && policy.Block && policy.User != 0 {
			s.fail("the supervisor drops the traffic with %v (%v), though %s", packet.Dst, dir, though)
		}
	}
}

// checkOpen comes when the status is converged, and nothing is kept of an earlier pluto.
func (s *simulation) checkOpen(packet xfrm.Selector) {
	mustPass := s.mustPassThrough(packet) || !s.mayBeClosed(packet)
	awaitsMembers := cast[group].definition(0).Selector().Contains(packet) && !s.world.Daemon.HasTunnel(cast[group].name)
	for _, dir := range directions {
		if (mustPass || awaitsMembers && dir != xfrm.Out) && !s.world.Kernel.PassesPlain(dir, packet) {
			s.fail("the traffic with %v is dropped (%v), though no connection calls for that", packet.Dst, dir)
		}
	}
}
