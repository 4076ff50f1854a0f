package supervisor

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// This file cures tunnels whose two ends have come to use different SAs.

const (
	// crossingLull goes before a rekey: the peer needs time to end its exchange, and a kernel tells the newest SA by whole seconds.
	crossingLull = 3 * time.Second
	// rekeyPatience allows for four retransmissions. Pluto itself would wait for a minute.
	rekeyPatience = 10 * time.Second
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
	if l.build.version.Before5() {
		option = "--rekey-ipsec"
	}
	rekey := func(name, why string) {
		l.Log.Warn(why, "connection", name)
		if err := l.whack(ctx, "--name", name, option, "--asynchronous"); err != nil {
			l.Log.Warn("pluto did not take the rekey", "connection", name, "error", err)
		}
		l.crossings.noteRekey(time.Now(), name, states)
	}
	l.renegotiate(ctx, l.crossings.unanswered(time.Now(), found, states))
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
	until time.Time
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
	w.rekeys[name] = awaitedRekey{now.Add(rekeyPatience), lastChild(name, states)}
}

func lastChild(name string, states []whack.State) (serial int) {
	for _, s := range states {
		if s.Name == name && len(s.SAs) > 0 {
			serial = max(serial, s.Serial)
		}
	}
	return serial
}

// unanswered gives the tunnels whose rekey pluto is still retransmitting, on an IKE SA under which nothing has arrived.
func (w *crossingWatch) unanswered(now time.Time, found state.Findings, states []whack.State) (peerings []state.Peering) {
	for name, rekey := range w.rekeys {
		if now.Before(rekey.until) {
			continue
		}
		delete(w.rekeys, name)
		ignored := slices.ContainsFunc(states, func(child whack.State) bool {
			return child.Name == name && len(child.SAs) > 0 && !found.Heard(child) && slices.ContainsFunc(states, func(s whack.State) bool {
				return s.Retransmitting && (s.Serial == child.Parent || s.Parent == child.Parent)
			})
		})
		if ignored && lastChild(name, states) == rekey.lastChild {
			peerings = append(peerings, found.Connections[name].Peers...)
		}
	}
	return peerings
}

// waiting reports whether a rekey is yet to be made or answered.
func (w *crossingWatch) waiting() bool {
	for _, at := range w.rekeyAt {
		if !at.IsZero() {
			return true
		}
	}
	return len(w.rekeys) > 0
}

func (l *life) whack(ctx context.Context, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, l.RequestTimeout)
	defer cancel()
	_, err := l.client.Whack(ctx, args...)
	return err
}
