package supervisor

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"pluto-supervisor/internal/status"
)

func TestLifecycleOverAnyHistory(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		kinds := map[string]ending{
			"stable": {readyFor: time.Hour}, "brief": {readyFor: time.Second}, "unready": {}, "refused": {refusal: errors.New("bad config")}, "asked": {cause: status.CauseOperator},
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

func TestAPlannedEndNeitherWaitsNorEndsABackOff(t *testing.T) {
	end := func(l lifecycle, cause status.Cause) lifecycle {
		return l.step(event{phase: bridging, ending: ending{cause: cause, readyFor: time.Second}})
	}
	crashedTwice := end(end(lifecycle{}, status.CauseCrash), status.CauseCrash)
	for cause, want := range map[status.Cause][2]time.Duration{
		status.CauseOperator:     {0, 0},
		status.CauseCertificate:  {0, 200 * time.Millisecond},
		status.CauseReload:       {0, 200 * time.Millisecond},
		status.CauseReloadFailed: {200 * time.Millisecond, 400 * time.Millisecond},
	} {
		l := end(crashedTwice, cause)
		if have := [2]time.Duration{l.delay, end(l, status.CauseCrash).delay}; have != want {
			t.Errorf("%s and the next crash wait %v; want %v", cause, have, want)
		}
	}
}

func TestTheShippedAlertIgnoresJustThePlannedCauses(t *testing.T) {
	rules, err := os.ReadFile("../packaging/prometheus/alerts.yml")
	if err != nil {
		t.Fatal(err)
	}
	var planned []string
	for _, cause := range status.RestartCauses {
		if cause.Planned() {
			planned = append(planned, string(cause))
		}
	}
	if want := `restarts_total{cause!~"` + strings.Join(planned, "|") + `"}`; !strings.Contains(string(rules), want) {
		t.Errorf("want %s in the alerts", want)
	}
}

func TestACrashLoopIsAProblem(t *testing.T) {
	var loop crashLoop
	start := time.Now()
	for _, end := range []struct {
		minute  int
		cause   status.Cause
		problem bool
	}{
		{0, status.CauseCrash, false}, {0, status.CauseCertificate, false}, {0, status.CauseReload, false}, {1, status.CauseHang, false},
		{2, status.CauseReloadFailed, true}, {3, status.CauseExit, true}, {3, status.CauseCertificate, true}, {3, status.CauseReload, true},
		{4, status.CauseOperator, false}, {5, status.CauseExit, false}, {12, status.CauseExit, false}, {19, status.CauseExit, false},
	} {
		err := loop.after(status.Recovery{Time: start.Add(time.Duration(end.minute) * time.Minute), Cause: end.cause, Detail: "FATAL ERROR: why"})
		if (err != nil) != end.problem || err != nil && !strings.Contains(err.Error(), "FATAL ERROR: why") {
			t.Errorf("in minute %d, have %v", end.minute, err)
		}
	}
	if loop.after(status.Recovery{Time: start.Add(20 * time.Minute), Cause: status.CauseCrash}) == nil {
		t.Error("three ends within eight minutes are no problem")
	}
	if loop.whileReady(13*time.Minute) == nil || loop.whileReady(14*time.Minute) != nil {
		t.Error("after ends that were seven minutes apart, a pluto should have to last for fourteen")
	}
	if err := loop.after(status.Recovery{Time: start.Add(35 * time.Minute), Cause: status.CauseCertificate}); err != nil {
		t.Errorf("a renewal has brought the problem back: %v", err)
	}
}
