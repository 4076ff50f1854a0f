package state

import (
	"errors"
	"testing"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
)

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

func TestAFlushThatIsInferredDuringAPollOutdatesIt(t *testing.T) {
	m, conns := &model{}, []conn{{number: 0}}
	m.establish(&conns[0], 16389, 100)
	k := newKeeper(m, "")
	_, err := poll(k, conns, conns)
	must(t, err)

	_, err = k.Poll(func(bool) (*whack.Loaded, []whack.State, error) {
		m.Policies = nil
		k.NoteLostEvents()
		_, guardErr := k.Guard(true)
		return whack.NewLoaded([]whack.Connection{conns[0].listed()}), nil, guardErr
	}, func(string) bridge.Intent { return bridge.Intent{Known: true} })
	if !errors.Is(err, ErrOutdated) {
		t.Errorf("a poll with a dump from before the flush ends with %v", err)
	}
}
