package whack

import (
	"net/netip"
	"slices"

	"pluto-supervisor/internal/xfrm"
)

// A Scope tells the policies that can't matter to any connection from those that may. Another user of XFRM, such as a network plug-in,
// can change thousands of the former a minute. A nil Scope takes in all policies.
type Scope struct {
	local, remote ranges
}

// Scope is nil if the subnets of some connection are not known.
func (r *Loaded) Scope() *Scope {
	everything := []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}
	prefixes := func(end End) (all []netip.Prefix) {
		for _, subnet := range end.Subnets {
			all = append(all, subnet.Prefix)
		}
		switch {
		case !end.Host.IsValid():
			return everything // a road warrior's address, or its lease, may be any
		case all == nil:
			return []netip.Prefix{netip.PrefixFrom(end.Host, end.Host.BitLen())}
		}
		return all
	}
	var local, remote []netip.Prefix
	for _, c := range r.Connections {
		if !c.Parsed {
			return nil
		}
		local, remote = append(local, prefixes(c.Local)...), append(remote, prefixes(c.Remote)...)
	}
	return &Scope{RangesOf(local), RangesOf(remote)}
}

// MayBeForeign reports whether a selector is that of a policy which anybody may have put. A guard and a bridge are ours,
// and an event about an SA has no selector.
func MayBeForeign(s xfrm.Selector) bool { return s.Src.IsValid() && s.User == 0 }

// Takes reports whether a policy may be a connection's, or share traffic with one. So may anything without a selector.
func (s *Scope) Takes(policy xfrm.Selector) bool {
	if s == nil || !MayBeForeign(policy) {
		return true
	}
	outbound := s.local.Overlap(policy.Src) && s.remote.Overlap(policy.Dst)
	return outbound || s.local.Overlap(policy.Dst) && s.remote.Overlap(policy.Src)
}

// ranges are sorted prefixes of which none lies within another.
type ranges []netip.Prefix

func RangesOf(prefixes []netip.Prefix) (rs ranges) {
	for i := range prefixes {
		prefixes[i] = prefixes[i].Masked()
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare) // by address, and the wider first
	for _, p := range prefixes {
		if len(rs) == 0 || !rs[len(rs)-1].Overlaps(p) {
			rs = append(rs, p)
		}
	}
	return rs
}

func (rs ranges) Overlap(p netip.Prefix) bool {
	at, _ := slices.BinarySearchFunc(rs, p.Masked(), netip.Prefix.Compare)
	return at < len(rs) && rs[at].Overlaps(p) || at > 0 && rs[at-1].Overlaps(p)
}
