package health

import (
	"fmt"
	"time"

	"pluto-supervisor/internal/proc"
)

// SilenceLimit is how long pluto may say nothing, however busy it looks.
const SilenceLimit = 2 * time.Minute

// A Sign is one look at a pluto that owes an answer to a probe.
type Sign struct {
	// Heard is set if it has answered somebody else since the last look.
	Heard bool
	Stat  proc.Stat
	// Children are its child processes, such as an updown script.
	Children []proc.Stat
}

// A HangWatch tells slow from hung. Make a new one whenever a probe is answered.
type HangWatch struct {
	Timeout time.Duration

	silent, stalled time.Duration
	cpu             uint64
}

// Silence is how long pluto has said nothing.
func (w *HangWatch) Silence() time.Duration { return w.silent }

// Look takes in a sign, and returns why pluto counts as hung, or nothing. The caller gives the time that it meant
// to wait, not the time that passed: when the whole host or container stalls, that is not pluto's fault.
func (w *HangWatch) Look(waited time.Duration, sign Sign) string {
	w.silent, w.stalled = w.silent+waited, w.stalled+waited
	working := w.cpu != 0 && sign.Stat.CPU+1 != w.cpu || sign.Stat.State == 'R' || sign.Stat.State == 'D'
	for _, child := range sign.Children {
		working = working || !child.Stopped()
	}
	w.cpu = sign.Stat.CPU + 1
	if sign.Heard {
		w.silent, w.stalled = 0, 0
	} else if working && !sign.Stat.Stopped() {
		w.stalled = 0
	}
	switch {
	case w.stalled >= w.Timeout:
		return fmt.Sprintf("showed no sign of work for %v", w.stalled)
	case w.silent >= max(SilenceLimit, w.Timeout):
		return fmt.Sprintf("was busy but answered nobody for %v", w.silent)
	}
	return ""
}
