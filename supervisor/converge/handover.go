package converge

import (
	"maps"
	"slices"

	"pluto-supervisor/internal/whack"
)

// A Handover is how a running pluto gets rid of the definitions that an edit has ended.
type Handover struct {
	// Ending are the sections to delete. Like Told, they are sorted.
	Ending []string
	// Told are those of them whose delete is to tell their peers. A peer that calls again at once then finds no old definition,
	// where it would get a tunnel that ends a moment later without its knowledge.
	Told []string
	// TakenDown are those whose peers are told by a down instead, because a delete would take along another section's IKE SA.
	TakenDown []string
	// Bridged has the connections whose SAs stay in use. Their peers must hear of no delete.
	Bridged map[string]bool
	// Siblings are those of them that are not edited. Their IKE SA is one that pluto deletes along with an edited connection.
	Siblings []string
	// Interrupted has all the connections whose traffic is to go on, and whose tunnel or trap pluto will remove.
	Interrupted []whack.Connection
}

// IsEstablished reports whether the poll has found a tunnel of the connection with some peer.
func (f Facts) IsEstablished(c whack.Connection) bool {
	observed := f.Found.Connections[c.Name]
	return observed != nil && len(observed.Peers) > 0
}

// PlanHandover asks successorOf whether a removed section's traffic goes on under another name.
func PlanHandover(edit Edit, facts Facts, successorOf func(whack.Connection) string) Handover {
	h := Handover{Bridged: map[string]bool{}}
	edited, knownToPeer, sharing := edit.Sections(), map[string]bool{}, sectionsSharingAnIKESA(facts.States)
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
			up := facts.IsEstablished(c)
			if goesOn && (up || c.Routed) {
				h.Interrupted = append(h.Interrupted, c)
			}
			// A peer that we can't call would stay on the old SAs until they end. If it is told, it calls again.
			if goesOn && up && !c.Leases && !c.Opportunistic && !facts.Found.Connections[c.Name].BehindNAT {
				h.Bridged[c.Name], carried = true, true
			}
			knownToPeer[section] = knownToPeer[section] || up
		}
		h.Ending = append(h.Ending, section)
		if !knownToPeer[section] || carried {
			continue
		}
		if sharing[section] {
			h.TakenDown = append(h.TakenDown, section)
		} else {
			h.Told = append(h.Told, section)
		}
	}
	h.addSiblings(edited, facts)
	return h
}

// sectionsSharingAnIKESA also has those with a Child SA whose IKE SA is not listed.
func sectionsSharingAnIKESA(states []whack.State) map[string]bool {
	owners, sharing := map[int]string{}, map[string]bool{}
	for _, st := range states {
		if st.IsIKE() {
			owners[st.Serial] = whack.Section(st.Name)
		}
	}
	for _, st := range states {
		if section, owner := whack.Section(st.Name), owners[st.Parent]; len(st.SAs) > 0 && section != owner {
			sharing[section], sharing[owner] = true, true
		}
	}
	return sharing
}

// PrepareRestart is for a pluto that ends once it has told the peers. What a delete removed would be missing until the next one has loaded
// the section. Guards stand in for most traps, but nothing does for routes or the trap of a connection that fails open, so those get a down.
// That may remove routes too, so their owners get none unless a peer has a tunnel to be told of.
func (h *Handover) PrepareRestart(routeOwners []string, facts Facts) {
	has := func(section string, matches func(whack.Connection) bool) bool {
		return slices.ContainsFunc(facts.Loaded.MadeOf(section), matches)
	}
	ownsRoutes := func(c whack.Connection) bool { return slices.Contains(routeOwners, c.Name) }
	mustStay := func(c whack.Connection) bool { return ownsRoutes(c) || c.Opportunistic || c.FailsOpen && c.Routed }
	var told []string
	for _, section := range h.Told {
		if has(section, mustStay) {
			h.TakenDown = append(h.TakenDown, section)
		} else {
			told = append(told, section)
		}
	}
	h.Told = told
	h.TakenDown = slices.DeleteFunc(h.TakenDown, func(section string) bool { return has(section, ownsRoutes) && !has(section, facts.IsEstablished) })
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
