package supervisor

import (
	"fmt"
	"slices"
	"time"

	"pluto-supervisor/health"
)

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
