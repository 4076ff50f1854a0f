package intent

import (
	"testing"

	"pluto-supervisor/internal/whack"
)

func TestOnlyAResumeThatHoldsKeepsAConnectionClosedForItsTunnel(t *testing.T) {
	l := open(t, t.TempDir())
	defer l.Close()
	add(l, "c")
	l.Record(Request{Ops: whack.Initiate, Name: "c"})
	suspend := func(suspended bool) (undo func()) { return l.Suspend(l.Reach("c"), suspended) }
	want := func(after string, suspended, resuming bool) {
		t.Helper()
		if e, _ := l.Get("c"); e.Suspended != suspended || e.Resuming != resuming {
			t.Errorf("after %s it is suspended: %v, and resuming: %v", after, e.Suspended, e.Resuming)
		}
	}

	suspend(true)()
	want("a suspension that was undone", false, false)
	suspend(true)
	suspend(false)()
	want("a resume that was undone", true, false)
	suspend(false)
	want("a resume", false, true)
	suspend(false)
	want("a second resume", false, true)
}
