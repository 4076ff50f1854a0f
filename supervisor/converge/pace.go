package converge

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// This file decides when the next initiate may begin.
//
// A peer sends on the new SA from the moment it answers, and all of that is lost until pluto has read the answer.
// Pluto runs updown scripts on its event loop, so with two things in hand it loses a script's time, and with a
// hundred the time of a hundred. Bridged tunnels lose nothing by waiting, so those with traffic take turns,
// unless the last would then come too late for an impatient peer. Without a script an answer waits for next to nothing,
// so there a few go together, which hides the network's delay.
//
// The exchanges of quiet tunnels overlap, within a window. They have no packets to lose, and need only not to swamp pluto:
// with all of them at once, its answers come so late that each is asked for several times, and 4.x's SPIs expire meanwhile.

const (
	// MostPace is how long an exchange gets before we take its peer for absent.
	MostPace = time.Second
	// LeastPace is what that shrinks to if many are.
	LeastPace = 5 * time.Millisecond
	// longestYield is how long we wait for exchanges whose peers have answered before.
	longestYield = 3 * time.Second
	// WidestWindow is the most exchanges that may overlap.
	WidestWindow, narrowestWindow = 64, 4
	// prompt is just under the time after which pluto sends a request again.
	prompt = 400 * time.Millisecond
)

// Bridged has the names of the connections whose traffic is on a bridge.
func Bridged(kept []state.Kept) map[string]bool {
	names := map[string]bool{}
	for _, k := range kept {
		if k.Bridged {
			names[k.Name] = true
		}
	}
	return names
}

// A Pace is how the exchanges of one pluto have gone.
type Pace struct {
	// misses counts the peers in a row that have not answered.
	misses int
	since  map[exchange]time.Time
	// yielding is since when we have been waiting for others.
	yielding time.Time

	// window has the exchanges that overlap and are not over, oldest first. Its width follows how long they take.
	window []flight
	// widened is how much wider than the narrowest it is.
	widened int
	fastest time.Duration
	// landed is when an exchange last brought its SAs.
	landed time.Time
	// turn is how long one takes alone, as a moving average.
	turn time.Duration
}

type exchange struct {
	serial int
	phase  string
}

type flight struct {
	peer  netip.Addr
	began time.Time
	// among counts the exchanges that were under way then, with this one.
	among int
}

// Patience is how long the next peer gets to answer.
func (p *Pace) Patience() time.Duration { return max(MostPace>>min(p.misses, 10), LeastPace) }

// Missed takes in that a peer has not. It reports false if only pluto's states can tell whether the next exchange may begin.
// After a few absent peers that isn't worth a listing each.
func (p *Pace) Missed() (goOn bool) {
	const doubted = 2
	p.misses++
	return p.misses > doubted
}

// TookTurn enters how long an exchange has taken alone.
func (p *Pace) TookTurn(took time.Duration) { p.turn = (3*cmp.Or(p.turn, took) + took) / 4 }

// width is how many exchanges may be under way, with an initiate's own. A few take turns however late it is, since that delays none by much.
func (p *Pace) width(t Turn, now time.Time) int {
	isLate := t.Behind >= narrowestWindow && now.Add(time.Duration(t.Behind)*p.turn).After(t.Deadline)
	switch {
	case t.Rank == Idle, t.Rank == Busy && isLate:
		return narrowestWindow + p.widened
	case t.Rank == Busy && t.NoUpdown:
		return narrowestWindow
	}
	return 1
}

// Overlaps reports whether an initiate goes into the window.
func (p *Pace) Overlaps(t Turn, now time.Time) bool { return p.width(t, now) > 1 }

// Together is how many of the first initiates the window has room for. It is at least one, whose Wait must be over.
func (p *Pace) Together(initiates []Action, now time.Time) int {
	n := 1
	for p.Overlaps(initiates[0].Turn, now) && n < len(initiates) && len(p.window)+n < p.width(initiates[n].Turn, now) {
		n++
	}
	return n
}

// Began enters an exchange in the window.
func (p *Pace) Began(peer netip.Addr, now time.Time) {
	p.window = append(p.window, flight{peer, now, len(p.window) + 1})
}

// Landed takes in a new SA towards a peer. Even one that comes late shows that there are peers worth waiting for.
func (p *Pace) Landed(peer netip.Addr, now time.Time) {
	p.misses, p.landed = 0, now
	at := slices.IndexFunc(p.window, func(f flight) bool { return f.peer == peer })
	if at < 0 {
		return
	}
	took, among := max(time.Millisecond, now.Sub(p.window[at].began)), p.window[at].among
	p.window = slices.Delete(p.window, at, at+1)
	// The peers of exchanges that have been overtaken by far are absent, and cost pluto nothing.
	p.window = slices.DeleteFunc(p.window, func(f flight) bool { return now.Sub(f.began) > 2*took })
	if p.fastest == 0 || took < p.fastest {
		p.fastest = took
	}
	// What even the fastest takes is the network's, and no sign of a queue.
	bearable := max(prompt, p.fastest*3/2)
	fitting := int(time.Duration(among) * bearable / took)
	p.widened = max(narrowestWindow, min(fitting, narrowestWindow+p.widened+1, WidestWindow)) - narrowestWindow
}

// Wait is how long an initiate has to wait for the window, unless an SA comes first: one that overlaps for room, a busy one for all of it,
// and any other not at all. When no exchange has ended for a while, it gives up on the oldest.
func (p *Pace) Wait(t Turn, now time.Time) time.Duration {
	for t.Rank >= Busy && len(p.window) >= p.width(t, now) {
		if left := later(p.window[0].began, p.landed).Add(p.Patience()).Sub(now); left > 0 {
			return left
		}
		p.window = p.window[1:]
		p.misses++
	}
	return 0
}

// UnderWay reports whether some exchange has moved of late, whoever began it.
func (p *Pace) UnderWay(now time.Time, states []whack.State) bool {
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
			patience = p.Patience()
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
