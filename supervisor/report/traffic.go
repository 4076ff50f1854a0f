package report

import (
	"cmp"
	"net/netip"
	"slices"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// This file looks up a connection's packets in the kernel's policies, as the kernel would.

// A definition is what pluto's listing says of a connection's ends.
type definition struct {
	local, remote netip.Addr
	keys          []xfrm.Key
}

func definitionOf(c whack.Connection) definition {
	return definition{local: c.Local.Host, remote: c.Remote.Host, keys: c.Keys()}
}

type subnets struct{ src, dst netip.Prefix }

// policies are the kernel's outbound ones.
type policies struct {
	bySubnets map[subnets][]*kernel.Rule
	byName    map[string][]*kernel.Rule
	// lengths has the pairs of prefix lengths that occur, which are few.
	lengths map[[2]int]bool
}

func indexRules(rules []kernel.Rule) *policies {
	ps := &policies{bySubnets: make(map[subnets][]*kernel.Rule, len(rules)), byName: map[string][]*kernel.Rule{}, lengths: map[[2]int]bool{}}
	for i := range rules {
		rule := &rules[i]
		at := subnets{rule.Src.Masked(), rule.Dst.Masked()}
		ps.bySubnets[at] = append(ps.bySubnets[at], rule)
		ps.lengths[[2]int{rule.Src.Bits(), rule.Dst.Bits()}] = true
		if rule.Name != "" {
			ps.byName[rule.Name] = append(ps.byName[rule.Name], rule)
		}
	}
	return ps
}

// inEffect gives the selectors of a connection's tunnels, which a peer may have narrowed, and those of its definition that have none.
// Without a definition, they are those of all its policies.
func (ps *policies) inEffect(name string, defined definition) (keys []xfrm.Key) {
	for _, rule := range ps.byName[name] {
		if key := rule.Key; rule.Effect == kernel.Protects || len(defined.keys) == 0 {
			key.User = 0
			keys = append(keys, key)
		}
	}
	tunnelled := len(keys)
	for _, own := range defined.keys {
		if !slices.ContainsFunc(keys[:tunnelled], func(key xfrm.Key) bool { return key.Overlaps(own.Selector) }) {
			keys = append(keys, own)
		}
	}
	slices.SortFunc(keys, func(a, b xfrm.Key) int {
		return cmp.Or(a.Dst.Compare(b.Dst), a.Src.Compare(b.Src), cmp.Compare(a.Proto, b.Proto), cmp.Compare(a.DstPort, b.DstPort), cmp.Compare(a.SrcPort, b.SrcPort))
	})
	return slices.Compact(keys)
}

// fates is in the order from the safest to the least safe, which begins as that of state.Effect.
var fates = []status.Traffic{status.Protected, status.Blocked, status.Passthrough, status.Cleartext}

// fateOf gives the least safe among the selectors' fates. A policy for only a part of a selector is an exception to it, and doesn't count.
func (ps *policies) fateOf(keys []xfrm.Key) status.Traffic {
	worst := 0
	for _, key := range keys {
		rule := ps.winner(key)
		if rule == nil {
			return status.Cleartext
		}
		worst = max(worst, int(rule.Effect))
	}
	if len(keys) == 0 {
		return status.Cleartext
	}
	return fates[worst]
}

// winner is the policy that the kernel takes, of those that cover all of a selector.
func (ps *policies) winner(key xfrm.Key) (best *kernel.Rule) {
	for lengths := range ps.lengths {
		if lengths[0] > key.Src.Bits() || lengths[1] > key.Dst.Bits() {
			continue
		}
		wider := subnets{netip.PrefixFrom(key.Src.Addr(), lengths[0]).Masked(), netip.PrefixFrom(key.Dst.Addr(), lengths[1]).Masked()}
		for _, rule := range ps.bySubnets[wider] {
			if applies(rule.Key, key) && (best == nil || rule.Outranks(*best)) {
				best = rule
			}
		}
	}
	return best
}

func applies(policy, packets xfrm.Key) bool {
	marked := packets.Mark.Value&policy.Mark.Mask == policy.Mark.Value
	return marked && policy.IfID == packets.IfID && policy.Ifindex == 0 && policy.Contains(packets.Selector)
}
