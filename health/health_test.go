package health

import (
	"bytes"
	"encoding/json"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

func TestVerdicts(t *testing.T) {
	now := time.Now()
	failing := func(f *Facts) {
		f.State, f.Pluto.Error, f.AwaySince = status.Backoff, "bad config", now.Add(-time.Hour)
	}
	for name, tt := range map[string]struct {
		change                 func(*Facts)
		live, ready, converged bool
	}{
		"all is well":            {func(*Facts) {}, true, true, true},
		"a peer is down":         {func(f *Facts) { f.Connections = []status.Connection{{Wanted: true, State: status.Negotiating}} }, true, true, false},
		"on demand, and idle":    {func(f *Facts) { f.Connections = []status.Connection{{State: status.Routed}, {State: status.Fenced}} }, true, true, true},
		"on a bridge":            {func(f *Facts) { f.Connections = []status.Connection{{State: status.Bridged}} }, true, true, false},
		"pluto is silent":        {func(f *Facts) { f.Silence = 5 * time.Second }, true, false, false},
		"told not to listen":     {func(f *Facts) { f.Deaf = true }, true, false, false},
		"failing, with traffic":  {func(f *Facts) { failing(f); f.BridgedSAs = 2 }, true, false, false},
		"failing, with none":     {failing, false, false, false},
		"the loop has got stuck": {func(f *Facts) { f.Beat = now.Add(-time.Hour) }, false, true, true},
	} {
		f := Facts{Status: status.Status{State: status.Running}, Beat: now}
		tt.change(&f)
		for i, v := range []status.Verdict{f.live(now), f.ready(), f.converged()} {
			if v.OK != []bool{tt.live, tt.ready, tt.converged}[i] || v.OK != (v.Reason == "") {
				t.Errorf("%s: verdict %d is %v", name, i, v)
			}
		}
	}
}

func TestHistoryIsBounded(t *testing.T) {
	board := NewBoard("test")
	for range 100 {
		board.Recover(status.Recovery{Cause: status.CauseCrash})
	}
	if s := board.Status(); s.Restarts != 100 || len(s.Recoveries) != keptRecoveries {
		t.Errorf("%d restarts, %d recoveries", s.Restarts, len(s.Recoveries))
	}
}

func TestTheStatusIsStreamedAsItWouldBeEncoded(t *testing.T) {
	for n := range 3 {
		s := status.Status{Connections: []status.Connection{}, Version: "\n  \"connections\": ["}
		for range n {
			s.Connections = append(s.Connections, status.Connection{Name: "<c>", LastError: status.Failure{Time: time.Now(), Reason: whack.Selectors}})
		}
		want, _ := json.MarshalIndent(s, "", "  ")
		var have bytes.Buffer
		if err := writeStatus(&have, s, true); err != nil || have.String() != string(want)+"\n" {
			t.Errorf("have %v, and\n%swant\n%s", err, &have, want)
		}
	}
}
