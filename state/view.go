package state

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

// A view is a kernel dump, sorted by what things are to us.
type view struct {
	sites []*site
	byKey map[xfrm.Key]*site
	kept  map[tag]*kept
	// inbound has the in and fwd policies that are not ours, by the outbound selector that they mirror.
	inbound map[xfrm.Key][]*xfrm.Policy
	// flows has the SAs that are not known to be foreign, newest first; sas has all, by ID without mark.
	flows map[flow][]xfrm.SA
	sas   map[xfrm.SAID]xfrm.SA
	// policies has all, foreign ones too.
	policies []xfrm.Policy
}

// A flow is how a template finds its SAs.
type flow struct {
	src, dst netip.Addr
	proto    uint8
	reqid    uint32
}

func flowOf(sa xfrm.SA) flow { return flow{sa.Src, sa.Dst, sa.Proto, sa.Reqid} }

func (f flow) reverse() flow { return flow{f.dst, f.src, f.proto, f.reqid} }

// A site is one outbound selector. Its policy is live, or stale if it is a dead pluto's.
type site struct {
	key                        xfrm.Key
	live, stale, bridge, guard *xfrm.Policy
}

// kept is all that bears one tag.
type kept struct {
	id tag
	// sites have an outbound bridge or a stale policy of this tunnel.
	sites            []*site
	inBridges        []*xfrm.Policy
	staleIn          []*xfrm.Policy
	outSAs, inSAs    []xfrm.SA
	tunnel, presumed bool
}

// newView changes neither the dump nor the snapshot.
func newView(dump xfrm.Dump, snap *snapshot) *view {
	dump.Policies = slices.Clone(dump.Policies)
	tunnels := max(0, len(dump.SAs)/2-len(snap.kept))
	v := &view{
		byKey: make(map[xfrm.Key]*site, len(dump.SAs)/2), kept: make(map[tag]*kept, len(snap.kept)), inbound: make(map[xfrm.Key][]*xfrm.Policy, tunnels),
		flows: make(map[flow][]xfrm.SA, 2*tunnels), sas: make(map[xfrm.SAID]xfrm.SA, len(dump.SAs)), policies: dump.Policies,
	}
	presumedSAs, presumedPolicies := snap.presumed()
	for _, sa := range dump.SAs {
		if t, ok := presumedSAs[unmarked(sa.SAID)]; ok {
			sa.Lifetime.SoftUse = uint64(t)
		}
		v.addSA(sa, snap.foreign[unmarked(sa.SAID)])
	}
	for i := range dump.Policies {
		p := &dump.Policies[i]
		if t, ok := presumedPolicies[policyStamp{p.Key, p.Added}]; ok && tagOf(p.Lifetime) == 0 {
			p.Lifetime.SoftUse = uint64(t)
		}
		v.addPolicy(p)
	}
	return v
}

func unmarked(id xfrm.SAID) xfrm.SAID {
	id.Mark = xfrm.Mark{}
	return id
}

func (v *view) group(t tag) *kept {
	k := v.kept[t.id()]
	if k == nil {
		k = &kept{id: t.id()}
		v.kept[t.id()] = k
	}
	return k
}

func (v *view) addSA(sa xfrm.SA, foreign bool) {
	v.sas[unmarked(sa.SAID)] = sa
	switch t := tagOf(sa.Lifetime); {
	case t.has(tagInbound):
		v.group(t).inSAs = append(v.group(t).inSAs, sa)
	case t != 0:
		v.group(t).outSAs = append(v.group(t).outSAs, sa)
	case !foreign:
		v.flows[flowOf(sa)] = append(v.flows[flowOf(sa)], sa)
	}
}

func (v *view) site(key xfrm.Key) *site {
	s := v.byKey[key]
	if s == nil {
		s = &site{key: key}
		v.byKey[key], v.sites = s, append(v.sites, s)
	}
	return s
}

func (v *view) addPolicy(p *xfrm.Policy) {
	t := tagOf(p.Lifetime)
	if isGuard := p.User == guardUser && p.Block; p.User != 0 && p.User != bridgeUser && !isGuard {
		return
	}
	if p.Dir != xfrm.Out {
		switch {
		case t != 0 && p.User == bridgeUser:
			v.group(t).inBridges = append(v.group(t).inBridges, p)
		case t != 0:
			v.group(t).staleIn = append(v.group(t).staleIn, p)
		case p.User == 0:
			key := p.Key.Reversed(xfrm.Out).Outline()
			v.inbound[key] = append(v.inbound[key], p)
		}
		return
	}
	s := v.site(withUser(p.Key, 0))
	switch {
	case p.User == guardUser:
		s.guard = p
		return
	case t == 0:
		if p.User == 0 {
			s.live = p
		}
		return
	case p.User == bridgeUser:
		s.bridge, v.group(t).presumed = p, t.has(tagPresumed)
	default:
		s.stale = p
	}
	k := v.group(t)
	if k.tunnel = k.tunnel || t.has(tagTunnel); !slices.Contains(k.sites, s) {
		k.sites = append(k.sites, s)
	}
}

// flowsOf gives the flow of each of a tunnel policy's templates. One in transport mode may have
// no addresses, and then takes those of the tunnel around it, or of the selector.
func flowsOf(p xfrm.Policy) []flow {
	src, dst := p.Src.Addr(), p.Dst.Addr()
	var flows []flow
	for _, t := range p.Templates {
		if !t.Dst.IsUnspecified() {
			src, dst = t.Src, t.Dst
		}
		flows = append(flows, flow{src, dst, t.Proto, t.Reqid})
	}
	return flows
}

// A tunnel is what a living pluto put at a site, or one that has only just died.
type tunnel struct {
	inbound       []*xfrm.Policy
	outSAs, inSAs []xfrm.SA
	local, peer   netip.Addr
	// whole is false for a tunnel that lacks its outbound policy or SA.
	whole bool
}

// looksLikePlutos is all that can be said of a stock pluto's tunnel: it has both directions, and a reqid of pluto's series.
func (t tunnel) looksLikePlutos() bool {
	return t.whole && len(t.inSAs) > 0 && len(t.inbound) > 0 && inSeries(t.outSAs[0].Reqid)
}

// tunnelAt collects a site's SAs and inbound policies, less those that are tagged.
func (v *view) tunnelAt(s *site) tunnel {
	var t tunnel
	var flows []flow
	if s.live != nil && isTunnel(*s.live) {
		flows = flowsOf(*s.live)
	}
	outbound := flows != nil
	for _, in := range v.inbound[s.key.Outline()] {
		switch {
		case in.Ifindex != s.key.Ifindex:
		case !isTunnel(*in):
			if s.live != nil && isInboundShunt(*in, *s.live) {
				t.inbound = append(t.inbound, in)
			}
		case in.Proto != s.key.Proto:
		case flows == nil && in.Mark == s.key.Mark && v.isHalfOfATunnel(in):
			// Pluto installs the inbound side first, and may have died in between.
			for _, f := range flowsOf(*in) {
				flows = append(flows, f.reverse())
			}
			fallthrough
		case flows != nil && flowsOf(*in)[0].reverse() == flows[0]:
			t.inbound = append(t.inbound, in)
		}
	}
	for _, f := range flows {
		t.local, t.peer = f.src, f.dst
		t.outSAs, t.inSAs = append(t.outSAs, v.flows[f]...), append(t.inSAs, v.flows[f.reverse()]...)
	}
	t.whole = outbound && len(t.outSAs) > 0
	return t
}

// isInboundShunt reports whether an inbound policy is the other half of an outbound trap or shunt. Pluto may leave its protocol out.
func isInboundShunt(in, out xfrm.Policy) bool {
	sameProtocol := in.Proto == out.Proto || in.Proto == 0
	return !isTunnel(out) && sameProtocol && in.Block == out.Block && in.Priority == out.Priority
}

// isHalfOfATunnel reports whether an inbound tunnel policy lacks its outbound one, and may be pluto's: by its reqid,
// or by an SA that is not known to be foreign.
func (v *view) isHalfOfATunnel(in *xfrm.Policy) bool {
	s, f := v.byKey[in.Key.Reversed(xfrm.Out)], flowsOf(*in)[0]
	paired := s != nil && s.live != nil && isTunnel(*s.live)
	return !paired && (inSeries(f.reqid) || len(v.flows[f]) > 0)
}

// carriers leaves out the IPComp SAs, which small packets bypass.
func carriers(sas []xfrm.SA) []xfrm.SA {
	return slices.DeleteFunc(slices.Clone(sas), func(sa xfrm.SA) bool { return sa.Proto == unix.IPPROTO_COMP })
}

func (k *kept) bridged() bool {
	return slices.ContainsFunc(k.sites, func(s *site) bool { return s.bridge != nil })
}

// hosts gives the tunnel's ends, if it still has an SA.
func (k *kept) hosts() (local, peer netip.Addr) {
	if len(k.outSAs) > 0 {
		return k.outSAs[0].Src, k.outSAs[0].Dst
	}
	if len(k.inSAs) > 0 {
		return k.inSAs[0].Dst, k.inSAs[0].Src
	}
	return local, peer
}

// sharedPeers finds the addresses from which SAs come by more than one UDP port: NATs, perhaps with several identities behind them.
func (v *view) sharedPeers() map[netip.Addr]bool {
	type hosts struct{ src, dst netip.Addr }
	ports, shared := map[hosts]uint16{}, map[netip.Addr]bool{}
	for _, sa := range v.sas {
		if sa.SrcPort == 0 {
			continue
		}
		if port, seen := ports[hosts{sa.Src, sa.Dst}]; seen && port != sa.SrcPort {
			shared[sa.Src] = true
		}
		ports[hosts{sa.Src, sa.Dst}] = sa.SrcPort
	}
	return shared
}

// addHalfMade makes a site for each inbound tunnel policy that has none.
func (v *view) addHalfMade() {
	for _, policies := range v.inbound {
		for _, in := range policies {
			if isTunnel(*in) {
				v.site(in.Key.Reversed(xfrm.Out))
			}
		}
	}
}

func (v *view) has(id xfrm.SAID) bool {
	_, ok := v.sas[unmarked(id)]
	return ok
}

func ids(sas []xfrm.SA) []xfrm.SAID {
	var all []xfrm.SAID
	for _, sa := range sas {
		all = append(all, sa.SAID)
	}
	return all
}

// isYoungerThan reports whether a kept tunnel has an SA from after a time, which is zero if it is not known.
func (k *kept) isYoungerThan(seconds uint64) bool {
	return seconds != 0 && slices.ContainsFunc(k.outSAs, func(sa xfrm.SA) bool { return sa.Added > seconds })
}
