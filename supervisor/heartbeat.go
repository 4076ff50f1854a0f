package supervisor

import (
	"time"

	"pluto-supervisor/health"
)

// beat tells the liveness probe and systemd's watchdog that the loop is not stuck.
func (s *supervisor) beat() {
	s.board.Update(func(f *health.Facts) { f.Beat = time.Now() })
	s.systemd.Watchdog()
}

// workOnKernel runs a pass over all tunnels on the loop's goroutine. With thousands of them on a slow host, that can outlast
// the watchdog and systemd's timeouts, which must not end it for as long as the kernel keeps answering.
func (s *supervisor) workOnKernel(work func()) {
	whileMoving(work, s.kernel.Answers, func() {
		s.beat()
		s.progress()
	})
}

// whileMoving runs work, and calls moved after each second in which count has changed.
func whileMoving(work func(), count func() uint64, moved func()) {
	done := make(chan struct{})
	defer close(done)
	go func(seen uint64) {
		for {
			select {
			case <-done:
				return
			case <-time.After(time.Second):
			}
			if now := count(); now != seen {
				seen = now
				moved()
			}
		}
	}(count())
	work()
}
