package wait

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestRhythmsShareAWakeUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		defer func(origin time.Time) { pulseOrigin = origin }(pulseOrigin)
		pulseOrigin = time.Now()
		for _, step := range []struct{ work, period, want time.Duration }{
			{0, time.Second, time.Second},
			{3 * time.Millisecond, time.Second, 2 * time.Second},
			{1700 * time.Millisecond, time.Second, 4 * time.Second},
			{time.Millisecond, 15 * time.Second, 15 * time.Second},
		} {
			time.Sleep(step.work)
			time.Sleep(UntilPulse(step.period))
			if woke := time.Since(pulseOrigin); woke != step.want {
				t.Errorf("after %v of work, a period of %v ended at %v; want %v", step.work, step.period, woke, step.want)
			}
		}
	})
}
