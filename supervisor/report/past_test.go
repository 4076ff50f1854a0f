package report

import (
	"testing"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/state"
	"pluto-supervisor/supervisor/converge"
)

func TestAHandoverShowsAsBridgedUntilASurveyHasSeenIt(t *testing.T) {
	cases := []struct {
		name    string
		traffic health.Traffic
		// seeming is the state by the old survey once the bridge has gone, and shown what the status makes of that.
		seeming, shown, surveyed health.ConnectionState
	}{
		{"handed over", health.Protected, health.Loaded, health.Bridged, health.Up},
		{"handed over, and lost again", health.Protected, health.Negotiating, health.Bridged, health.Routed},
		{"the bridge has run out", health.Blocked, health.Routed, health.Routed, health.Routed},
		{"fenced", health.Protected, health.Fenced, health.Fenced, health.Fenced},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			var p past
			at := func(second int) time.Time { return time.Unix(int64(second), 0) }
			note := func(seeming health.ConnectionState, surveyedAt, now int) health.ConnectionState {
				line := health.Connection{State: seeming, Traffic: c.traffic}
				p.noteState(&line, converge.Facts{Roster: &state.Roster{}, Time: at(surveyedAt)}, at(now))
				return line.State
			}
			note(health.Bridged, 1, 2)
			for now := 3; now <= 4; now++ {
				if have := note(c.seeming, 1, now); have != c.shown {
					t.Errorf("before the survey: have %s, want %s", have, c.shown)
				}
			}
			if have := note(c.surveyed, 5, 6); have != c.surveyed {
				t.Errorf("after the survey: have %s, want %s", have, c.surveyed)
			}
		})
	}
}
