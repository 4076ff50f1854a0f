package supervisor

import (
	"slices"
	"testing"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
)

func TestACrossingGetsOneRekey(t *testing.T) {
	var w crossingWatch
	began, lasting := time.Now(), []state.Crossing{{Name: "lasting", Parent: 1}}
	due := w.due(began, append(slices.Clone(lasting), state.Crossing{Name: "brief", Parent: 2}))
	if due = append(due, w.due(began.Add(crossingLull/2), lasting)...); due != nil || !w.waiting() {
		t.Errorf("within the lull: %q due, and waiting is %v", due, w.waiting())
	}
	for i := range 3 {
		due = append(due, w.due(began.Add(crossingLull<<i), lasting)...)
	}
	if !slices.Equal(due, []string{"lasting"}) || w.waiting() {
		t.Errorf("after the lull: %q due, and waiting is %v", due, w.waiting())
	}
}

func TestOnlyAnIgnoredRekeyCostsThePeersTunnels(t *testing.T) {
	child := whack.State{Serial: 2, Name: "c", Parent: 1, SAs: []xfrm.SAID{{SPI: 20}, {SPI: 21}}}
	request := whack.State{Serial: 3, Name: "c", Parent: 1, Retransmitting: true}
	for name, c := range map[string]struct {
		others   []whack.State
		received uint64
		want     int
	}{
		"timer on the request":    {[]whack.State{request}, 0, 1},
		"timer on the IKE SA":     {[]whack.State{{Serial: 1, Name: "c", Retransmitting: true}}, 0, 1},
		"timer on another IKE SA": {[]whack.State{{Serial: 9, Name: "c", Retransmitting: true}}, 0, 0},
		"refused":                 {nil, 0, 0},
		"slow, and uses the SA":   {[]whack.State{request}, 100, 0},
		"cured by the peer":       {[]whack.State{request, {Serial: 4, Name: "c", Parent: 9, SAs: []xfrm.SAID{{SPI: 40}, {SPI: 41}}}}, 0, 0},
	} {
		var w crossingWatch
		began, states := time.Now(), append([]whack.State{child}, c.others...)
		found := state.Findings{Connections: map[string]*state.Observation{"c": {
			Peers: []state.Peering{{Name: "c", Peer: onePeer}},
			Usage: []state.Usage{{SPI: 20, Bytes: 500}, {SPI: 21, Inbound: true, Bytes: c.received}},
		}}}
		w.noteRekey(began, "c", states[:1])
		early, late := w.unanswered(began.Add(rekeyPatience/2), found, states), w.unanswered(began.Add(rekeyPatience), found, states)
		if len(early) > 0 || len(late) != c.want || w.waiting() {
			t.Errorf("%s: %v early and %v in time, and waiting is %v", name, early, late, w.waiting())
		}
	}
}
