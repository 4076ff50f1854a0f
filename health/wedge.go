package health

import (
	"regexp"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
)

// wedgedAfter is far longer than the crypto, or the wait for another exchange, that can leave a request without a timer.
const wedgedAfter = 10 * time.Second

var childRequestPattern = regexp.MustCompile(`(NEW_CHILD|REKEY_CHILD|REKEY_IKE)_I[01]$`)

// A WedgeWatch finds the connections whose exchange will never end. In 4.6 to 4.15, a request that crosses the peer's
// can lose its retransmit timer, and blocks its IKE SA for good. Pluto answers probes all the while.
//
// In those versions a peer that is merely unreachable never looks like this: a timer then runs until pluto gives up.
// In others it can. 5.x lists the first Child SA of an IKE SA as such a request, with no timer and no parent.
type WedgeWatch struct {
	// Version is pluto's. No other than those is ever found wedged.
	Version libreswan.Version

	since map[int]time.Time // by the state's serial number
}

// Look takes in pluto's states, and returns since when each wedged connection has been so.
func (w *WedgeWatch) Look(now time.Time, states []whack.State) map[string]time.Time {
	if !w.Version.CanWedge() {
		return nil
	}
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
