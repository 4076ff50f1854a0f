package converge

import (
	"fmt"
	"regexp"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

const (
	// wedgedAfter is far longer than the crypto, or the wait for another exchange, that can leave a request without a timer.
	wedgedAfter = 10 * time.Second
	// restartInterval is the least time between two restarts that are repairs.
	restartInterval = 10 * time.Minute
)

// planWedge restarts pluto for a connection that has been wedged for long enough. No request is known to free it.
func (r *round) planWedge(s subject) {
	since, wedged := r.plan.Wedged[s.entry.Name]
	if !wedged {
		return
	}
	key := step{op: status.ActionRestart}
	a := s.ladder.begin(key, cause{repair: true}, later(since.Add(r.options.WedgePatience), r.options.LastRestart.Add(restartInterval)))
	a.reason = fmt.Sprintf("pluto had left the exchange of connection %q without a timer for %v", s.entry.Name, r.now.Sub(since).Round(time.Second))
	r.take(s, key, a, Action{Cause: status.CauseStuck})
}

var childRequestPattern = regexp.MustCompile(`(NEW_CHILD|REKEY_CHILD|REKEY_IKE)_I[01]$`)

// A wedgeWatch finds the connections whose exchange will never end. In 4.6 to 4.15, a request that crosses the peer's
// can lose its retransmit timer, and blocks its IKE SA for good. Pluto answers probes all the while.
//
// In those versions a peer that is merely unreachable never looks like this: a timer then runs until pluto gives up.
// In others it can. 5.x lists the first Child SA of an IKE SA as such a request, with no timer and no parent.
type wedgeWatch struct {
	since map[int]time.Time // by the state's serial number
}

// look takes in pluto's states, and returns since when each wedged connection has been so.
func (w *wedgeWatch) look(now time.Time, states []whack.State) map[string]time.Time {
	timed := map[int]bool{} // IKE SAs with a timer on them or on a child
	for _, s := range states {
		if !s.Retransmitting {
			continue
		}
		// 4.x lists no parent for a request, which may then be waiting under any IKE SA that is established.
		if timed[s.Serial] = true; s.Parent != 0 || s.Settled() || childRequestPattern.MatchString(s.Phase) {
			timed[s.Parent] = true
		}
	}
	since, wedged := map[int]time.Time{}, map[string]time.Time{}
	for _, s := range states {
		if !childRequestPattern.MatchString(s.Phase) || timed[s.Serial] || timed[s.Parent] {
			continue
		}
		began, seen := w.since[s.Serial]
		if !seen {
			began = now
		}
		if since[s.Serial] = began; now.Sub(began) >= wedgedAfter {
			wedged[s.Name] = began
		}
	}
	w.since = since
	return wedged
}
