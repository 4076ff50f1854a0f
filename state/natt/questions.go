package natt

import (
	"maps"
	"net/netip"
	"time"
)

// This file finds out which peers are about to give up. A keepalive keeps a peer from asking, but can't take back a question that it has sent:
// that peer ends its tunnels when its retransmissions run out, unless they have been negotiated again by then.

// A Tap has the senders of requests on IKE SAs, since it was last asked.
type Tap interface {
	Senders() []netip.Addr
	Close()
}

// Questions knows since when each peer of a bridge has been waiting for an answer. It is for one goroutine at a time. A nil one hears nothing.
//
// Anybody can forge a question, so it must decide no more than whose turn comes first.
type Questions struct {
	// Open returns nil if we may not listen. It is then not tried again for the same recovery.
	Open func() Tap

	tap Tap
	// first is nil while we have no reason to listen.
	first map[netip.Addr]time.Time
}

// Hear takes in the questions of the peers that have bridges, and forgets all others.
// It listens only while there are several, since with one there is no order to choose.
func (q *Questions) Hear(bridged map[netip.Addr]bool, now time.Time) {
	if q == nil {
		return
	}
	if len(bridged) < 2 {
		if q.tap != nil {
			q.tap.Close()
		}
		q.tap, q.first = nil, nil
		return
	}
	if q.first == nil {
		q.tap, q.first = q.Open(), map[netip.Addr]time.Time{}
	}
	if q.tap == nil {
		return
	}
	maps.DeleteFunc(q.first, func(peer netip.Addr, _ time.Time) bool { return !bridged[peer] })
	for _, peer := range q.tap.Senders() {
		if bridged[peer] && q.first[peer].IsZero() {
			q.first[peer] = now
		}
	}
}

// First is when the peer was first heard to ask, or zero.
func (q *Questions) First(peer netip.Addr) time.Time {
	if q == nil {
		return time.Time{}
	}
	return q.first[peer]
}
