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
	// sincePoll has those whose SAs the last poll may not have seen.
	sincePoll map[netip.Addr]bool
}

// beforePoll comes before the kernel is read.
func (p *pacer) beforePoll() {
	p.takeNews()
	p.sincePoll = nil
}

// enter takes in a new SA towards a peer.
func (p *pacer) enter(peer netip.Addr) {
	if p.sincePoll == nil {
		p.sincePoll = map[netip.Addr]bool{}
	}
	p.sincePoll[peer] = true
	p.Landed(peer, time.Now())
}

// takeNews enters the SAs that have come, and waits for none.
func (p *pacer) takeNews() {
	for len(p.added) > 0 {
		p.enter(<-p.added)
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
			p.enter(peer)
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
			p.enter(dst)
			if dst == peer {
				return true
			}
		case <-timeout:
			return p.Missed()
		case <-ctx.Done():
			return false
		}
	}
}
