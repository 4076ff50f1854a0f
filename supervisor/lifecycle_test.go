package supervisor

import (
	"errors"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/health"

	"pgregory.net/rapid"
)

func TestLifecycleOverAnyHistory(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		kinds := map[string]ending{
			"stable": {readyFor: time.Hour}, "brief": {readyFor: time.Second}, "unready": {}, "refused": {refusal: errors.New("bad config")}, "asked": {asked: true},
		}
		var l lifecycle
		last, unready := "asked", 0
		var lastDelay time.Duration
		for _, kind := range rapid.SliceOf(rapid.SampledFrom([]string{"stable", "brief", "unready", "unready", "refused", "asked"})).Draw(t, "endings") {
			l = l.step(event{phase: bridging, ending: kinds[kind]})
			if l.turnsAway() != nil || l.step(event{phase: spawning}).turnsAway() != nil || l.step(event{phase: loading}).turnsAway() != nil {
				t.Fatalf("after %s, a refused client could change the intent while it is in use", kind)
			}
			l = l.step(event{phase: waiting})
			delay, refuse := l.delay, l.turnsAway() != nil
			if unready++; kind != "unready" && kind != "refused" {
				unready = 0
			}
			immediate := kind == "asked" || kind == "stable" || last == "asked" && kind != "refused"
			switch {
			case immediate != (delay == 0), delay > 30*time.Second:
				t.Fatalf("%s after %s waits %v", kind, last, delay)
			case kind == last && delay < lastDelay:
				t.Fatalf("the back-off shrinks from %v to %v", lastDelay, delay)
			case refuse != (kind == "refused" || unready >= hopelessAfter):
				t.Fatalf("%s, with %d unready in a row, refuses: %v", kind, unready, refuse)
			}
			last, lastDelay = kind, delay
		}
	})
}

func TestACrashLoopIsAProblem(t *testing.T) {
	var loop crashLoop
	start := time.Now()
	for _, end := range []struct {
		minute  int
		cause   health.Cause
		problem bool
	}{
		{0, health.CauseCrash, false}, {1, health.CauseHang, false}, {2, health.CauseExit, true}, {3, health.CauseExit, true},
		{4, health.CauseOperator, false}, {5, health.CauseExit, false}, {12, health.CauseExit, false}, {19, health.CauseExit, false},
	} {
		err := loop.after(health.Recovery{Time: start.Add(time.Duration(end.minute) * time.Minute), Cause: end.cause, Detail: "FATAL ERROR: why"})
		if (err != nil) != end.problem || err != nil && !strings.Contains(err.Error(), "FATAL ERROR: why") {
			t.Errorf("in minute %d, have %v", end.minute, err)
		}
	}
	if loop.outlasted(13*time.Minute) || !loop.outlasted(14*time.Minute) {
		t.Error("after ends that were seven minutes apart, a pluto should have to last for fourteen")
	}
}
