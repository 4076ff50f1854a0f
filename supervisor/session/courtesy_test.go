package session

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestWeGiveWayToABurstButNotForEver(t *testing.T) {
	const turn, pace = time.Second, 30 * time.Millisecond
	for name, tt := range map[string]struct {
		// quiet is the time from the last change to our turn, and burst how long the changes go on after it.
		quiet, burst, least, most time.Duration
	}{
		"no client":        {quiet: time.Minute},
		"a single change":  {most: burstPause},
		"a short burst":    {burst: 3 * time.Second, least: 3 * time.Second, most: 3*time.Second + 2*burstPause},
		"an endless burst": {burst: time.Minute, least: clientsShare * turn, most: clientsShare * turn},
	} {
		synctest.Test(t, func(t *testing.T) {
			var c courtesy
			c.noteChange()
			time.Sleep(tt.quiet)
			began := time.Now()
			time.Sleep(turn)
			for after := pace; after <= tt.burst; after += pace {
				defer time.AfterFunc(after, c.noteChange).Stop()
			}
			c.giveWay(t.Context(), began)
			if waited := time.Since(began) - turn; waited < tt.least || waited > tt.most {
				t.Errorf("%s: waited %v", name, waited)
			}
		})
	}
}
