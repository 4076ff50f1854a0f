package converge

import (
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
)

// This file is for tunnels whose two ends have come to use different SAs, as when both initiate at once.
// A rekey gives both the same newest SA and loses nothing. A peer that doesn't answer that has given up the IKE SA which we use.

const (
	// crossingLull goes before a rekey: the peer needs time to end its exchange, and a kernel tells the newest SA by whole seconds.
	crossingLull = 3 * time.Second
	// Pluto would wait a minute for a rekey's answer. We wait for demoteAfter before we send on the tunnel's other SA,
	// and where there is none, for longer before we interrupt all of the peer's tunnels.
	demoteAfter      = 2 * time.Second
	renegotiateAfter = 10 * time.Second
	// givenUpVariant is that of the rekey after pluto has given up an exchange. Those of other crossings are their IKE SA's serial.
	givenUpVariant = -1
)

// An awaitedRekey is our last one of a connection, until it is known to have worked or has been dealt with.
type awaitedRekey struct {
	began time.Time
	// lastChild is the connection's highest Child SA before the rekey.
	lastChild int
	repair    bool
}

func (r *round) planCrossings(s subject) {
	name := s.entry.Name
	rekey := func(key step, a *attempt) {
		a.once = true
		r.take(s, key, a, Action{})
	}
	// A crossing with the initiate of a recovery is a part of that recovery.
	ours := s.ladder.attempts[step{op: status.ActionInitiate}]
	repair := ours == nil || ours.repair || r.now.Sub(ours.tried) > time.Minute

	// The peer may complete an exchange that pluto has given up, and then sends for good on an SA that we lack.
	key := step{op: status.ActionRekey, variant: givenUpVariant}
	if at, givenUp := r.facts.News.GivenUp[name]; givenUp && r.isNew {
		delete(s.ladder.attempts, key)
		s.ladder.begin(key, cause{"the peer may be sending on an SA that pluto has given up", repair}, at.Add(crossingLull))
	}
	if a := s.ladder.opened(key); a != nil && a.tries == 0 && (r.now.Before(a.due) || r.isUp(name, netip.Addr{})) {
		rekey(key, a)
	}
	for _, crossing := range r.facts.Found.Crossings {
		if crossing.Name == name {
			key.variant = crossing.Parent
			rekey(key, s.ladder.begin(key, cause{"pluto may be sending on an SA that the peer has given up", repair}, r.now.Add(crossingLull)))
		}
	}
	r.planUnansweredRekey(s)
}

// planUnansweredRekey finds the Child SAs that have received nothing, and under whose IKE SA pluto is still retransmitting.
// They are demoted if their tunnel has another, and otherwise the tunnel is negotiated again.
func (r *round) planUnansweredRekey(s subject) {
	name, awaited := s.entry.Name, s.ladder.rekey
	if awaited.began.IsZero() {
		return
	}
	if lookAt := awaited.began.Add(demoteAfter); r.facts.Time.Before(lookAt) {
		r.plan.Next = sooner(r.plan.Next, lookAt)
		return
	}
	why := cause{"the peer doesn't answer the rekey", awaited.repair}
	ignored, others := sortChildren(name, r.facts.Found, r.facts.States)
	renegotiateAt := awaited.began.Add(renegotiateAfter)
	switch {
	case len(ignored) == 0 || lastChild(name, r.facts.States) != awaited.lastChild:
		s.ladder.rekey = awaitedRekey{}
	case len(others) > 0:
		for _, child := range ignored {
			key := step{op: status.ActionDemote, variant: child.Serial}
			r.take(s, key, s.ladder.begin(key, why, r.now), Action{Child: child})
		}
	case r.facts.Time.Before(renegotiateAt):
		r.plan.Next = sooner(r.plan.Next, renegotiateAt)
	default:
		key := step{op: status.ActionRenegotiate, addr: ignored[0].SAs[0].Dst, variant: ignored[0].Serial}
		r.take(s, key, s.ladder.begin(key, why, r.now), Action{Addr: key.addr})
	}
}

// planIgnored negotiates again with peers that stay on a kept tunnel's SAs. An initiate wouldn't do: pluto takes the connection for up.
// The keeper, which watches the packets, says when, and so there is no record here.
func (r *round) planIgnored() {
	if !r.isNew {
		return
	}
	for _, p := range r.facts.News.Ignored {
		planned := func(a Action) bool { return a.Op == status.ActionRenegotiate && a.Addr == p.Peer }
		if !slices.ContainsFunc(r.plan.Actions, planned) {
			r.plan.Actions = append(r.plan.Actions, Action{Op: status.ActionRenegotiate, Name: p.Name, Addr: p.Peer, Reason: "the peer ignores the new SAs"})
		}
	}
}

func lastChild(name string, states []whack.State) (serial int) {
	for _, s := range states {
		if s.Name == name && len(s.SAs) > 0 {
			serial = max(serial, s.Serial)
		}
	}
	return serial
}

func sortChildren(name string, found bridge.Findings, states []whack.State) (ignored, others []whack.State) {
	for _, child := range states {
		retransmitting := func(s whack.State) bool {
			return s.Retransmitting && (s.Serial == child.Parent || s.Parent == child.Parent)
		}
		switch {
		case child.Name != name || len(child.SAs) == 0:
		case !found.Heard(child) && slices.ContainsFunc(states, retransmitting):
			ignored = append(ignored, child)
		default:
			others = append(others, child)
		}
	}
	return ignored, others
}
