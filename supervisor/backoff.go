package supervisor

import (
	"fmt"
	"slices"
	"time"

	"pluto-supervisor/health"
)

const (
	// stableAfter is how long a pluto must have been ready for its end to count as a first one.
	stableAfter = 30 * time.Second
	// hopelessAfter is how many plutos in a row may die before they are ready until clients stop waiting.
	// It leaves room for setting aside the connection that kills them.
	hopelessAfter = 6
)

// An ending is how one attempt at a pluto went, as far as the next start depends on it.
type ending struct {
	// asked is set if an operator ended it, and refused if Libreswan would not start.
	asked, refused bool
	// readyFor is zero if it never became ready.
	readyFor time.Duration
}

// history is what the endings so far come to.
type history struct {
	// quick counts the plutos in a row that ended before they were stable, and unready those that were never ready.
	quick, unready int
}

// after says how long to wait for the next start, and whether clients should be refused meanwhile.
func (h *history) after(e ending) (delay time.Duration, refuse bool) {
	if h.unready++; e.readyFor > 0 || e.asked {
		h.unready = 0
	}
	if e.readyFor >= stableAfter || e.asked {
		h.quick = 0
	}
	if e.asked {
		return 0, false
	}
	h.quick++
	doubled := func(first, limit time.Duration, times int) time.Duration { return min(first<<min(times, 10), limit) }
	switch {
	case e.refused: // a change of its files ends this wait early
		return doubled(time.Second, 30*time.Second, h.unready-1), true
	case h.quick == 1:
		return 0, false
	}
	return doubled(100*time.Millisecond, 10*time.Second, h.quick-2), h.unready >= hopelessAfter
}

// A crashLoop tells plutos that keep ending from one that has ended once.
type crashLoop struct {
	ends []time.Time
}

// after takes in the end of a pluto, and returns the problem if there is one. An operator's restart wipes the slate.
func (c *crashLoop) after(end health.Recovery) error {
	const often, within = 3, 10 * time.Minute
	if end.Cause == health.CauseOperator {
		c.ends = nil
		return nil
	}
	c.ends = slices.DeleteFunc(append(c.ends, end.Time), func(earlier time.Time) bool { return end.Time.Sub(earlier) > within })
	if len(c.ends) < often {
		return nil
	}
	return fmt.Errorf("pluto has ended %d times within ten minutes; the last time, %s", len(c.ends), end.Detail)
}

// outlasted reports whether a pluto that has been ready for that long has left the loop behind. In a slow loop each lives for a while.
func (c *crashLoop) outlasted(readyFor time.Duration) bool {
	needed := stableAfter
	for i := 1; i < len(c.ends); i++ {
		needed = max(needed, 2*c.ends[i].Sub(c.ends[i-1]))
	}
	return readyFor >= needed
}
