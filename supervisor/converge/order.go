package converge

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// This file puts a plan's initiates in the order of danger.

// peersPatience is how long after the end of its pluto a tunnel should have its new SAs. A cloud gateway gives up 30 seconds after a
// liveness check that may come at once, and strongSwan from 6.0.1 on makes those over plain ESP whatever the traffic.
const peersPatience = 15 * time.Second

// A Turn says how an initiate shares pluto with the others.
type Turn struct {
	Rank Rank
	// Deadline is when the peer's patience must no longer be counted on. Behind counts the initiates that come after this one.
	Deadline time.Time
	Behind   int
	// NoUpdown is set if pluto runs no script for the connection, and so is done with each answer in a moment.
	NoUpdown bool
}

// A Rank is what is at stake. The lowest goes first.
type Rank int

// The ranks.
const (
	// Contacting bears INITIAL_CONTACT, and must be over before any other IKE SA with its peer begins.
	Contacting Rank = iota + 1
	// Stopped has no bridge, or one that is about to end. It waits for nothing.
	Stopped
	// Busy has a peer with traffic on some bridge. It takes its turn alone if it has a script, for as long as there is time.
	Busy
	// Idle has no packet to lose at its handover, and nobody would miss it if its peer gave up for a while. It overlaps with its like.
	Idle
)

// A danger is that of all tunnels with one peer.
type danger struct {
	rank Rank
	// since is when the oldest of its bridges began.
	since time.Time
	// asked is when it began to wait for an answer that will never come, or zero.
	asked time.Time
}

// compareQuestions puts the peer first that will give up first. One that has asked nothing has not begun to count.
func compareQuestions(a, b danger) int {
	if a.asked.IsZero() || b.asked.IsZero() {
		return b.asked.Compare(a.asked)
	}
	return a.asked.Compare(b.asked)
}

func dangerOfPeers(kept []state.Kept) map[netip.Addr]danger {
	peers := map[netip.Addr]danger{}
	for _, k := range kept {
		if !k.Bridged {
			continue
		}
		rank := Busy
		if k.Quiet {
			rank = Idle
		}
		last := peers[k.Peer]
		peers[k.Peer] = danger{rank: min(rank, cmp.Or(last.rank, rank)), since: sooner(last.since, k.Since), asked: k.Asked}
	}
	return peers
}

// orderInitiates puts one peer's connections back to back, since INITIAL_CONTACT costs the siblings.
// Those that may be what kills pluto go last, and one by one, so that the blame falls on the right one.
func (r *round) orderInitiates() {
	if len(r.initiates) == 0 {
		return
	}
	dangers := dangerOfPeers(r.facts.Kept)
	for _, i := range r.initiates {
		name := i.action.Name
		i.danger = dangers[i.action.Addr]
		isBridged := slices.ContainsFunc(r.kept[name], func(k state.Kept) bool { return k.Bridged })
		isUrgent := slices.ContainsFunc(r.kept[name], func(k state.Kept) bool { return k.Urgent })
		switch {
		case r.isInContact(name) && r.facts.Contacting[whack.Section(name)] && !r.hasContactingSibling(i):
			i.danger.rank = Contacting
		case !isBridged, r.isInContact(name), isUrgent && i.danger.rank != Idle, i.danger.rank == 0:
			i.danger.rank = Stopped
		case i.strikes > 0:
			i.danger.rank = Busy
		}
	}
	// A contact cuts off the other tunnels with its peer, so those follow it at once.
	contacted := map[netip.Addr]bool{}
	for _, i := range r.initiates {
		contacted[i.action.Addr] = contacted[i.action.Addr] || i.danger.rank == Contacting
	}
	place := func(i *initiate) Rank {
		if contacted[i.action.Addr] && i.danger.rank == Stopped {
			return Contacting
		}
		return i.danger.rank
	}
	// Bridges that began within the same second are as old as each other.
	slices.SortFunc(r.initiates, func(a, b *initiate) int {
		return cmp.Or(cmp.Compare(a.strikes, b.strikes), cmp.Compare(place(a), place(b)),
			compareQuestions(a.danger, b.danger), cmp.Compare(a.danger.since.Unix(), b.danger.since.Unix()),
			a.action.Addr.Compare(b.action.Addr), cmp.Compare(a.danger.rank, b.danger.rank), cmp.Compare(a.action.Name, b.action.Name))
	})
	r.plan.Actions = slices.Grow(r.plan.Actions, len(r.initiates))
	othersInDoubt := len(r.planner.Suspects(r.facts.Time)) > 0
	for at, i := range r.initiates {
		if i.strikes > 0 && othersInDoubt {
			r.postpone(r.planner.ladders[i.action.Name].attempts[i.action.step])
			continue
		}
		c, _ := r.facts.Loaded.Get(i.action.Name)
		i.action.Turn = Turn{
			Rank: i.danger.rank, Deadline: i.danger.since.Add(peersPatience), Behind: len(r.initiates) - 1 - at, NoUpdown: c.NoUpdown && i.strikes == 0,
		}
		r.plan.Actions = append(r.plan.Actions, i.action)
		othersInDoubt = true
	}
}

// hasContactingSibling reports whether another connection of the same section has that rank already. One IKE SA serves them all.
func (r *round) hasContactingSibling(i *initiate) bool {
	return slices.ContainsFunc(r.initiates, func(other *initiate) bool {
		return other.danger.rank == Contacting && whack.Section(other.action.Name) == whack.Section(i.action.Name)
	})
}
