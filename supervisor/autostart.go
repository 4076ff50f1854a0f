package supervisor

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// Pluto starts all auto=start connections at once, and each then loses its peer's packets for as long as the answer waits
// behind the others. So the start of a bridged one is held back, and becomes a debt like any other.
type heldStarts struct {
	mu sync.Mutex
	// requests has addconn's own, by name.
	requests map[string]whack.Request
	tap      *whack.Tap
}

func (h *heldStarts) has(name string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.requests[name].Bytes != nil || h.requests[state.Section(name)].Bytes != nil
}

// drop forgets the starts that a request for name acts on.
func (h *heldStarts) drop(name string, ledger *state.Ledger) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.requests) == 0 {
		return
	}
	for _, e := range ledger.Reach(name) {
		delete(h.requests, e.Name)
	}
	delete(h.requests, name)
}

// plutoSocket is the path by which we reach pluto. Where there is to be a tap, it is one that the tap leaves alone.
//
// Libreswan 5 needs one even without bridges. Its pluto reads addconn's output between requests, so on the long reply
// to the listen that ends a big config, each would wait for the other for ever. The tap takes the whole reply first.
func (l *life) plutoSocket(bridges bool) string {
	tapped := l.build.protocol != nil && (bridges || !l.build.Version.Before5())
	if tapped && os.Symlink(filepath.Base(l.Dir.PlutoSocket()), l.Dir.DirectSocket()) == nil {
		return l.Dir.DirectSocket()
	}
	return l.Dir.PlutoSocket()
}

// holdStarts taps a new pluto's socket as soon as that is there, which is well before pluto forks addconn.
func (l *life) holdStarts(names map[string]bool) {
	if l.client.Socket != l.Dir.DirectSocket() {
		return
	}
	bridged := map[string]bool{}
	for name := range names {
		bridged[name], bridged[state.Section(name)] = true, true
	}
	l.held.requests = map[string]whack.Request{}
	filter := func(r whack.Request) []byte {
		rest, starts := l.client.Protocol.WithoutStart(r)
		// In a new pod the tunnels have no names yet, and any connection may claim one.
		if !starts || !bridged[r.Name] && !bridged[""] {
			return r.Bytes
		}
		l.held.mu.Lock()
		defer l.held.mu.Unlock()
		r.Bytes = slices.Clone(r.Bytes)
		l.held.requests[r.Name] = r
		return rest
	}
	for began := time.Now(); ; {
		tap, err := l.client.Tap(l.ctx, l.Dir.PlutoSocket(), filter)
		if !errors.Is(err, fs.ErrNotExist) {
			if l.held.tap = tap; err != nil {
				l.Log.Warn("can't relay pluto's addconn: auto=start connections all start at once, and a long config may hang", "error", err)
			}
			return
		}
		select {
		case <-l.child.Done():
			return
		case <-time.After(pollPause(began)):
		}
	}
}

func (l *life) closeTap() {
	if l.held.tap != nil {
		_ = l.held.tap.Close() // nobody needs pluto's first path any more
		l.held.tap = nil
	}
}

// leaveStartsToPluto passes on the held requests of connections that we can't initiate, such as one whose address has yet to come.
// It reports whether there were any.
func (l *life) leaveStartsToPluto(ctx context.Context) (bool, error) {
	var theirs []whack.Request
	l.held.mu.Lock()
	for _, c := range l.roster.Connections {
		if c.Parsed && !c.Unoriented && !c.Template() && !c.Shunt && !c.Leases {
			continue
		}
		for _, name := range []string{c.Name, state.Section(c.Name)} {
			if r, ok := l.held.requests[name]; ok {
				theirs = append(theirs, r)
				delete(l.held.requests, name)
			}
		}
	}
	l.held.mu.Unlock()
	for _, r := range theirs {
		if _, err := l.client.Submit(ctx, r); err != nil {
			return true, err
		}
	}
	return len(theirs) > 0, nil
}
