// Package wait has the ways in which the supervisor's goroutines sleep and wake each other.
package wait

import (
	"context"
	"time"
)

// A Nudge wakes a goroutine. Any number of them before it wakes count as one.
type Nudge chan struct{}

// NewNudge makes one that nobody has sent yet.
func NewNudge() Nudge { return make(Nudge, 1) }

// Send never blocks.
func (n Nudge) Send() {
	select {
	case n <- struct{}{}:
	default:
	}
}

// Clear takes back a nudge that has not been received.
func (n Nudge) Clear() {
	select {
	case <-n:
	default:
	}
}

// Sleep reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// PollPause is the pause between two looks, in a wait that has no event to go by. It grows with the time since the wait began,
// so that a long wait costs little CPU and still ends no more than a fiftieth later than it could have.
func PollPause(began time.Time) time.Duration {
	return min(time.Millisecond+time.Since(began)/50, 250*time.Millisecond)
}

var pulseOrigin = time.Now()

// UntilPulse is the time until the next multiple of period. Waking up costs an idle supervisor more than the work does,
// so all that comes round regularly goes by it, and shares one wake-up.
func UntilPulse(period time.Duration) time.Duration {
	return period - (time.Since(pulseOrigin)%period+period)%period
}
