package kernel

import (
	"slices"

	"pluto-supervisor/internal/xfrm"
)

// After is the view once the kernel has taken a whole plan. It spares a pass over all tunnels a second dump,
// and knows nothing of what others have done meanwhile. Their changes bring events, and those bring the next pass.
func (v *View) After(p Plan, snap *Snapshot) *View {
	if len(p) == 0 {
		return v
	}
	return NewView(p.edit(v.dump), snap)
}

func (p Plan) edit(dump xfrm.Dump) xfrm.Dump {
	e := edits{policies: map[xfrm.Key]*xfrm.Policy{}, sas: map[xfrm.SAID]*xfrm.Lifetime{}}
	for _, sequence := range p {
		for _, c := range sequence {
			c.enter(&e)
		}
	}

	after := xfrm.Dump{Policies: make([]xfrm.Policy, 0, len(dump.Policies)+len(e.put)), SAs: slices.Clone(dump.SAs)}
	for _, policy := range dump.Policies {
		if _, edited := e.policies[policy.Key]; !edited {
			after.Policies = append(after.Policies, policy)
		}
	}
	for _, policy := range e.put {
		if e.policies[policy.Key] == policy {
			after.Policies = append(after.Policies, *policy)
		}
	}
	for i, sa := range after.SAs {
		if lifetime := e.sas[sa.SAID]; lifetime != nil {
			after.SAs[i].Lifetime = *lifetime
		}
	}
	after.SAs = slices.DeleteFunc(after.SAs, func(sa xfrm.SA) bool {
		lifetime, edited := e.sas[sa.SAID]
		return edited && lifetime == nil
	})
	return after
}

// edits has the last that a plan does to each object. Nil stands for a deletion.
type edits struct {
	policies map[xfrm.Key]*xfrm.Policy
	sas      map[xfrm.SAID]*xfrm.Lifetime
	// put is in the plan's order.
	put []*xfrm.Policy
}

func (c Put) enter(e *edits) {
	e.policies[c.Key], e.put = &c.Policy, append(e.put, &c.Policy)
}

func (c DeletePolicy) enter(e *edits)    { e.policies[c.Key] = nil }
func (c DeleteStale) enter(e *edits)     { e.policies[c.Key] = nil }
func (c deleteUnchanged) enter(e *edits) { e.policies[c.Key] = nil }
func (c DeleteSA) enter(e *edits)        { e.sas[c.SAID] = nil }

func (c LimitSA) enter(e *edits) {
	if earlier, edited := e.sas[c.SAID]; !edited || earlier != nil {
		e.sas[c.SAID] = &c.Lifetime
	}
}
