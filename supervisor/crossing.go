package supervisor

import (
	"context"
	"net/netip"
	"time"

	"pluto-supervisor/state"
)

// This file cures tunnels whose two ends have come to use different SAs.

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
	// The peer needs time to do that, and its kernel tells the newest SA by whole seconds.
	time.AfterFunc(3*time.Second, func() {
		l.abandoned.add(name)
		l.resurvey.send()
	})
}

// uncross rekeys those of the connections that are up, which gives both ends the same newest SA and loses nothing.
func (l *life) uncross(ctx context.Context, found state.Findings) {
	option := "--rekey-child"
	if l.build.version.Before5() {
		option = "--rekey-ipsec"
	}
	for name := range l.abandoned.take() {
		if o := found.Connections[name]; o != nil && len(o.Peers) > 0 {
			l.Log.Warn("the peer may be sending on an SA that pluto has given up; rekeying", "connection", name)
			if err := l.whack(ctx, "--name", name, option, "--asynchronous"); err != nil {
				l.Log.Warn("pluto did not take the rekey", "connection", name, "error", err)
			}
		}
	}
}

func (l *life) whack(ctx context.Context, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, l.RequestTimeout)
	defer cancel()
	_, err := l.client.Whack(ctx, args...)
	return err
}
