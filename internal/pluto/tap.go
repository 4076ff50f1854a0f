package pluto

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
)

// Pluto starts all auto=start connections at once, and each then loses its peer's packets for as long as the answer waits
// behind the others. So a tap on the requests of pluto's addconn holds back the starts of those that can wait on a bridge.
type heldStarts struct {
	tap *whack.Tap

	mu sync.Mutex
	// requests has addconn's own, by name.
	requests map[string]whack.Request
}

func (h *heldStarts) add(r whack.Request) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.requests == nil {
		h.requests = map[string]whack.Request{}
	}
	r.Bytes = slices.Clone(r.Bytes)
	h.requests[r.Name] = r
}

func (h *heldStarts) all() map[string]whack.Request {
	h.mu.Lock()
	defer h.mu.Unlock()
	return maps.Clone(h.requests)
}

func (h *heldStarts) closeTap() {
	if h.tap != nil {
		_ = h.tap.Close() // nobody needs pluto's first path any more
		h.tap = nil
	}
}

// socketPath is the path by which we reach pluto. Where there is to be a tap, it is one that the tap leaves alone.
// A pluto that blocks on its addconn needs the tap in any case, since the tap takes each reply whole before it passes it on.
func socketPath(dir rundir.Dir, build *Build, wantsTap bool) string {
	tapped := build.Protocol.Calibrated() && (wantsTap || build.Quirks.BlocksOnAddconn)
	if tapped && os.Symlink(filepath.Base(dir.PlutoSocket()), dir.DirectSocket()) == nil {
		return dir.DirectSocket()
	}
	return dir.PlutoSocket()
}

func (l Launch) intervenes() bool {
	return l.Others != AsConfigured || slices.ContainsFunc(slices.Collect(maps.Values(l.Treatments)), func(t Treatment) bool { return t != AsConfigured })
}

// treat returns what pluto gets of a request of its addconn, or nil for nothing.
func (p *process) treat(r whack.Request, treatment Treatment) []byte {
	protocol := p.client.Protocol
	switch {
	case p.shunsDisk.Load():
		return nil
	case r.Name == "" || r.Ops.Has(whack.Key):
	case treatment == Withhold:
		return nil
	case treatment == OnlyLoad:
		return protocol.OnlyLoading(r)
	case treatment == HoldStart && r.Ops.Has(whack.Initiate):
		p.held.add(r)
		return protocol.OnlyLoading(r)
	}
	return r.Bytes
}

// tap takes over a new pluto's socket as soon as that is there, which is well before pluto forks addconn.
func (p *process) tap(ctx context.Context, launch Launch) {
	if p.client.Socket != p.config.Dir.DirectSocket() {
		return
	}
	filter := func(r whack.Request) []byte { return p.treat(r, launch.Treatment(r.Name)) }
	for began := time.Now(); ; {
		tap, err := p.client.Tap(ctx, p.config.Dir.PlutoSocket(), filter)
		if !errors.Is(err, fs.ErrNotExist) {
			p.held.tap = tap
			if err != nil {
				p.config.Log.Warn("can't relay pluto's addconn: auto=start connections all start at once, and a long config may hang", "error", err)
			}
			return
		}
		select {
		case <-p.child.Done():
			return
		case <-time.After(wait.PollPause(began)):
		}
	}
}
