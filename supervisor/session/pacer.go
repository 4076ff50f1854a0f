package session

import (
	"context"
	"net/netip"
	"time"

	"pluto-supervisor/internal/whack"
)

const (
	// mostPace is how long an exchange gets before we take its peer for absent, and leastPace what that shrinks to if many are.
	mostPace  = time.Second
	leastPace = 5 * time.Millisecond
	// longestYield is how long we wait for exchanges whose peers have answered before.
	longestYield = 3 * time.Second
)

// A pacer keeps pluto free for the one exchange that is under way.
//
// A peer sends on the new SA from the moment it answers, and all of that is lost until pluto has read the answer.
// Pluto runs updown scripts on its event loop, so with two things in hand it loses a script's time, and with a
// hundred the time of a hundred. Bridged tunnels lose nothing by waiting, so those with traffic take turns.
type pacer struct {
	// added has the peers of new SAs.
	added  <-chan netip.Addr
	misses int
	since  map[exchange]time.Time
	// yielding is since when we have been waiting for others.
	yielding time.Time
	window   window
}

type exchange struct {
	serial int
	phase  string
}

func (p *pacer) patience() time.Duration { return max(mostPace>>min(p.misses, 10), leastPace) }

// begin comes before an initiate. An SA that came too late for its await shows that there are peers worth waiting for.
func (p *pacer) begin() {
	for len(p.added) > 0 {
		p.noteAdded(<-p.added)
	}
}

func (p *pacer) noteAdded(peer netip.Addr) {
	p.misses = 0
	p.window.land(peer)
}

// await returns when the exchange that we have just begun has brought its SAs, or seems to have no peer.
// It reports false if only pluto's states can tell whether the next may begin. After a few absent peers that isn't worth a listing each.
func (p *pacer) await(ctx context.Context, peer netip.Addr) bool {
	const doubted = 2
	for timeout := time.After(p.patience()); ; {
		select {
		case dst := <-p.added:
			if p.noteAdded(dst); dst == peer {
				return true
			}
		case <-timeout:
			p.misses++
			return p.misses > doubted
		case <-ctx.Done():
			return false
		}
	}
}

// underWay reports whether some exchange has moved of late, whoever began it.
func (p *pacer) underWay(now time.Time, states []whack.State) bool {
	since, moving := map[exchange]time.Time{}, false
	for _, s := range states {
		if s.Settled() || s.Phase == "" {
			continue
		}
		key := exchange{s.Serial, s.Phase}
		began, seen := p.since[key]
		if !seen {
			began = now
		}
		patience := longestYield
		if s.Opening() {
			patience = p.patience()
		}
		since[key], moving = began, moving || now.Sub(began) < patience
	}
	// On a busy host something is always moving, and our turn has to come all the same.
	if p.since = since; !moving || p.yielding.IsZero() {
		p.yielding = now
	}
	if moving && now.Sub(p.yielding) < longestYield {
		return true
	}
	p.yielding = time.Time{}
	return false
}
