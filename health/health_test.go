package health

import (
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/proc"
)

func TestSlowIsNotHung(t *testing.T) {
	const never = 1000
	asleep := proc.Stat{State: 'S'}
	for name, tt := range map[string]struct {
		sign      func(second int) Sign
		hungAfter int
	}{
		"deadlocked":               {func(int) Sign { return Sign{Stat: asleep} }, 10},
		"stopped during updown":    {func(int) Sign { return Sign{Stat: proc.Stat{State: 'T'}, Children: []proc.Stat{asleep}} }, 10},
		"its updown is stopped":    {func(int) Sign { return Sign{Stat: asleep, Children: []proc.Stat{{State: 'T'}}} }, 10},
		"its updown never ends":    {func(int) Sign { return Sign{Stat: asleep, Children: []proc.Stat{asleep}} }, 120},
		"starved":                  {func(int) Sign { return Sign{Stat: proc.Stat{State: 'R'}} }, 120},
		"spinning":                 {func(s int) Sign { return Sign{Stat: proc.Stat{State: 'S', CPU: uint64(s)}} }, 120},
		"works, then deadlocks":    {func(s int) Sign { return Sign{Stat: proc.Stat{State: 'S', CPU: uint64(min(s, 30))}} }, 40},
		"its lookup never ends":    {func(int) Sign { return Sign{Stat: asleep, Waiting: true} }, 120},
		"one lookup after another": {func(s int) Sign { return Sign{Stat: asleep, Waiting: true, MovedOn: s%20 == 0} }, never},
		"one script after another": {func(s int) Sign { return Sign{Stat: asleep, Children: []proc.Stat{asleep}, MovedOn: s%4 == 0} }, never},
		"stopped during a lookup":  {func(int) Sign { return Sign{Stat: proc.Stat{State: 'T'}, Waiting: true, MovedOn: true} }, 10},
		"answers others, slowly":   {func(s int) Sign { return Sign{Stat: asleep, Heard: s%9 == 0} }, never},
	} {
		watch, second := HangWatch{Timeout: 10 * time.Second}, 1
		for second < never && watch.Look(time.Second, tt.sign(second)) == "" {
			second++
		}
		if second != tt.hungAfter {
			t.Errorf("%s: hung after %d s, want %d", name, second, tt.hungAfter)
		}
	}
}

func TestVerdicts(t *testing.T) {
	now := time.Now()
	failing := func(f *Facts) { f.State, f.Pluto.Error, f.AwaySince = Backoff, "bad config", now.Add(-time.Hour) }
	for name, tt := range map[string]struct {
		change                 func(*Facts)
		live, ready, converged bool
	}{
		"all is well":            {func(*Facts) {}, true, true, true},
		"a peer is down":         {func(f *Facts) { f.Connections = []Connection{{Wanted: true, State: Negotiating}} }, true, true, false},
		"on demand, and idle":    {func(f *Facts) { f.Connections = []Connection{{State: Routed}, {State: Fenced}} }, true, true, true},
		"on a bridge":            {func(f *Facts) { f.Connections = []Connection{{State: Bridged}} }, true, true, false},
		"pluto is silent":        {func(f *Facts) { f.Silence = 5 * time.Second }, true, false, false},
		"told not to listen":     {func(f *Facts) { f.Deaf = true }, true, false, false},
		"failing, with traffic":  {func(f *Facts) { failing(f); f.BridgedSAs = 2 }, true, false, false},
		"failing, with none":     {failing, false, false, false},
		"the loop has got stuck": {func(f *Facts) { f.Beat = now.Add(-time.Hour) }, false, true, true},
	} {
		f := Facts{Status: Status{State: Running}, Beat: now}
		tt.change(&f)
		for i, v := range []Verdict{f.live(now), f.ready(), f.converged()} {
			if v.OK != []bool{tt.live, tt.ready, tt.converged}[i] || v.OK != (v.Reason == "") {
				t.Errorf("%s: verdict %d is %v", name, i, v)
			}
		}
	}
}

func TestHistoryIsBounded(t *testing.T) {
	board := NewBoard("test")
	for range 100 {
		board.Recover(Recovery{Cause: CauseCrash})
	}
	if s := board.Status(); s.Restarts != 100 || len(s.Recoveries) != keptRecoveries {
		t.Errorf("%d restarts, %d recoveries", s.Restarts, len(s.Recoveries))
	}
}

func TestANameCannotForgeARow(t *testing.T) {
	var table strings.Builder
	if err := (Status{Connections: []Connection{{Name: "a\nforged\tup\x1b[2J"}}}).WriteTable(&table); err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(table.String(), `"a\nforged\tup\x1b[2J"`) {
		t.Errorf("have\n%s", table.String())
	}
}
