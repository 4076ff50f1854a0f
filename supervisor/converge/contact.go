package converge

import (
	"maps"
	"slices"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/state/kernel"
)

// This file ends at the peer what we have abandoned there, where that does harm. The IKE keys have gone, so no DELETE can be sent.
//
// INITIAL_CONTACT has the peer drop all IKE SAs between the two identities, whichever connections they serve, and those have no SAs
// until their own exchange is over. If the peer then refuses the Child SA, the bridge is lost too. So it is never the first try.
// It comes once new SAs have shown that the definition works and the peer stays on the old, or once the peer has refused a second IKE SA.

// Namesakes lists the connections whose SAs a peer drops when it gets INITIAL_CONTACT for this one, and so this one too.
func (f Facts) Namesakes(name string) (namesakes []whack.Connection) {
	c, _ := f.Loaded.Get(name)
	for _, other := range f.Loaded.Connections {
		samePeer := other.PeerID == c.PeerID
		if other.PeerID == "" || c.PeerID == "" {
			samePeer = other.Remote.Host == c.Remote.Host
		}
		if samePeer && other.OwnID == c.OwnID && IsCallable(other) {
			namesakes = append(namesakes, other)
		}
	}
	return namesakes
}

// IsCallable reports whether a connection has one peer, which an initiate reaches.
func IsCallable(c whack.Connection) bool {
	return c.Parsed && !c.Unoriented && !c.Instance && !c.Template() && !c.Shunt && !c.Leases && !c.Opportunistic && !c.Group
}

// PlanRenewal is how pluto lets go of a section and of those connections' SAs under traffic. It takes in all connections that have SAs
// under the same IKE SAs. Their sections all end, to be loaded again: whatever else drops an IKE SA, Libreswan 5 tells the peer of it.
func (f Facts) PlanRenewal(section string, connections []whack.Connection) Handover {
	names, parents := map[string]bool{}, map[int]bool{}
	for _, c := range connections {
		names[c.Name] = true
	}
	hasStates := map[string]bool{}
	for _, st := range f.States {
		if hasStates[st.Name] = true; names[st.Name] {
			parents[st.Serial], parents[st.Parent] = true, true
		}
	}
	delete(parents, 0) // an IKE SA has no parent, and a Child SA that waits has no number
	for _, st := range f.States {
		names[st.Name] = names[st.Name] || parents[st.Serial] || parents[st.Parent]
	}

	ending := map[string]bool{section: true}
	for _, c := range f.Loaded.Connections {
		if IsCallable(c) && names[c.Name] && hasStates[c.Name] {
			ending[whack.Section(c.Name)] = true
		}
	}
	h := Handover{Ending: slices.Sorted(maps.Keys(ending)), Bridged: map[string]bool{}}
	for _, c := range f.Loaded.Connections {
		if !IsCallable(c) || !ending[whack.Section(c.Name)] {
			continue
		}
		h.Bridged[c.Name] = true
		if c.Routed || f.Found.Connections[c.Name] != nil {
			h.Interrupted = append(h.Interrupted, c)
		}
	}
	return h
}

// planContacts plans one at most, since each outdates the facts. What is kept remembers that it was made, so there is no record here.
func (r *round) planContacts() {
	if !r.isNew || r.intent.Deaf {
		return
	}
	for _, k := range r.facts.Kept {
		reason := ""
		switch {
		case k.Contact == kernel.ContactDue:
			reason = "the peer may prefer the old SAs, which it still has"
		case k.Contact == 0 && k.Bridged && k.Claimed && r.facts.News.Refused[k.Name] && !r.isUp(k.Name, k.Peer):
			reason = "the peer refuses a new IKE SA, perhaps for still having the old one"
		default:
			continue
		}
		r.plan.Actions = append(r.plan.Actions, Action{Op: status.ActionContact, Name: k.Name, Addr: k.Peer, Reason: reason})
		return
	}
	for _, section := range slices.Sorted(maps.Keys(r.facts.Contacting)) {
		for _, c := range r.facts.Loaded.MadeOf(section) {
			if len(r.kept[c.Name]) == 0 && r.countIKESAs(r.facts.Namesakes(c.Name)) > 1 {
				const reason = "its next INITIAL_CONTACT would end the peer's other IKE SAs"
				r.plan.Actions = append(r.plan.Actions, Action{Op: status.ActionContact, Name: c.Name, Addr: c.Remote.Host, Reason: reason, Withdraws: true})
				return
			}
		}
	}
}

// countIKESAs counts the connections that own one, since a single connection has two for a moment in each rekey.
func (r *round) countIKESAs(connections []whack.Connection) (n int) {
	for _, c := range connections {
		if slices.ContainsFunc(r.states[c.Name], whack.State.IsIKE) {
			n++
		}
	}
	return n
}

// isInContact reports whether the peer is about to drop the SAs that a connection's bridge sends on.
func (r *round) isInContact(name string) bool {
	return slices.ContainsFunc(r.kept[name], func(k state.Kept) bool { return k.Contact == kernel.ContactMade })
}
