package supervisor

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// This file cures tunnels whose two ends have come to use different SAs.

const (
	// crossingLull goes before a rekey: the peer needs time to end its exchange, and a kernel tells the newest SA by whole seconds.
	crossingLull = 3 * time.Second
	// Pluto would wait a minute for a rekey's answer. We wait for demoteAfter before we send on the tunnel's other SA,
	// and where there is none, for longer before we interrupt all of the peer's tunnels.
	demoteAfter      = 2 * time.Second
	renegotiateAfter = 10 * time.Second
)

// askAgain reports tunnels whose new SAs the peer ignores while it goes on using the old.
func (l *life) askAgain(peerings []state.Peering) {
	select {
	case l.ignored <- peerings:
	default: // the keeper will say so again
	}
}

// renegotiate replaces the IKE SAs with those peers. An initiate wouldn't do: pluto takes the connection for up.
func (l *life) renegotiate(ctx context.Context, peerings []state.Peering) {
	done := map[netip.Addr]bool{}
	for _, p := range peerings {
		if !done[p.Peer] {
			done[p.Peer] = true
			l.Log.Warn("the peer ignores the new SAs; negotiating again", "connection", p.Name, "peer", p.Peer.String())
			_ = l.whack(ctx, "--crash", p.Peer.String()) // if it doesn't help, the keeper will say so
		}
	}
}

// noteAbandoned is for an IKE_AUTH exchange that pluto has given up, as it does when the peer's crosses it and ends first.
// The peer may complete ours all the same, and then sends for good on an SA that we lack.
func (l *life) noteAbandoned(name string) {
	time.AfterFunc(crossingLull, func() {
		l.abandoned.add(name)
		l.resurvey.send()
	})
}

// uncross rekeys the connections that may have crossed, which gives both ends the same newest SA and loses nothing.
// A peer that doesn't answer has given up the IKE SA that we use.
func (l *life) uncross(ctx context.Context, found state.Findings, states []whack.State) {
	option := "--rekey-child"
	if l.build.Version.Before5() {
		option = "--rekey-ipsec"
	}
	rekey := func(name, why string) {
		l.Log.Warn(why, "connection", name)
		if err := l.whack(ctx, "--name", name, option, "--asynchronous"); err != nil {
			l.Log.Warn("pluto did not take the rekey", "connection", name, "error", err)
		}
		l.crossings.noteRekey(time.Now(), name, states)
	}
	demote, lost := l.crossings.unanswered(time.Now(), found, states)
	for _, child := range demote {
		l.Log.Warn("the peer doesn't answer the rekey; sending on the tunnel's other SA", "connection", child.Name)
		if err := l.keeper.Demote(child); err != nil {
			l.problem(health.ProblemKernel, err)
		}
	}
	if len(lost) > 0 {
		l.renegotiate(ctx, lost)
		return // the states are out of date
	}
	for name := range l.abandoned.take() {
		if o := found.Connections[name]; o != nil && len(o.Peers) > 0 {
			rekey(name, "the peer may be sending on an SA that pluto has given up; rekeying")
		}
	}
	for _, name := range l.crossings.due(time.Now(), found.Crossings) {
		rekey(name, "pluto may be sending on an SA that the peer has given up; rekeying")
	}
}

// A crossingWatch follows each crossing to its rekey, and each rekey to its answer.
type crossingWatch struct {
	// rekeyAt is zero for a crossing that has had its rekey.
	rekeyAt map[state.Crossing]time.Time
	rekeys  map[string]awaitedRekey
}

type awaitedRekey struct {
	began, due time.Time
	// lastChild is the connection's highest Child SA before the rekey.
	lastChild int
}

// due names the connections whose crossing has lasted for the lull, once for each crossing.
func (w *crossingWatch) due(now time.Time, crossings []state.Crossing) (names []string) {
	rekeyAt := map[state.Crossing]time.Time{}
	for _, c := range crossings {
		at, known := w.rekeyAt[c]
		if !known {
			at = now.Add(crossingLull)
		} else if !at.IsZero() && !now.Before(at) {
			names, at = append(names, c.Name), time.Time{}
		}
		rekeyAt[c] = at
	}
	w.rekeyAt = rekeyAt
	return names
}

func (w *crossingWatch) noteRekey(now time.Time, name string, states []whack.State) {
	if w.rekeys == nil {
		w.rekeys = map[string]awaitedRekey{}
	}
	w.rekeys[name] = awaitedRekey{now, now.Add(demoteAfter), lastChild(name, states)}
}

func lastChild(name string, states []whack.State) (serial int) {
	for _, s := range states {
		if s.Name == name && len(s.SAs) > 0 {
			serial = max(serial, s.Serial)
		}
	}
	return serial
}

// unanswered finds the Child SAs that have received nothing, and under whose IKE SA pluto is still retransmitting.
// They are to be demoted if their tunnel has another, and otherwise the tunnel is lost.
func (w *crossingWatch) unanswered(now time.Time, found state.Findings, states []whack.State) (demote []whack.State, lost []state.Peering) {
	for name, rekey := range w.rekeys {
		if now.Before(rekey.due) {
			continue
		}
		delete(w.rekeys, name)
		ignored, others := sortChildren(name, found, states)
		switch {
		case len(ignored) == 0 || lastChild(name, states) != rekey.lastChild:
		case len(others) > 0:
			demote = append(demote, ignored...)
		case now.Sub(rekey.began) < renegotiateAfter:
			rekey.due = rekey.began.Add(renegotiateAfter)
			w.rekeys[name] = rekey
		default:
			lost = append(lost, found.Connections[name].Peers...)
		}
	}
	return demote, lost
}

func sortChildren(name string, found state.Findings, states []whack.State) (ignored, others []whack.State) {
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

// next is when a rekey is to be made or looked after, or zero.
func (w *crossingWatch) next() (at time.Time) {
	for _, due := range w.rekeyAt {
		at = sooner(at, due)
	}
	for _, rekey := range w.rekeys {
		at = sooner(at, rekey.due)
	}
	return at
}

// sooner takes the zero time for never.
func sooner(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func (l *life) whack(ctx context.Context, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, l.RequestTimeout)
	defer cancel()
	_, err := l.client.Whack(ctx, args...)
	return err
}
