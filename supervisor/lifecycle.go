package supervisor

import (
	"errors"
	"fmt"
	"time"

	"pluto-supervisor/internal/status"
)

// This file is the lifecycle as a pure function. The loop feeds it events, and sets the gate and the status by its phase.

const (
	// stableAfter is how long a pluto must have been ready for its end to count as a first one.
	stableAfter = 30 * time.Second
	// hopelessAfter is how many plutos in a row may die before they are ready until clients stop waiting.
	// It leaves room for setting aside the connection that kills them.
	hopelessAfter = 6
)

var errStopping = errors.New("the supervisor is stopping")

// A phase is how far the present attempt at a pluto has come.
type phase int

const (
	// preparing is the preflight.
	preparing phase = iota
	// spawning lasts until pluto answers.
	spawning
	// loading lasts until pluto has its connections.
	loading
	running
	// bridging makes the kernel safe for the next pluto, and waiting is the back-off before that.
	bridging
	waiting
	stopping
)

// A lifecycle is all that the next step depends on. Its zero value is that of the first attempt.
type lifecycle struct {
	phase     phase
	everReady bool
	// quick counts the plutos in a row that ended before they were stable, and unready those that were never ready.
	quick, unready int
	// delay is the wait before the next attempt.
	delay time.Duration
	// refusal is why pluto can't start, once clients should hear of that rather than wait.
	refusal error
}

// An event is the beginning of a phase.
type event struct {
	phase phase
	// ending is for bridging.
	ending ending
	// asked is set if an operator has cut the back-off short.
	asked bool
}

// An ending is how one attempt at a pluto went, as far as the next start depends on it.
type ending struct {
	cause status.Cause
	// refusal is Libreswan's, if it would not start. Otherwise detail says what happened.
	refusal error
	detail  string
	// readyFor is zero if it never became ready.
	readyFor time.Duration
}

func (l lifecycle) step(e event) lifecycle {
	if l.phase == stopping {
		return l
	}
	l.phase = e.phase
	switch {
	case e.phase == running:
		l.everReady, l.refusal = true, nil
	case e.phase == bridging:
		l = l.after(e.ending)
	case e.asked:
		l.quick, l.unready = 0, 0
	}
	return l
}

// after works out how long to wait for the next start, and whether clients should be refused meanwhile.
func (l lifecycle) after(e ending) lifecycle {
	l.delay, l.refusal = 0, e.refusal
	if e.cause == status.CauseOperator || e.readyFor >= stableAfter {
		l.quick, l.unready = 0, 0
	}
	if e.readyFor > 0 {
		l.unready = 0
	}
	// A planned end is no failure, and but for an operator's it makes no earlier one good either.
	if e.cause.Planned() {
		return l
	}
	l.quick++
	if e.readyFor == 0 {
		l.unready++
	}
	doubled := func(first, limit time.Duration, times int) time.Duration { return min(first<<min(times, 10), limit) }
	if e.refusal != nil { // a change of its files ends this wait early
		l.delay = doubled(time.Second, 30*time.Second, l.unready-1)
	} else if l.quick > 1 {
		l.delay = doubled(100*time.Millisecond, 10*time.Second, l.quick-2)
	}
	if e.refusal == nil && l.unready >= hopelessAfter {
		l.refusal = fmt.Errorf("%d plutos in a row have ended before they were ready; the last time, %s", l.unready, e.detail)
	}
	return l
}

// turnsAway is why clients are refused in this phase, or nil if they are served or wait.
// A refused client may still change the intent, so none is refused while the intent is being carried into the kernel or pluto.
func (l lifecycle) turnsAway() error {
	switch {
	case l.phase == stopping:
		return errStopping
	case l.refusal == nil:
		return nil
	case l.phase == waiting, l.phase == preparing:
		return fmt.Errorf("pluto can't start: %w", l.refusal)
	}
	return nil
}

// state is the phase as the status shows it.
func (l lifecycle) state() status.State {
	switch {
	case l.phase == stopping:
		return status.Stopping
	case l.phase == running:
		return status.Running
	case (l.phase == bridging || l.phase == waiting) && l.delay > 0:
		return status.Backoff
	case l.everReady:
		return status.Recovering
	}
	return status.Starting
}
