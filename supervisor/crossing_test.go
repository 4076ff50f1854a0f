package supervisor

import (
	"fmt"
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
	if due = append(due, w.due(began.Add(crossingLull/2), lasting)...); due != nil || !w.next().Equal(began.Add(crossingLull)) {
		t.Errorf("within the lull: %q due, and the next at %v", due, w.next())
	}
	for i := range 3 {
		due = append(due, w.due(began.Add(crossingLull<<i), lasting)...)
	}
	if !slices.Equal(due, []string{"lasting"}) || !w.next().IsZero() {
		t.Errorf("after the lull: %q due, and the next at %v", due, w.next())
	}
}

func TestWhatFollowsAnUnansweredRekey(t *testing.T) {
	child := whack.State{Serial: 2, Name: "c", Parent: 1, SAs: []xfrm.SAID{{SPI: 20}, {SPI: 21}}}
	request := whack.State{Serial: 3, Name: "c", Parent: 1, Retransmitting: true}
	lost := []string{"lost c after 10s"}
	for name, c := range map[string]struct {
		others   []whack.State
		received uint64
		want     []string
	}{
		"timer on the request":    {[]whack.State{request}, 0, lost},
		"another SA":              {[]whack.State{request, {Name: "c", Parent: 9, SAs: []xfrm.SAID{{SPI: 10}, {SPI: 11}}}}, 0, []string{"demote #2 after 2s"}},
		"timer on the IKE SA":     {[]whack.State{{Serial: 1, Name: "c", Retransmitting: true}}, 0, lost},
		"timer on another IKE SA": {[]whack.State{{Serial: 9, Name: "c", Retransmitting: true}}, 0, nil},
		"refused":                 {nil, 0, nil},
		"slow, and uses the SA":   {[]whack.State{request}, 100, nil},
		"cured by the peer":       {[]whack.State{request, {Serial: 4, Name: "c", Parent: 9, SAs: []xfrm.SAID{{SPI: 40}, {SPI: 41}}}}, 0, nil},
	} {
		var w crossingWatch
		began, states := time.Now(), append([]whack.State{child}, c.others...)
		found := state.Findings{Connections: map[string]*state.Observation{"c": {
			Peers: []state.Peering{{Name: "c", Peer: onePeer}},
			Usage: []state.Usage{{SPI: 20, Bytes: 500}, {SPI: 21, Inbound: true, Bytes: c.received}},
		}}}
		w.noteRekey(began, "c", states[:1])
		var did []string
		for after := time.Duration(0); after < time.Minute; after += time.Second {
			demote, lost := w.unanswered(began.Add(after), found, states)
			for _, child := range demote {
				did = append(did, fmt.Sprintf("demote #%d after %v", child.Serial, after))
			}
			for _, p := range lost {
				did = append(did, fmt.Sprintf("lost %s after %v", p.Name, after))
			}
		}
		if !slices.Equal(did, c.want) || !w.next().IsZero() {
			t.Errorf("%s: have %q, and the next at %v; want %q", name, did, w.next(), c.want)
		}
	}
}
