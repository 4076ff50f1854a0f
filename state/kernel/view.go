// Package kernel reads the kernel's SAs and policies, tells ours from pluto's by their tags, and is the only one to change them.
package kernel

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

// A View is a kernel dump, sorted by what things are to us.
type View struct {
	Selectors []*Selector
	ByKey     map[xfrm.Key]*Selector
	Kept      map[Tag]*Kept
	// Inbound has the in and fwd policies that are not ours, by the outbound selector that they mirror.
	Inbound map[xfrm.Key][]*xfrm.Policy
	// Flows has the SAs that are not known to be foreign, newest first; sas has all, by ID without mark.
	Flows map[Flow][]xfrm.SA
	SAs   map[xfrm.SAID]xfrm.SA
	// Policies has all, foreign ones too.
	Policies []xfrm.Policy

	dump xfrm.Dump
}

// A Flow is how a template finds its SAs.
type Flow struct {
	Src, Dst netip.Addr
	proto    uint8
	Reqid    uint32
}

func FlowOf(sa xfrm.SA) Flow { return Flow{sa.Src, sa.Dst, sa.Proto, sa.Reqid} }

func (f Flow) Reverse() Flow { return Flow{f.Dst, f.Src, f.proto, f.Reqid} }

// A Selector is one outbound selector. Its policy is live, or stale if it is a dead pluto's.
type Selector struct {
	Key                        xfrm.Key
	Live, Stale, Bridge, Guard *xfrm.Policy
}

// Kept is all that bears one tag.
type Kept struct {
	id Tag
	// Selectors have an outbound bridge or a stale policy of this tunnel.
	Selectors []*Selector
	InBridges []*xfrm.Policy
	StaleIn   []*xfrm.Policy
	// OutSAs and InSAs begin with the newest.
	OutSAs, InSAs   []xfrm.SA
	Tunnel, Adopted bool
}

// NewView changes neither the dump nor the snapshot.
func NewView(dump xfrm.Dump, snap *Snapshot) *View {
	tunnels := max(0, len(dump.SAs)/2-len(snap.Kept))
	v := &View{
		ByKey: make(map[xfrm.Key]*Selector, len(dump.SAs)/2), Kept: make(map[Tag]*Kept, len(snap.Kept)), Inbound: make(map[xfrm.Key][]*xfrm.Policy, tunnels),
		Flows: make(map[Flow][]xfrm.SA, 2*tunnels), SAs: make(map[xfrm.SAID]xfrm.SA, len(dump.SAs)), Policies: slices.Clone(dump.Policies), dump: dump,
	}
	adoptedSAs, adoptedPolicies := snap.adopted()
	for _, sa := range dump.SAs {
		if t, ok := adoptedSAs[Unmarked(sa.SAID)]; ok {
			sa.Lifetime.SoftUse = uint64(t)
		}
		v.addSA(sa, snap.Foreign[Unmarked(sa.SAID)])
	}
	newestFirst := func(a, b xfrm.SA) int { return TagOf(a.Lifetime).generation() - TagOf(b.Lifetime).generation() }
	for _, k := range v.Kept {
		slices.SortStableFunc(k.OutSAs, newestFirst)
		slices.SortStableFunc(k.InSAs, newestFirst)
	}
	for i := range v.Policies {
		p := &v.Policies[i]
		if t, ok := adoptedPolicies[PolicyStamp{p.Key, p.Added}]; ok && TagOf(p.Lifetime) == 0 {
			p.Lifetime.SoftUse = uint64(t)
		}
		v.addPolicy(p)
	}
	return v
}

func Unmarked(id xfrm.SAID) xfrm.SAID {
	id.Mark = xfrm.Mark{}
	return id
}

func (v *View) group(t Tag) *Kept {
	k := v.Kept[t.ID()]
	if k == nil {
		k = &Kept{id: t.ID()}
		v.Kept[t.ID()] = k
	}
	return k
}

func (v *View) addSA(sa xfrm.SA, foreign bool) {
	v.SAs[Unmarked(sa.SAID)] = sa
	switch t := TagOf(sa.Lifetime); {
	case t.Has(TagInbound):
		v.group(t).InSAs = append(v.group(t).InSAs, sa)
	case t != 0:
		v.group(t).OutSAs = append(v.group(t).OutSAs, sa)
	case !foreign:
		v.Flows[FlowOf(sa)] = append(v.Flows[FlowOf(sa)], sa)
	}
}

func (v *View) Selector(key xfrm.Key) *Selector {
	s := v.ByKey[key]
	if s == nil {
		s = &Selector{Key: key}
		v.ByKey[key], v.Selectors = s, append(v.Selectors, s)
	}
	return s
}

func (v *View) addPolicy(p *xfrm.Policy) {
	t := TagOf(p.Lifetime)
	if isGuard := p.User == GuardUser && p.Block; p.User != 0 && p.User != BridgeUser && !isGuard {
		return
	}
	if p.Dir != xfrm.Out {
		switch {
		case t != 0 && p.User == BridgeUser:
			v.group(t).InBridges = append(v.group(t).InBridges, p)
		case t != 0:
			v.group(t).StaleIn = append(v.group(t).StaleIn, p)
		case p.User == 0:
			key := p.Reversed(xfrm.Out).Outline()
			v.Inbound[key] = append(v.Inbound[key], p)
		}
		return
	}
	s := v.Selector(WithUser(p.Key, 0))
	switch {
	case p.User == GuardUser:
		s.Guard = p
		return
	case t == 0:
		if p.User == 0 {
			s.Live = p
		}
		return
	case p.User == BridgeUser:
		s.Bridge, v.group(t).Adopted = p, t.Has(TagAdopted)
	default:
		s.Stale = p
	}
	k := v.group(t)
	if k.Tunnel = k.Tunnel || t.Has(TagTunnel); !slices.Contains(k.Selectors, s) {
		k.Selectors = append(k.Selectors, s)
	}
}

// FlowsOf gives the flow of each of a tunnel policy's templates. One in transport mode may have
// no addresses, and then takes those of the tunnel around it, or of the selector.
func FlowsOf(p xfrm.Policy) []Flow {
	src, dst := p.Src.Addr(), p.Dst.Addr()
	var flows []Flow
	for _, t := range p.Templates {
		if !t.Dst.IsUnspecified() {
			src, dst = t.Src, t.Dst
		}
		flows = append(flows, Flow{src, dst, t.Proto, t.Reqid})
	}
	return flows
}

// A Tunnel is what a living pluto put at a selector, or one that has only just died.
type Tunnel struct {
	Inbound       []*xfrm.Policy
	OutSAs, InSAs []xfrm.SA
	Local, Peer   netip.Addr
	// Whole is false for a tunnel that lacks its outbound policy or SA.
	Whole bool
}

// LooksLikePlutos is all that can be said of a stock pluto's tunnel: it has both directions, and a reqid of pluto's series.
func (t Tunnel) LooksLikePlutos() bool {
	return t.Whole && len(t.InSAs) > 0 && len(t.Inbound) > 0 && InSeries(t.OutSAs[0].Reqid)
}

// TunnelAt collects a selector's SAs and inbound policies, less those that are tagged.
func (v *View) TunnelAt(s *Selector) Tunnel {
	var t Tunnel
	var flows []Flow
	if s.Live != nil && IsTunnel(*s.Live) {
		flows = FlowsOf(*s.Live)
	}
	outbound := flows != nil
	for _, in := range v.Inbound[s.Key.Outline()] {
		switch {
		case in.Ifindex != s.Key.Ifindex:
		case !IsTunnel(*in):
			if s.Live != nil && isInboundShunt(*in, *s.Live) {
				t.Inbound = append(t.Inbound, in)
			}
		case in.Proto != s.Key.Proto:
		case flows == nil && in.Mark == s.Key.Mark && v.isHalfOfATunnel(in):
			// Pluto installs the inbound side first, and may have died in between.
			for _, f := range FlowsOf(*in) {
				flows = append(flows, f.Reverse())
			}
			fallthrough
		case flows != nil && FlowsOf(*in)[0].Reverse() == flows[0]:
			t.Inbound = append(t.Inbound, in)
		}
	}
	for _, f := range flows {
		t.Local, t.Peer = f.Src, f.Dst
		t.OutSAs, t.InSAs = append(t.OutSAs, v.Flows[f]...), append(t.InSAs, v.Flows[f.Reverse()]...)
	}
	t.Whole = outbound && len(t.OutSAs) > 0
	return t
}

// isInboundShunt reports whether an inbound policy is the other half of an outbound trap or shunt. Pluto may leave its protocol out.
func isInboundShunt(in, out xfrm.Policy) bool {
	sameProtocol := in.Proto == out.Proto || in.Proto == 0
	return !IsTunnel(out) && sameProtocol && in.Block == out.Block && in.Priority == out.Priority
}

// InboundPassthroughs finds what is left of a passthrough whose pluto died after it had removed the outbound policy.
// Those would let plain packets in for ever, ahead of any guard.
func (v *View) InboundPassthroughs(s *Selector) []*xfrm.Policy {
	return slices.DeleteFunc(slices.Clone(v.Inbound[s.Key.Outline()]), func(in *xfrm.Policy) bool {
		sameTraffic := in.Ifindex == s.Key.Ifindex && (in.Proto == s.Key.Proto || in.Proto == 0)
		return !sameTraffic || IsProtective(*in)
	})
}

// isHalfOfATunnel reports whether an inbound tunnel policy lacks its outbound one, and may be pluto's: by its reqid,
// or by an SA that is not known to be foreign.
func (v *View) isHalfOfATunnel(in *xfrm.Policy) bool {
	s, f := v.ByKey[in.Reversed(xfrm.Out)], FlowsOf(*in)[0]
	paired := s != nil && s.Live != nil && IsTunnel(*s.Live)
	return !paired && (InSeries(f.Reqid) || len(v.Flows[f]) > 0)
}

// Carriers leaves out the IPComp SAs, which small packets bypass.
func Carriers(sas []xfrm.SA) []xfrm.SA {
	return slices.DeleteFunc(slices.Clone(sas), func(sa xfrm.SA) bool { return sa.Proto == unix.IPPROTO_COMP })
}

func (k *Kept) Bridged() bool {
	return slices.ContainsFunc(k.Selectors, func(s *Selector) bool { return s.Bridge != nil })
}

// Hosts gives the tunnel's ends, if it still has an SA.
func (k *Kept) Hosts() (local, peer netip.Addr) {
	if len(k.OutSAs) > 0 {
		return k.OutSAs[0].Src, k.OutSAs[0].Dst
	}
	if len(k.InSAs) > 0 {
		return k.InSAs[0].Dst, k.InSAs[0].Src
	}
	return local, peer
}

// SharedPeers finds the addresses from which SAs come by more than one UDP port: NATs, perhaps with several identities behind them.
func (v *View) SharedPeers() map[netip.Addr]bool {
	type hosts struct{ src, dst netip.Addr }
	ports, shared := map[hosts]uint16{}, map[netip.Addr]bool{}
	for _, sa := range v.SAs {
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

// AddHalfMade makes a selector for each inbound tunnel policy that has none.
func (v *View) AddHalfMade() {
	for _, policies := range v.Inbound {
		for _, in := range policies {
			if IsTunnel(*in) {
				v.Selector(in.Reversed(xfrm.Out))
			}
		}
	}
}

func (v *View) Has(id xfrm.SAID) bool {
	_, ok := v.SAs[Unmarked(id)]
	return ok
}

func IDs(sas []xfrm.SA) []xfrm.SAID {
	var all []xfrm.SAID
	for _, sa := range sas {
		all = append(all, sa.SAID)
	}
	return all
}

// IsYoungerThan reports whether a kept tunnel has an SA from after a time, which is zero if it is not known.
func (k *Kept) IsYoungerThan(seconds uint64) bool {
	return seconds != 0 && slices.ContainsFunc(k.OutSAs, func(sa xfrm.SA) bool { return sa.Added > seconds })
}
