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
	whileMoving(work, s.kernel.Answers, s.askForTime)
}

// awaitProcess runs a wait for pluto or a helper program on the loop's goroutine. The probe ends a pluto that hangs, and a helper
// has its own limit, so neither the watchdog nor systemd's timeouts need end the wait.
func (s *supervisor) awaitProcess(wait func()) {
	seconds := func() uint64 { return uint64(time.Now().Unix()) }
	whileMoving(wait, seconds, s.askForTime)
}

func (s *supervisor) askForTime() {
	s.beat()
	s.progress()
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
