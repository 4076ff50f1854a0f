package supervisor

import (
	"testing"
	"time"

	"pgregory.net/rapid"
)

func TestLifecycleOverAnyHistory(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		kinds := map[string]ending{
			"stable": {readyFor: time.Hour}, "brief": {readyFor: time.Second}, "unready": {}, "refused": {refused: true}, "asked": {asked: true},
		}
		var h history
		last, unready := "asked", 0
		var lastDelay time.Duration
		for _, kind := range rapid.SliceOf(rapid.SampledFrom([]string{"stable", "brief", "unready", "unready", "refused", "asked"})).Draw(t, "endings") {
			delay, refuse := h.after(kinds[kind])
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

func TestDebouncerWaitsForAChangeToHold(t *testing.T) {
	d := debouncer{acted: "a"}
	have := ""
	for _, look := range "aabcccaab" {
		if d.settled(string(look)) {
			have += string(look)
		}
	}
	if have != "ca" {
		t.Errorf("acted on %q", have)
	}
}
