package kernel

import (
	"slices"

	"pluto-supervisor/internal/xfrm"
)

// An Effect is what an outbound policy does to its packets.
type Effect int

// The effects. A policy that lacks its SA blocks, as a trap does until pluto has negotiated.
const (
	Protects Effect = iota
	Blocks
	Passes
)

// A Rule is an outbound policy, whoever's it is, as far as the fate of packets depends on it.
type Rule struct {
	xfrm.Key
	Priority uint32
	Effect   Effect
	// Name is the connection whose selector it has, if any.
	Name string
}

// Outranks reports whether the kernel takes r where o applies too. Among equals, bridges are put first.
func (r Rule) Outranks(o Rule) bool {
	return r.Priority < o.Priority || r.Priority == o.Priority && r.User == BridgeUser
}

func RulesOf(v *View, snap *Snapshot) (rules []Rule) {
	served := make(map[Flow]bool, len(v.SAs))
	for _, sa := range v.SAs {
		served[FlowOf(sa)] = true
	}
	for _, p := range v.Policies {
		if p.Dir != xfrm.Out {
			continue
		}
		rule := Rule{Key: p.Key, Priority: p.Priority, Effect: Blocks, Name: snap.Selectors[WithUser(p.Key, 0)].Name}
		switch {
		case !IsProtective(p):
			rule.Effect = Passes
		case !p.Block && !p.Unserved && !slices.ContainsFunc(FlowsOf(p), func(f Flow) bool { return !served[f] }):
			rule.Effect = Protects
		}
		rules = append(rules, rule)
	}
	return rules
}
