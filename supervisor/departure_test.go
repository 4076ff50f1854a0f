package supervisor

import (
	"testing"
	"testing/synctest"
	"time"

	"pluto-supervisor/internal/rundir"
)

func TestOnlyTheLastHoldOfALeftNodeCleansUp(t *testing.T) {
	const second, never = time.Second, time.Hour
	for name, c := range map[string]struct {
		// The gateway is away between these two, and the successor comes at the third.
		leaves, returns, successor time.Duration
		last                       bool
		after                      time.Duration
	}{
		"an uninstall":                       {2 * second, never, never, true, 62 * second},
		"a gateway that had gone before":     {0, never, never, true, 60 * second},
		"a gateway that is slow to go":       {59 * second, never, never, true, 119 * second},
		"a rollout":                          {0, never, 0, false, 0},
		"both pods deleted":                  {second, never, 20 * second, false, 20 * second},
		"only hold removed":                  {never, never, never, false, 60 * second},
		"hold removed in a gateway rollout":  {50 * second, 100 * second, never, false, 100 * second},
		"a successor just before the finish": {0, never, 59 * second, false, 59 * second},
	} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			last := departure{
				patience:     time.Minute,
				hasSuccessor: func() bool { return time.Since(began) >= c.successor },
				hasGateway:   func() bool { return time.Since(began) < c.leaves || time.Since(began) >= c.returns },
			}.isLast()
			if took := time.Since(began); last != c.last || (took-c.after).Abs() > second {
				t.Errorf("%s: have %v after %v, want %v after %v", name, last, took, c.last, c.after)
			}
		})
	}
}

func TestOfHoldsThatAllStopOneIsLeftWithTheJob(t *testing.T) {
	dir := rundir.Dir(t.TempDir() + "/run")
	start := func() presence {
		p, err := announce(dir)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { p.file.Close() })
		return p
	}
	older, newer := start(), start()
	if !older.yield() {
		t.Error("the older hold doesn't see its successor")
	}
	if newer.yield() {
		t.Error("the newer hold takes one that is leaving for a successor")
	}
	late := start()
	if !newer.yield() {
		t.Error("a hold that comes during the wait is not seen")
	}
	late.file.Close()
	if newer.yield() {
		t.Error("a hold that was killed still counts")
	}
}
