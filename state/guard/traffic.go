package guard

import (
	"net/netip"
	"reflect"
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// Traffic is what a connection's own policies take once it is up. It is stored, so that it is known without a pluto.
// The zero one is for a connection that has never had this host as one of its ends. Its slice is never changed in place.
type Traffic struct {
	// Selectors are the outbound ones. A template has none if its peers bring their own.
	Selectors []xfrm.Selector `json:"selectors,omitempty"`
	OutMark   xfrm.Mark       `json:"out_mark,omitzero"`
	InMark    xfrm.Mark       `json:"in_mark,omitzero"`
	IfID      uint32          `json:"if_id,omitempty"`
	// Priority is that of priority=, or zero.
	Priority uint32 `json:"priority,omitempty"`

	Local netip.Addr `json:"local,omitzero"`
	Peer  netip.Addr `json:"peer,omitzero"`
	// PeerIsName is set if the tunnel can't come up without a resolver.
	PeerIsName bool `json:"peer_is_name,omitempty"`
	// TCPPort is the peer's, if IKE may go over TCP.
	TCPPort uint16 `json:"tcp_port,omitempty"`

	// Transport is set in transport mode, which has no policy for forwarded packets.
	Transport   bool `json:"transport,omitempty"`
	Passthrough bool `json:"passthrough,omitempty"`
	// Opportunistic is set for a network of a policy group whose members are called on demand.
	Opportunistic bool `json:"opportunistic,omitempty"`
	// InGroup is set for a network of any policy group.
	InGroup bool `json:"in_group,omitempty"`
	// FailsOpen is set if it asks for cleartext while it has no tunnel.
	FailsOpen bool `json:"fails_open,omitempty"`
	// Negotiable is set if the peer decides which part of the selectors the tunnel gets, or leases us our address.
	Negotiable bool `json:"negotiable,omitempty"`
	// RouteSetsSource is set if the host's own packets get a source address within the selectors only from updown's route.
	RouteSetsSource bool `json:"route_sets_source,omitempty"`
	// RouteSetsLink is set if packets reach its XFRM interface or VTI only by updown's route.
	RouteSetsLink bool `json:"route_sets_link,omitempty"`
}

// TrafficOf takes a connection that pluto has oriented.
func TrafficOf(c whack.Connection) Traffic {
	t := Traffic{
		IfID: c.IfID, Priority: c.Priority, Local: c.Local.Host, Peer: c.Remote.Host, PeerIsName: c.Unresolved || c.Remote.Name != "",
		Transport: c.Transport, Passthrough: c.Passthrough, Opportunistic: c.Opportunistic && !c.Shunt, InGroup: c.InGroup,
		FailsOpen: c.FailsOpen, Negotiable: c.Narrows && c.Remote.Host.IsValid() || c.TakesLease, RouteSetsSource: c.HasSourceIP || c.TakesLease,
		RouteSetsLink: (c.IfID != 0 || c.RoutesToVTI) && !c.OwnRoutes, TCPPort: c.TCPPort,
	}
	if c.IfID == 0 { // on an XFRM interface pluto marks the SAs instead
		t.OutMark, t.InMark = wholeMark(c.Mark), c.InMark
	}
	if c.ListsItsSelectors() {
		t.Selectors = c.Selectors()
	}
	for i, s := range t.Selectors {
		if c.TakesLease && (s.Src.Bits() == 0 || s.Src.IsSingleIP()) {
			t.Selectors[i].Src = beforeLease(t.Local, s.Src)
		}
	}
	return t
}

// beforeLease is where a client's own packets come from while it has no lease. In its place pluto lists all addresses, or the last lease.
// The first would also close what the host forwards for others, and the second would look like an edit.
func beforeLease(local netip.Addr, listed netip.Prefix) netip.Prefix {
	if local.Is4() == listed.Addr().Is4() {
		return hostPrefix(local)
	}
	return netip.PrefixFrom(listed.Addr(), 0).Masked()
}

// wholeMark mends a mask whose last digit Libreswan 4's listing had no room for. As listed, it would not be the tunnel's mask.
func wholeMark(m xfrm.Mark) xfrm.Mark {
	if m.Mask>>24 != 0 && m.Mask>>28 == 0 && m.Value>>28 != 0 {
		m.Mask = m.Mask<<4 | 0xf
	}
	return m
}

// Known is false for the zero Traffic.
func (t Traffic) Known() bool { return t.Local.IsValid() }

// Keys are those of its outbound policies.
func (t Traffic) Keys() []xfrm.Key {
	keys := make([]xfrm.Key, len(t.Selectors))
	for i, selector := range t.Selectors {
		keys[i] = xfrm.Key{Selector: selector, Dir: xfrm.Out, Mark: t.OutMark, IfID: t.IfID}
	}
	return keys
}

// Without is what is left of t's selectors once another connection has taken those that it covers whole.
func (t Traffic) Without(other Traffic) Traffic {
	takes := func(wider, own xfrm.Selector) bool { return wider.Contains(own) }
	switch {
	case t.IfID == 0 && other.IfID != 0:
		// The kernel checks a packet against our policies before it reaches the other's interface, so none of them may stand in its way.
		takes = xfrm.Selector.Overlaps
	case t.OutMark != other.OutMark, t.IfID != other.IfID:
		return t
	}
	t.Selectors = slices.DeleteFunc(slices.Clone(t.Selectors), func(own xfrm.Selector) bool {
		return slices.ContainsFunc(other.Selectors, func(wider xfrm.Selector) bool { return takes(wider, own) })
	})
	return t
}

// MovedTo is t with other addresses at its ends. A selector that stood for one of the hosts moves with that.
func (t Traffic) MovedTo(local, peer netip.Addr) Traffic {
	move := func(prefix netip.Prefix, from, to netip.Addr) netip.Prefix {
		if prefix == hostPrefix(from) && to.IsValid() && to.Is4() == from.Is4() {
			return hostPrefix(to)
		}
		return prefix
	}
	t.Selectors = slices.Clone(t.Selectors)
	for i, s := range t.Selectors {
		t.Selectors[i].Src, t.Selectors[i].Dst = move(s.Src, t.Local, local), move(s.Dst, t.Peer, peer)
	}
	t.Local, t.Peer = local, peer
	return t
}

func hostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// Equal compares all fields.
func (t Traffic) Equal(other Traffic) bool { return reflect.DeepEqual(t, other) }
