package converge

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
)

// This file follows a peer that is a name to its new address. Pluto keeps the first address that the name has given it.
// Libreswan 4 looks again in some cases after a liveness check has failed, and Libreswan 5 never does.
//
// A name that has changed is no reason by itself, since the old address may serve on. So the peer must also have no SA with us,
// or leave pluto's requests unanswered while its SAs receive nothing.

const (
	// silentAfter is how long a peer may say nothing when it is spoken to. Pluto has asked it five times by then.
	silentAfter = 10 * time.Second
	// movedVariant is that of the steps which follow a move. No other variant of a load or a rekey is below -1.
	movedVariant = -2
)

// A NamedPeer is a name, and the address that pluto has for it.
type NamedPeer struct {
	Name string
	Addr netip.Addr
}

// namedPeerOf reports false if the connection's peer is no name, or pluto is still looking for its first address.
func namedPeerOf(e intent.Entry, c whack.Connection) (peer NamedPeer, named bool) {
	if !c.Remote.Host.IsValid() || c.Unoriented || c.Shunt {
		return NamedPeer{}, false
	}
	peer = NamedPeer{c.Remote.Name, c.Remote.Host}
	// Pluto lists no name that it has from whack. If both ends are names, the peer's is taken to be the second.
	if left, right := libreswan.Args(e.Args).Hosts(); peer.Name == "" && left != peer.Addr.String() && right != peer.Addr.String() {
		if whack.IsHostName(right) {
			peer.Name = right
		} else if whack.IsHostName(left) {
			peer.Name = left
		}
	}
	return peer, peer.Name != ""
}

// A contact is what one poll shows of all the connections with a named peer.
type contact struct {
	established, retransmitting bool
	received, sent              uint64
	// sender is one of them that has an SA which has sent.
	sender string
}

// A peerWatch is how the contact with a named peer has gone.
type peerWatch struct {
	contact
	// heard is when its SAs were last seen to have received. Since then they have sent if spokenTo is set,
	// and pluto has been retransmitting from askedAt on.
	heard, askedAt time.Time
	spokenTo       bool
}

func (w peerWatch) after(c contact, now time.Time) peerWatch {
	if w.heard.IsZero() || c.received != w.received || c.established != w.established {
		return peerWatch{contact: c, heard: now}
	}
	w.spokenTo = w.spokenTo || c.sent != w.sent
	if !c.retransmitting {
		w.askedAt = time.Time{}
	} else if w.askedAt.IsZero() {
		w.askedAt = now
	}
	w.contact = c
	return w
}

// isGone reports whether there is nothing to lose at the peer's address.
func (w peerWatch) isGone(now time.Time) bool {
	return !w.established || !w.askedAt.IsZero() && now.Sub(w.askedAt) >= silentAfter
}

// isSilent reports whether the peer may be gone. Its traffic may also just be one-way.
func (w peerWatch) isSilent(now time.Time) bool {
	return w.retransmitting || w.spokenTo && now.Sub(w.heard) >= silentAfter
}

// watchNamedPeers comes before the connections are planned. It asks for the names of the peers that are in doubt.
func (r *round) watchNamedPeers() {
	if !r.options.Repair || r.intent.Unread {
		return
	}
	if r.isNew {
		watches := map[NamedPeer]peerWatch{}
		for peer, c := range r.contacts() {
			watches[peer] = r.planner.namedPeers[peer].after(c, r.facts.Time)
		}
		r.planner.namedPeers = watches
	}
	for peer, w := range r.planner.namedPeers {
		if w.isGone(r.facts.Time) || w.isSilent(r.facts.Time) {
			r.plan.Lookups = append(r.plan.Lookups, peer)
		}
	}
}

func (r *round) contacts() map[NamedPeer]contact {
	retransmitting := map[int]bool{}
	for _, s := range r.facts.States {
		retransmitting[s.Serial] = s.Retransmitting
	}
	contacts := map[NamedPeer]contact{}
	for _, e := range r.intent.Entries {
		conn, _ := r.facts.Loaded.Get(e.Name)
		peer, named := namedPeerOf(e, conn)
		if !named {
			continue
		}
		c := contacts[peer]
		for _, s := range r.states[conn.Name] {
			c.established = c.established || s.Settled()
			c.retransmitting = c.retransmitting || s.Retransmitting || retransmitting[s.Parent]
		}
		if o := r.facts.Found.Connections[conn.Name]; o != nil {
			for _, u := range o.Usage {
				if u.Inbound {
					c.received += u.Bytes
				} else if u.Bytes > 0 {
					c.sent, c.sender = c.sent+u.Bytes, conn.Name
				}
			}
		}
		contacts[peer] = c
	}
	return contacts
}

// planMove reports whether the connection is to be defined anew in this round, which makes all else for it needless.
func (r *round) planMove(s subject) (moves bool) {
	if len(r.facts.Lookups) == 0 {
		return false
	}
	peer, _ := namedPeerOf(s.entry, s.conn)
	w, watched := r.planner.namedPeers[peer]
	found := r.facts.Lookups[peer]
	if !watched || len(found) == 0 || slices.Contains(found, peer.Addr) || slices.Contains(found, s.conn.Local.Host) {
		return false
	}
	moved := fmt.Sprintf("the peer %s has moved from %v to %v", peer.Name, peer.Addr, found[0])
	before := len(r.plan.Actions)
	switch {
	case w.isGone(r.facts.Time):
		key := step{op: status.ActionLoad, variant: movedVariant}
		r.take(s, key, s.ladder.begin(key, cause{moved, true}, r.now), Action{Addr: peer.Addr, MovedTo: found, restarts: s.entry.WantsUp()})
		return len(r.plan.Actions) > before
	case !w.askedAt.IsZero():
		r.plan.Next = sooner(r.plan.Next, w.askedAt.Add(silentAfter))
	case w.isSilent(r.facts.Time) && !w.retransmitting && w.sender == s.entry.Name:
		// Without liveness checks pluto would ask nothing for hours. A peer that is still there loses nothing by a rekey.
		key := step{op: status.ActionRekey, variant: movedVariant}
		r.take(s, key, s.ladder.begin(key, cause{moved + ", and its tunnel sends and receives nothing in return", true}, r.now), Action{})
	}
	return false
}

// ConfirmMove returns the load that follows a peer, or a restart in its place if this pluto can't take that, for the given reason.
func (p *Planner) ConfirmMove(load Action, obstacle string, now time.Time) (Action, error) {
	if obstacle == "" {
		return load, nil
	}
	// If Libreswan's resolver disagrees with ours, the next pluto will seem to need a restart too.
	if now.Before(p.options.LastRestart.Add(restartInterval)) {
		return Action{}, errors.New("that needs a new pluto, and a repair has restarted the last one only minutes ago")
	}
	return Action{Op: status.ActionRestart, Name: load.Name, Repair: true, Reason: load.Reason + ", and " + obstacle, Cause: status.CausePeerMoved}, nil
}
