package supervisor

import (
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestLongWorkBeatsOnlyWhileItMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var answers, beats atomic.Uint64
		whileMoving(func() {
			time.Sleep(time.Second / 2)
			for range 40 {
				answers.Add(1)
				time.Sleep(time.Second)
			}
			time.Sleep(time.Minute)
		}, answers.Load, func() { beats.Add(1) })
		answers.Add(1)
		if time.Sleep(time.Minute); beats.Load() != 40 {
			t.Errorf("%d beats for 40 s of progress and a minute of none", beats.Load())
		}
	})
}
