package supervisor

import (
	"time"

	"pluto-supervisor/health"
)

// beat tells the liveness probe and systemd's watchdog that the loop is not stuck.
func (l *loop) beat() {
	l.shared.Board.Update(func(f *health.Facts) { f.Beat = time.Now() })
	l.host.systemd.Watchdog()
}

// workOnKernel runs a pass over all tunnels on the loop's goroutine. With thousands of them on a slow host, that can outlast
// the watchdog and systemd's timeouts, which must not end it for as long as the kernel keeps answering.
func (l *loop) workOnKernel(work func()) {
	whileMoving(work, l.host.kernelAnswers, l.askForTime)
}

// awaitProcess runs a wait for pluto or a helper program on the loop's goroutine. The probe ends a pluto that hangs, and a helper
// has its own limit, so neither the watchdog nor systemd's timeouts need end the wait.
func (l *loop) awaitProcess(wait func()) {
	seconds := func() uint64 { return uint64(time.Now().Unix()) }
	whileMoving(wait, seconds, l.askForTime)
}

func (l *loop) askForTime() {
	l.beat()
	l.shared.Progress()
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
