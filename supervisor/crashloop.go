package supervisor

import (
	"fmt"
	"slices"
	"time"

	"pluto-supervisor/internal/status"
)

// A crashLoop tells plutos that keep ending from one that has ended once.
type crashLoop struct {
	ends []time.Time
	// problem is nil unless they keep ending.
	problem error
}

// after takes in the end of a pluto, and returns the problem if there is one. An operator's restart wipes the slate,
// and the other planned ends change nothing.
func (c *crashLoop) after(end status.Recovery) error {
	const often, within = 3, 10 * time.Minute
	if end.Cause == status.CauseOperator {
		*c = crashLoop{}
	}
	if end.Cause.Planned() {
		return c.problem
	}
	c.ends = slices.DeleteFunc(append(c.ends, end.Time), func(earlier time.Time) bool { return end.Time.Sub(earlier) > within })
	c.problem = nil
	if len(c.ends) >= often {
		c.problem = fmt.Errorf("pluto has ended %d times within ten minutes; the last time, %s", len(c.ends), end.Detail)
	}
	return c.problem
}

// whileReady returns the problem, unless a pluto that has been ready for that long has left the loop behind. In a slow loop each lives for a while.
func (c *crashLoop) whileReady(readyFor time.Duration) error {
	needed := stableAfter
	for i := 1; i < len(c.ends); i++ {
		needed = max(needed, 2*c.ends[i].Sub(c.ends[i-1]))
	}
	if readyFor >= needed {
		c.problem = nil
	}
	return c.problem
}
