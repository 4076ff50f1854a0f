package session

import (
	"context"
	"net/netip"
	"time"

	"pluto-supervisor/supervisor/converge"
)

// A pacer does the waiting that the pace of initiates asks for.
type pacer struct {
	converge.Pace
	// added has the peers of new SAs.
	added <-chan netip.Addr
}

// takeNews enters the SAs that have come, and waits for none.
func (p *pacer) takeNews() {
	for len(p.added) > 0 {
		p.Landed(<-p.added, time.Now())
	}
}

// awaitTurn comes before an initiate.
func (p *pacer) awaitTurn(ctx context.Context, turn converge.Turn) {
	for ctx.Err() == nil {
		p.takeNews()
		left := p.Wait(turn, time.Now())
		if left == 0 {
			return
		}
		select {
		case peer := <-p.added:
			p.Landed(peer, time.Now())
		case <-time.After(left):
		case <-ctx.Done():
		}
	}
}

// awaitSA returns when the exchange that we have just begun has brought its SAs, or seems to have no peer.
// It reports whether the next may begin, without a look at pluto's states.
func (p *pacer) awaitSA(ctx context.Context, peer netip.Addr) bool {
	for timeout := time.After(p.Patience()); ; {
		select {
		case dst := <-p.added:
			if p.Landed(dst, time.Now()); dst == peer {
				return true
			}
		case <-timeout:
			return p.Missed()
		case <-ctx.Done():
			return false
		}
	}
}
