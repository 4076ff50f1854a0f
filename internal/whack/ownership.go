package whack

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

// Owns reports whether an outbound policy with this key is the very one that pluto installs for the connection:
// the same addresses, protocol, ports, device, mark and if_id. Any other is somebody else's, however alike.
func (c Connection) Owns(key xfrm.Key) bool {
	if !c.hasScopeOf(key) {
		return false
	}
	for _, local := range c.Local.subnets() {
		for _, remote := range c.Remote.subnets() {
			srcPort, dstPort := kernelPorts(local, remote)
			sameAddresses := local.Prefix == key.Src && remote.Prefix == key.Dst
			if sameAddresses && local.hasProtocol(key.Proto) && srcPort == key.SrcPort && dstPort == key.DstPort {
				return true
			}
		}
	}
	return false
}

// Covers reports whether the connection could negotiate a tunnel for an outbound policy, between these hosts.
// The peer may have narrowed that to a part of the connection's subnets.
func (c Connection) Covers(key xfrm.Key, local, peer netip.Addr) bool {
	sameHosts := c.Local.Host == local && (c.Template() || c.Remote.Host == peer)
	return c.Parsed && !c.Shunt && sameHosts && c.Spans(key)
}

// hasScopeOf compares all of a key but its addresses, protocol and ports.
func (c Connection) hasScopeOf(key xfrm.Key) bool {
	if key.Ifindex != 0 || key.IfID != c.IfID || key.Label != "" && !c.Labelled {
		return false
	}
	if c.IfID != 0 {
		return key.Mark == xfrm.Mark{} // on an XFRM interface pluto marks the SAs instead
	}
	// When both marks are long, 4.x's listing loses the last digit of the mask.
	sameMask := key.Mark.Mask == c.Mark.Mask || key.Mark.Mask>>4 == c.Mark.Mask && c.Mark.Value != 0
	return key.Mark.Value == c.Mark.Value && sameMask
}

// kernelPorts gives a policy's ports. For ICMP they are the type and the code, which pluto takes from the local port's two bytes.
func kernelPorts(local, remote Subnet) (src, dst uint16) {
	if local.Proto == unix.IPPROTO_ICMP || local.Proto == unix.IPPROTO_ICMPV6 {
		return local.Port >> 8, local.Port & 0xff
	}
	return local.Port, remote.Port
}

func (s Subnet) hasProtocol(proto uint8) bool {
	if !s.RareProto {
		return proto == s.Proto
	}
	for _, common := range protocolNumbers {
		if proto == common {
			return false
		}
	}
	return proto != 0
}

func (e End) covers(prefix netip.Prefix, proto uint8, port uint16) bool {
	if len(e.Subnets) == 0 {
		return prefix.IsSingleIP()
	}
	return slices.ContainsFunc(e.Subnets, func(s Subnet) bool {
		return s.Prefix.Bits() <= prefix.Bits() && s.Prefix.Contains(prefix.Addr()) &&
			(s.Proto == 0 || s.Proto == proto) && (s.Port == 0 || s.Port == port)
	})
}

// Selectors lists the connection's outbound selectors, as far as its listing tells them. They serve to look it up,
// and to compare its traffic with other traffic. Owns has the last word on whether a policy is the connection's.
func (c Connection) Selectors() []xfrm.Selector {
	mask := func(port uint16) uint16 { return min(port, 1) * 0xffff }
	var selectors []xfrm.Selector
	for _, local := range c.Local.subnets() {
		for _, remote := range c.Remote.subnets() {
			if local.Prefix.Addr().Is4() != remote.Prefix.Addr().Is4() {
				continue
			}
			srcPort, dstPort := kernelPorts(local, remote)
			selectors = append(selectors, xfrm.Selector{
				Src: local.Prefix, Dst: remote.Prefix, Proto: local.Proto,
				SrcPort: srcPort, DstPort: dstPort, SrcPortMask: mask(srcPort), DstPortMask: mask(dstPort),
			})
		}
	}
	return selectors
}

// Keys are those of its outbound policies.
func (c Connection) Keys() (keys []xfrm.Key) {
	for _, selector := range c.Selectors() {
		key := xfrm.Key{Selector: selector, Dir: xfrm.Out, IfID: c.IfID}
		if c.IfID == 0 { // on an XFRM interface pluto marks the SAs instead
			key.Mark = c.Mark
		}
		keys = append(keys, key)
	}
	return keys
}

// Orientations gives the connection as pluto has oriented it, or else both ways round, since either end may turn out to be ours.
func (c Connection) Orientations() []Connection {
	if !c.Unoriented {
		return []Connection{c}
	}
	reversed := c
	reversed.Local, reversed.Remote = c.Remote, c.Local
	return []Connection{c, reversed}
}

// Spans reports whether all traffic of an outbound policy is within the connection's subnets, whoever its peer is.
func (c Connection) Spans(key xfrm.Key) bool {
	// The mark is left out, since each instance of a template may be dealt its own.
	sameLink := key.Ifindex == 0 && (key.IfID == c.IfID || c.Unoriented)
	return slices.ContainsFunc(c.Orientations(), func(c Connection) bool {
		return c.Owns(key) || sameLink && c.Local.covers(key.Src, key.Proto, key.SrcPort) && c.Remote.covers(key.Dst, key.Proto, key.DstPort)
	})
}

// Width is a selector's share in the priority that Libreswan 4 and 5 give a policy.
func Width(s xfrm.Selector) uint32 {
	sum := uint32(128-s.Src.Bits())<<9 + uint32(128-s.Dst.Bits())<<1
	if s.Proto == 0 {
		sum += 1 << 17
	}
	for _, port := range []uint16{s.SrcPort, s.DstPort} {
		if port == 0 {
			sum += 1 << 18
		}
	}
	return sum
}
