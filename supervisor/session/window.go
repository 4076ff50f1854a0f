package session

import (
	"context"
	"net/netip"
	"slices"
	"time"
)

// This file lets the exchanges of quiet tunnels overlap. They have no packets to lose, and need only not to swamp pluto:
// with all of them at once, its answers come so late that each is asked for several times, and 4.x's SPIs expire meanwhile.

const (
	narrowestWindow, widestWindow = 4, 64
	// prompt is just under the time after which pluto sends a request again.
	prompt = 400 * time.Millisecond
)

// A window is the exchanges that we have begun for quiet tunnels, and that are not over. Its width follows how long they take.
type window struct {
	// flights are in the order of their beginning.
	flights []flight
	// widened is how much wider than the narrowest it is.
	widened int
	fastest time.Duration
	// landed is when an exchange last brought its SAs.
	landed time.Time
}

type flight struct {
	peer  netip.Addr
	began time.Time
	// among counts the exchanges that were under way then, with this one.
	among int
}

func (w *window) width() int { return narrowestWindow + w.widened }

func (w *window) enter(peer netip.Addr) {
	w.flights = append(w.flights, flight{peer, time.Now(), len(w.flights) + 1})
}

// land takes in a new SA towards a peer.
func (w *window) land(peer netip.Addr) {
	w.landed = time.Now()
	at := slices.IndexFunc(w.flights, func(f flight) bool { return f.peer == peer })
	if at < 0 {
		return
	}
	took, among := max(time.Millisecond, time.Since(w.flights[at].began)), w.flights[at].among
	w.flights = slices.Delete(w.flights, at, at+1)
	// The peers of exchanges that have been overtaken by far are absent, and cost pluto nothing.
	w.flights = slices.DeleteFunc(w.flights, func(f flight) bool { return time.Since(f.began) > 2*took })
	if w.fastest == 0 || took < w.fastest {
		w.fastest = took
	}
	// What even the fastest takes is the network's, and no sign of a queue.
	bearable := max(prompt, w.fastest*3/2)
	fitting := int(time.Duration(among) * bearable / took)
	w.widened = max(narrowestWindow, min(fitting, w.width()+1, widestWindow)) - narrowestWindow
}

// awaitFewerThan returns when the window has fewer exchanges than that. If none ends for a while, it gives up on the oldest.
func (p *pacer) awaitFewerThan(ctx context.Context, limit int) {
	w := &p.window
	for p.begin(); len(w.flights) >= limit; {
		idle := min(time.Since(w.flights[0].began), time.Since(w.landed))
		select {
		case peer := <-p.added:
			p.noteAdded(peer)
		case <-time.After(p.patience() - idle):
			w.flights = w.flights[1:]
			p.misses++
		case <-ctx.Done():
			return
		}
	}
}
