package converge

import (
	"maps"
	"slices"

	"pluto-supervisor/internal/whack"
)

// A Handover is how a running pluto gets rid of the definitions that an edit has ended.
type Handover struct {
	// Ending are the sections to delete. Told are those of them that are taken down first, which tells their peers.
	Ending, Told []string
	// Bridged has the connections whose SAs stay in use. Their peers must hear of no delete.
	Bridged map[string]bool
	// Siblings are those of them that are not edited. Their IKE SA is one that pluto deletes along with an edited connection.
	Siblings []string
	// Interrupted has all the connections whose traffic is to go on, and whose tunnel or trap pluto will remove.
	Interrupted []whack.Connection
}

// PlanHandover asks successorOf whether a removed section's traffic goes on under another name.
func PlanHandover(edit Edit, facts Facts, successorOf func(whack.Connection) string) Handover {
	h := Handover{Bridged: map[string]bool{}}
	edited, knownToPeer := edit.Sections(), map[string]bool{}
	for _, st := range facts.States {
		knownToPeer[whack.Section(st.Name)] = true
	}
	for _, section := range slices.Sorted(maps.Keys(edited)) {
		connections := facts.Loaded.MadeOf(section)
		if len(connections) == 0 {
			continue
		}
		_, removed := slices.BinarySearch(edit.Removed, section)
		carried := false
		for _, c := range connections {
			goesOn := !removed || successorOf(c) != ""
			observed := facts.Found.Connections[c.Name]
			up := observed != nil && len(observed.Peers) > 0
			if goesOn && (up || c.Routed) {
				h.Interrupted = append(h.Interrupted, c)
			}
			// A peer that we can't call would stay on the old SAs until they end. If it is told, it calls again.
			if goesOn && up && !c.Leases && !c.Opportunistic && !observed.BehindNAT {
				h.Bridged[c.Name], carried = true, true
			}
			knownToPeer[section] = knownToPeer[section] || up
		}
		h.Ending = append(h.Ending, section)
		if knownToPeer[section] && !carried {
			h.Told = append(h.Told, section)
		}
	}
	h.addSiblings(edited, facts)
	return h
}

// addSiblings leaves out IKEv1, whose Child SAs outlive their IKE SA.
func (h *Handover) addSiblings(edited map[string]bool, facts Facts) {
	ending := map[int]bool{}
	for _, st := range facts.States {
		if st.IsIKE() && edited[whack.Section(st.Name)] {
			ending[st.Serial] = true
		}
	}
	for _, st := range facts.States {
		if st.IsIKEv2Child() && ending[st.Parent] && !edited[whack.Section(st.Name)] && !h.Bridged[st.Name] {
			c, _ := facts.Loaded.Get(st.Name)
			h.Bridged[st.Name] = true
			h.Siblings, h.Interrupted = append(h.Siblings, st.Name), append(h.Interrupted, c)
		}
	}
}
