package state

import "testing"

func TestAFlushWhileTheWatcherIsDownFencesNothing(t *testing.T) {
	m, conns := &model{}, []conn{{number: 0}}
	m.establish(&conns[0], 16389, 100)
	k := newKeeper(m, "")
	k.NoteDeaf(true)
	for range 2 { // a poll uses up a single loss of events, but not an outage
		_, err := poll(k, conns, conns)
		must(t, err)
	}
	m.Policies = nil
	found, err := poll(k, conns, conns)
	must(t, err)
	if len(found.Fenced) > 0 || m.Send(conns[0].selector()) == cleartext {
		t.Errorf("the poll finds %+v", found)
	}
}
