package supervisor

import (
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto/plutotest"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/internal/xfrm/xfrmtest"
)

// This file says what is promised, and checks it. It goes by the world and by its own account of what was asked, never by the ledger.

// settleTime is how long a supervisor that nothing hinders gets to see a change.
const settleTime = 3 * time.Second

// A wish is what a client has asked. Without one, the config's auto= counts.
type wish int

const (
	wished wish = iota + 1
	refused
)

// An asked is what has been asked of one connection. It is replaced, never changed in place.
type asked struct {
	role       role
	definition plutotest.Definition
	fromConfig bool
	// ofClient is set once a client has declared it, be it from the config.
	ofClient bool
	// addedAgain is set from a client's add of the config's own definition until the next restart. Its auto= doesn't count meanwhile.
	addedAgain bool
	route, up  wish
	routedAt   time.Time
	// undecided is set while a request is under way that may put it in force, or end that.
	undecided bool
	// fenced is set from when another process has deleted its policies until it is asked for again.
	fenced bool
	// mayBeUp is set if anybody has done anything that brings it up, since it was declared or taken down.
	mayBeUp bool
}

func (in *asked) routed() bool {
	return !in.fenced && (in.route == wished || in.route == 0 && !in.addedAgain && in.definition.Auto == libreswan.AutoRoute)
}

func (in *asked) meantUp() bool {
	return !in.fenced && (in.up == wished || in.up == 0 && !in.addedAgain && in.definition.Auto == libreswan.AutoStart)
}

// closes reports whether the intent keeps a packet from leaving in the clear.
func (in *asked) closes(packet xfrm.Selector) bool {
	return in != nil && in.role.kind != plutotest.Passthrough && (in.routed() || in.meantUp()) && in.definition.Selector().Contains(packet)
}

// A probe is one packet, and what it is owed.
type probe struct {
	packet xfrm.Selector
	// These name the connection whose tunnel has carried it for settleTime. Until that is forgiven, it must not pass in the clear
	// if sealedBy is set, and must also get through if carriedBy is.
	sealedBy, carriedBy string
	// spi is the SA that it last got through on, and subnet the remote one of that policy.
	spi    uint32
	subnet netip.Prefix
	// closed and passed follow from the intent. With mayPass, a passthrough has it, or had it too short a time ago to tell.
	closed, passed duty
	mayPass        bool
	// since is when its fate last changed to what fate says.
	since time.Time
	fate  string
}

func packetTo(dst netip.Addr) xfrm.Selector {
	return xfrm.Selector{Src: netip.PrefixFrom(localSubnetFor(dst).Addr().Next(), dst.BitLen()), Dst: netip.PrefixFrom(dst, dst.BitLen())}
}

var packets = func() (all []xfrm.Selector) {
	for _, dst := range destinations {
		packet := packetTo(netip.MustParseAddr(dst))
		packet.Proto = 17
		all = append(all, packet)
	}
	return all
}()

const inTheClear, dropped = "(in the clear)", "(dropped)"

// fateOf is one of those two, or the section whose tunnel carries the packet.
func (s *simulation) fateOf(packet xfrm.Selector) string {
	if s.world.Kernel.Send(packet) == xfrmtest.Cleartext {
		return inTheClear
	}
	if name, _, _ := strings.Cut(s.world.Carrier(packet), "#"); name != "" {
		return name
	}
	return dropped
}

func (s *simulation) fail(format string, args ...any) {
	if s.failure != "" {
		return
	}
	var kernel strings.Builder
	for _, p := range s.world.Kernel.Policies {
		fmt.Fprintf(&kernel, "  %v user %x priority %d block %v templates %v tag %x\n", p.Key, p.User, p.Priority, p.Block, p.Templates, p.Lifetime.SoftUse)
	}
	for _, sa := range s.world.Kernel.SAs {
		fmt.Fprintf(&kernel, "  %v reqid %d tag %x\n", sa.SAID, sa.Reqid, sa.Lifetime.SoftUse)
	}
	s.failure = fmt.Sprintf("%s: %s\nThe kernel has\n%sThe log ends with\n%s", time.Now().Format("04:05.000"), fmt.Sprintf(format, args...), &kernel, s.log.tail(30))
}

// The foreign state is a tunnel with a reqid of its own, and a policy that differs from one of pluto's only in its protocol.
var (
	foreignSA       = xfrm.SA{SAID: xfrm.SAID{Dst: netip.MustParseAddr("192.0.2.99"), SPI: 7, Proto: 50}, Src: firstAddress, Reqid: 77, Lifetime: xfrm.Unlimited}
	foreignPolicies = []xfrm.Policy{
		{
			Key:       xfrm.Key{Selector: xfrm.Selector{Src: localSubnet, Dst: netip.MustParsePrefix("10.9.0.0/24")}, Dir: xfrm.Out},
			Templates: []xfrm.Template{{Src: firstAddress, Dst: foreignSA.Dst, Proto: 50, Reqid: 77}}, Lifetime: xfrm.Unlimited,
		},
		{
			Key:      xfrm.Key{Selector: xfrm.Selector{Src: localSubnet, Dst: netip.MustParsePrefix("10.3.0.0/24"), Proto: 6}, Dir: xfrm.Out},
			Priority: 4_000_000_000, Block: true, Lifetime: xfrm.Unlimited,
		},
	}
)

func (s *simulation) placeForeignState() {
	kernel := &s.world.Kernel
	if kernel.SA(foreignSA.SPI).SPI == 0 {
		kernel.SAs = append(kernel.SAs, foreignSA)
	}
	if len(kernel.Policies) == 0 {
		kernel.Policies = slices.Clone(foreignPolicies)
	}
}

// checkPackets runs after every change to the kernel.
func (s *simulation) checkPackets() {
	s.reviseRemnants()
	for _, p := range s.probes {
		s.checkCarried(p)
		s.checkClosed(p)
	}
	kernel := &s.world.Kernel
	if !reflect.DeepEqual(kernel.Policies[:min(2, len(kernel.Policies))], foreignPolicies) || *kernel.SA(foreignSA.SPI) != foreignSA {
		s.fail("foreign state has been touched")
	}
}

func (s *simulation) checkCarried(p *probe) {
	fate := s.fateOf(p.packet)
	if fate != p.fate {
		p.fate, p.since = fate, time.Now()
	}
	if fate != inTheClear && fate != dropped {
		p.spi, p.subnet = s.world.Kernel.Send(p.packet), s.world.Kernel.Lookup(xfrm.Out, p.packet).Dst
	}
	if p.carriedBy == "" {
		return
	}
	if s.isOutdated(p.carriedBy) && s.world.AbandonedFor(p.spi) > 0 {
		s.change(p.carriedBy, s.intents[p.carriedBy])
	}
	keptLongEnough := s.world.AbandonedFor(p.spi) > s.keepFor-2*settleTime
	if keptLongEnough && p.carriedBy == cast[group].name {
		s.forgiveOpportunistic()
	}
	if keptLongEnough || p.carriedBy != "" && s.isContested(p, p.carriedBy) {
		p.carriedBy = ""
	}
	if p.carriedBy != "" && (fate == inTheClear || fate == dropped && !s.hasOutrankedBridge(p.packet)) {
		s.fail("a packet to %v no longer gets through the tunnel of %q", p.packet.Dst, p.carriedBy)
	}
}

// checkKeepFor fails if an SA is in use that no pluto has had for longer than --keep-for, and than it may take to find that out.
func (s *simulation) checkKeepFor(p *probe) {
	spi := s.world.Kernel.Send(p.packet)
	unseen := slices.ContainsFunc(s.unseen.SAs, func(sa xfrm.SA) bool { return sa.SPI == spi })
	if s.world.AbandonedFor(spi) > s.keepFor+2*settleTime && !unseen {
		s.fail("a packet to %v leaves on an SA that no pluto has had for %v", p.packet.Dst, s.world.AbandonedFor(spi))
	}
}

// isContested reports whether another connection may take a packet over from its carrier: a narrower one,
// or one that has SAs for the same subnets as the carrier's definition or its bridge.
func (s *simulation) isContested(p *probe, carrier string) bool {
	own := s.intents[carrier].definition.RemoteSubnet
	for _, r := range cast { // whose delete may be under way
		if d, loaded := s.world.Daemon.Definition(r.name); loaded && s.intents[r.name] == nil && d.Selector().Contains(p.packet) {
			return true
		}
	}
	for name, in := range s.intents {
		subnet := in.definition.RemoteSubnet
		if name == carrier || !in.covers(p.packet) {
			continue
		}
		hasSAs := slices.ContainsFunc(s.world.Kernel.SAs, func(sa xfrm.SA) bool { return sa.Src == in.role.peerAddr() })
		if subnet.Bits() > own.Bits() || hasSAs && (subnet == own || subnet == p.subnet) {
			return true
		}
	}
	return false
}

// observe comes after each move. It enters the promises that have been earned, and checks the status.
func (s *simulation) observe() {
	status := s.status()
	s.world.Lock()
	defer s.world.Unlock()
	s.world.Kernel.Expire()
	s.checkPackets()
	for _, p := range s.probes {
		s.checkKeepFor(p)
	}
	if s.world.Unreachable > 0 {
		s.lastFault = time.Now()
	}
	hindered := time.Since(s.lastFault) < settleTime || time.Since(s.world.LastUnanswered) < settleTime
	if !status.Ready.OK || !s.world.Daemon.Running() || s.current.killed || hindered {
		return
	}
	settled := true
	for _, p := range s.probes {
		if time.Since(p.since) < settleTime {
			settled = false
			continue
		}
		if in := s.intents[p.fate]; in != nil && in.covers(p.packet) && !s.isContested(p, p.fate) && !s.mayGiveUp(in) {
			p.sealedBy, p.carriedBy, p.closed = p.fate, p.fate, duty{since: time.Now(), due: true}
		}
	}
	if !settled || time.Since(s.lastMove) < settleTime || s.suspended != "" {
		return
	}
	s.noteLoaded()
	s.dropCoveredRemnants()
	for _, p := range s.probes {
		if p.mayPass && !s.mayPassThrough(p.packet) && !s.world.Kernel.PassesPlain(xfrm.Out, p.packet) {
			p.mayPass = false
		}
		if !s.mayBeClosed(p.packet) && status.Converged.OK && !s.awaitsClaims() {
			s.checkUnguarded(p.packet, "no connection calls for that")
		}
	}
	if unmet := s.unmetIntent(); status.Converged.OK && unmet != "" {
		s.fail("the status is converged, and %s", unmet)
	}
}

// awaitsClaims reports whether a policy of an earlier pluto is left, which may wait for a client to declare its connection.
func (s *simulation) awaitsClaims() bool {
	return slices.ContainsFunc(s.world.Kernel.Policies, func(p xfrm.Policy) bool { return p.Lifetime.SoftUse != 0 })
}

// mayGiveUp reports whether a connection is a group that would not reach its peer now, and would then rightly let traffic pass.
func (s *simulation) mayGiveUp(in *asked) bool {
	return in.role.kind == plutotest.Group && (s.world.Absent[in.role.peerAddr()] || !s.world.Addresses[in.role.local])
}

// hasLoaded reports whether pluto has a connection in the definition that was asked for.
func (s *simulation) hasLoaded(in *asked) bool {
	definition, _ := s.world.Daemon.Definition(in.role.name)
	if !in.definition.Local.IsValid() {
		definition.Local = netip.Addr{}
	}
	definition.InitialContact = false // the supervisor may add that
	return definition == in.definition
}

// unmetIntent describes one, if there is any.
func (s *simulation) unmetIntent() string {
	daemon := s.world.Daemon
	listing, listed := daemon.Listing(), map[string]whack.Connection{}
	for _, c := range listing.Connections {
		if section, _, _ := strings.Cut(c.Name, "#"); !c.Instance {
			listed[section] = c // a group's connection comes after the group
		}
	}
	for _, r := range cast {
		in, c := s.intents[r.name], listed[r.name]
		definition, loaded := daemon.Definition(r.name)
		up := slices.ContainsFunc(listing.States, func(st whack.State) bool {
			return strings.HasPrefix(st.Name, r.name) && len(st.SAs) > 0 && s.world.Kernel.SA(st.SAs[0].SPI).SPI != 0
		})
		switch {
		case in == nil && loaded:
			return fmt.Sprintf("%q was deleted and is loaded", r.name)
		case in == nil:
		case !s.hasLoaded(in):
			return fmt.Sprintf("%q is loaded as %v, and not as %v", r.name, definition, in.definition)
		case in.fenced && s.hasPolicy(in.definition.Selector()):
			return fmt.Sprintf("%q is fenced and has a policy", r.name)
		case in.fenced:
		case in.routed() && (!c.Routed || !s.hasPolicy(in.definition.Selector())):
			return fmt.Sprintf("%q is not routed", r.name)
		case in.meantUp() && !up:
			return fmt.Sprintf("%q is not up", r.name)
		case up && !in.mayBeUp && !in.meantUp():
			return fmt.Sprintf("%q is up, and nobody has asked for that", r.name)
		case in.addedAgain && in.route == 0 && c.Routed && !in.mayBeUp && !s.world.LeftRouted[r.name]:
			return fmt.Sprintf("%q was only added and is routed", r.name)
		case in.route == refused && c.Routed && !up && !s.world.LeftRouted[r.name]:
			return fmt.Sprintf("%q was unrouted and is routed", r.name)
		}
	}
	return ""
}

func (s *simulation) hasPolicy(selector xfrm.Selector) bool {
	return slices.ContainsFunc(s.world.Kernel.Policies, func(p xfrm.Policy) bool {
		return p.Selector == selector && p.Dir == xfrm.Out && !p.Block
	})
}

// checkAtRest comes when nothing has been in the way for long. Each packet then fares as the narrowest intent for it says.
func (s *simulation) checkAtRest() {
	// A few polls and probes make up the steps of a supervisor that has nothing to do. One that spins takes hundreds.
	const mostSteps = 60
	var before int
	s.locked(func() { before = s.steps })
	time.Sleep(settleTime)
	shown := s.status()
	s.world.Lock()
	defer s.world.Unlock()
	if s.steps-before > mostSteps {
		s.fail("at rest, pluto and the kernel were asked %d times within %v", s.steps-before, settleTime)
	}
	s.removeUnknowable(shown.Restarts)
	if unmet := s.unmetIntent(); unmet != "" || !shown.Converged.OK || shown.BridgedSAs > 0 {
		s.fail("at rest, with %d SAs bridged: %s; the status says: %s", shown.BridgedSAs, unmet, shown.Converged.Reason)
	}
	if slices.ContainsFunc(shown.Problems, func(p status.Problem) bool { return p.Code == status.ProblemConfig }) {
		s.fail("at rest, the status has %v", shown.Problems)
	}
	if s.world.Kernel.Queues {
		s.fail("at rest, the kernel still queues packets that have no SA")
	}
	s.noteLoaded()
	s.dropCoveredRemnants()
	for _, p := range s.probes {
		p.mayPass, p.closed = false, duty{since: time.Now(), due: true}
		s.checkClosed(p)
	}
	for _, packet := range packets {
		s.checkOpen(packet)
		var owner *asked
		for _, in := range s.intents {
			if in.covers(packet) && (owner == nil || in.definition.RemoteSubnet.Bits() > owner.definition.RemoteSubnet.Bits()) {
				owner = in
			}
		}
		if fate := s.fateOf(packet); owner != nil && owner.meantUp() && fate != owner.role.name {
			s.fail("at rest, a packet to %v is %s, and not carried by %q", packet.Dst, fate, owner.role.name)
		}
	}
}

// checkNoStrayPassthrough comes when a restart has returned.
func (s *simulation) checkNoStrayPassthrough() {
	for _, packet := range packets {
		policy := s.world.Kernel.Lookup(xfrm.Out, packet)
		passes := policy != nil && !policy.Block && len(policy.Templates) == 0 && !policy.Dst.IsSingleIP()
		if passes && s.passthroughFor(packet) == nil {
			s.fail("after the restart, a passthrough that the config no longer has lets a packet to %v pass", packet.Dst)
		}
	}
}

func (s *simulation) checkAfterShutdown(err error) {
	s.restarting.Wait()
	s.world.Lock()
	defer s.world.Unlock()
	kernel := &s.world.Kernel
	if err != nil || len(kernel.Policies) != len(foreignPolicies) || len(kernel.SAs) != 1 || s.world.Daemon.Alive() {
		s.fail("the shutdown has left something behind, and says: %v", err)
	}
}

// takeConfig makes the config the intent for its connections, as a start and an operator's restart do. Clients' wishes last.
func (s *simulation) takeConfig() {
	for _, r := range cast {
		s.takeSection(r)
	}
}

func (s *simulation) takeSection(r role) {
	definition, inConfig := s.world.Config[r.name]
	before := s.intents[r.name]
	if before != nil && before.fromConfig && definition != before.definition {
		s.leaveRemnant(before)
	}
	if before != nil && (before.fenced || before.fromConfig && (definition != before.definition || before.addedAgain)) {
		delete(s.loaded, r.name) // the intent is the new one from now on, and is in force only when pluto has it
	}
	switch {
	case before != nil && !before.fromConfig:
		after := *before
		after.fenced = false
		s.intents[r.name] = &after
	case !inConfig:
		s.change(r.name, nil)
	case before == nil:
		s.change(r.name, &asked{role: r, definition: definition, fromConfig: true})
	default:
		after := *before
		after.definition, after.mayBeUp = definition, before.mayBeUp || before.meantUp()
		after.addedAgain, after.fenced = false, false
		s.edit(r.name, &after)
	}
}

// change is for a request that ends a connection's tunnels. Only what the new intent keeps closed is still promised.
func (s *simulation) change(name string, after *asked) {
	for _, p := range s.probes {
		if p.carriedBy == name {
			p.carriedBy = ""
		}
		if p.sealedBy == name && !after.closes(p.packet) {
			p.sealedBy = ""
		}
		p.since = time.Now()
	}
	s.intents[name] = after
	if after == nil {
		delete(s.intents, name)
		delete(s.loaded, name)
	} else if after.ofClient {
		s.shadowing[name] = after.role
	}
}

// edit is for a section's new definition. A tunnel goes on for the traffic that both definitions have.
func (s *simulation) edit(name string, after *asked) {
	for _, p := range s.probes {
		if p.carriedBy == name && !after.covers(p.packet) {
			p.carriedBy = ""
		}
		if p.sealedBy == name && p.carriedBy != name && !after.closes(p.packet) {
			p.sealedBy = ""
		}
		p.since = time.Now()
	}
	s.intents[name] = after
}

func (s *simulation) allowUp(name string) {
	if in := s.intents[name]; in != nil {
		after := *in
		after.mayBeUp = true
		s.intents[name] = &after
	}
}

// forgive ends all that a connection's tunnels have earned.
func (s *simulation) forgive(name string) {
	for _, p := range s.probes {
		if p.carriedBy == name {
			p.carriedBy = ""
		}
		if p.sealedBy == name {
			p.sealedBy = ""
		}
		p.since = time.Now()
	}
}

// forgivePeer is for when a peer ends its tunnels. Those that were only loaded are open from then on.
func (s *simulation) forgivePeer(peer netip.Addr) {
	for name, in := range s.intents {
		if in.role.peerAddr() == peer {
			s.change(name, in)
		}
	}
	s.forgiveOpportunistic()
}

// forgiveListen is for a client's listen, which ends the tunnels of addresses that are away.
func (s *simulation) forgiveListen() {
	for name, in := range s.intents {
		if !s.world.Addresses[in.definition.Local] {
			s.change(name, in)
		}
	}
	s.forgiveOpportunistic()
}

// forgiveOpportunistic is for whenever the group may fail to reach its peer, and then rightly lets traffic pass.
func (s *simulation) forgiveOpportunistic() { s.forgive("group") }

// noteNetlinkError ends the promises that traffic goes on: a bridge that the kernel has refused carries none.
func (s *simulation) noteNetlinkError() {
	s.lastFault, s.guardsHindered = time.Now(), time.Now()
	s.forgiveTunnels()
	for _, p := range s.probes { // if the kernel refuses a passthrough's way, it is right to close the subnet around it all the same
		p.passed = duty{since: time.Now()}
	}
}

// forgiveTunnels leaves only what the intents keep closed.
func (s *simulation) forgiveTunnels() {
	for name, in := range s.intents {
		s.change(name, in)
	}
	s.forgiveOpportunistic()
}

func (s *simulation) forgiveAll() {
	for name := range s.intents {
		s.forgive(name)
	}
}
