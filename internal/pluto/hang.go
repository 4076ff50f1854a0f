package pluto

import (
	"fmt"
	"slices"
	"time"

	"pluto-supervisor/internal/proc"
)

const (
	// SilenceLimit is how long pluto may say nothing over one piece of work, however busy it looks.
	SilenceLimit = 2 * time.Minute
	// busyLimit is how long it may say nothing while it goes from one script or lookup to the next. One event can bring hundreds.
	busyLimit = time.Hour
)

// A Sign is one look at a pluto that owes an answer to a probe.
type Sign struct {
	// Heard is set if it has answered somebody else since the last look.
	Heard bool
	Stat  proc.Stat
	// Children are its child processes, such as an updown script.
	Children []proc.Stat
	// Waiting is set if it waits for something that will end, such as a name lookup, a client at a prompt or its own core dump.
	Waiting bool
	// MovedOn is set if it has finished with one script or lookup since the last look, or has begun another.
	MovedOn bool
}

// A HangWatch tells slow from hung. Make a new one whenever a probe is answered.
type HangWatch struct {
	Timeout time.Duration

	// How long pluto has said nothing, has been at the same piece of work, and has shown no work at all.
	silent, unmoved, stalled time.Duration
	cpu                      uint64
}

// Silence is how long pluto has said nothing.
func (w *HangWatch) Silence() time.Duration { return w.silent }

// Look takes in a sign, and returns why pluto counts as hung, or nothing. The caller gives the time that it meant
// to wait, not the time that passed: when the whole host or container stalls, that is not pluto's fault.
func (w *HangWatch) Look(waited time.Duration, sign Sign) string {
	w.silent, w.unmoved, w.stalled = w.silent+waited, w.unmoved+waited, w.stalled+waited
	working := w.showsWork(sign)
	switch {
	case sign.Heard:
		w.silent, w.unmoved, w.stalled = 0, 0, 0
	case working && sign.MovedOn:
		w.unmoved, w.stalled = 0, 0
	case working:
		w.stalled = 0
	}
	switch {
	case w.stalled >= w.Timeout:
		return fmt.Sprintf("showed no sign of work for %v", w.stalled)
	case w.unmoved >= max(SilenceLimit, w.Timeout), w.silent >= max(busyLimit, w.Timeout):
		return fmt.Sprintf("was busy but answered nobody for %v", w.silent)
	}
	return ""
}

func (w *HangWatch) showsWork(sign Sign) bool {
	usedCPU := w.cpu != 0 && sign.Stat.CPU+1 != w.cpu
	w.cpu = sign.Stat.CPU + 1 // so that zero means no look yet
	awaitsCPUOrDisk := sign.Stat.State == 'R' || sign.Stat.State == 'D'
	runsChild := slices.ContainsFunc(sign.Children, func(child proc.Stat) bool { return !child.Stopped() })
	return !sign.Stat.Stopped() && (usedCPU || awaitsCPUOrDisk || runsChild || sign.Waiting)
}
