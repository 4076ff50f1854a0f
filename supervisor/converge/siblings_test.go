package converge

import (
	"net/netip"
	"testing"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
)

func TestOnlyWhatEndedWithAnothersIKESAIsDropped(t *testing.T) {
	to := func(name string, host netip.Addr) (c whack.Connection) {
		c.Name, c.Remote.Host = name, host
		return c
	}
	roster := state.NewRoster([]whack.Connection{to("c", peer), to("sibling", peer), to("stranger", late)})
	ike := func(name string) whack.State {
		return whack.State{Serial: 1, Name: name, Phase: "STATE_V2_ESTABLISHED_IKE_SA"}
	}
	child := func(phase string) whack.State { return whack.State{Serial: 2, Name: "c", Phase: "STATE_V2_" + phase} }
	sent := child("NEW_CHILD_I1")
	type states = []whack.State
	for name, c := range map[string]struct {
		before, after states
		want          int
	}{
		"sent":                   {states{ike("sibling"), sent}, nil, 1},
		"queued":                 {states{ike("sibling"), child("NEW_CHILD_I0")}, nil, 1},
		"asked twice":            {states{ike("sibling"), sent, child("NEW_CHILD_I0")}, nil, 1},
		"established":            {states{ike("sibling"), {Serial: 2, Name: "c", SAs: make([]xfrm.SAID, 2)}}, nil, 1},
		"refused":                {states{ike("sibling"), sent}, states{ike("sibling")}, 0},
		"rescheduled":            {states{ike("sibling"), sent}, states{{Name: "c", Parent: 3}}, 0},
		"the owner of the SA":    {states{ike("c"), sent}, nil, 0},
		"another peer's SA":      {states{ike("stranger"), sent}, nil, 0},
		"the peer's own request": {states{ike("sibling"), child("NEW_CHILD_R0")}, nil, 0},
		"never established":      {states{{Serial: 1, Name: "sibling", Phase: "STATE_V2_PARENT_I1"}, sent}, nil, 0},
	} {
		if have := droppedSiblings(roster, c.before, c.after); len(have) != c.want || c.want > 0 && !have["c"] {
			t.Errorf("%s: have %+v", name, have)
		}
	}
}
