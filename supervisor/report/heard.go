package report

import (
	"maps"
	"sync"
	"time"

	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/supervisor/converge"
)

// heard has the failures from pluto's log that have yet to be published. It has its own lock, since the log must never wait.
type heard struct {
	nudge wait.Nudge

	mu     sync.Mutex
	byName map[string]whack.Failure
}

// NoteFailure takes in a failure from pluto's log. It shows soon, or if it needs pluto's states, after the next poll.
func (r *Reporter) NoteFailure(f whack.Failure) {
	h := &r.heard
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.byName == nil {
		h.byName = map[string]whack.Failure{}
	}
	if hides(f, h.byName[f.Name].Reason) {
		return
	}
	h.byName[f.Name] = f
	h.nudge.Send()
}

func (h *heard) take(name string, facts converge.Facts) (whack.Failure, bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f, failed := h.byName[name]
	if awaitsPoll := f.NeedsStates() && facts.Loaded != nil && facts.Time.Before(f.Time); !failed || awaitsPoll {
		return whack.Failure{}, false
	}
	delete(h.byName, name)
	return f.With(facts.States), true
}

// dropOld is for names that are no connection's, such as that of an add which pluto has rejected.
// Those of the config fail before the ledger has them, and a long config takes a while to load.
func (h *heard) dropOld(now time.Time) {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.byName, func(_ string, f whack.Failure) bool { return now.Sub(f.Time) > 5*time.Minute })
}
