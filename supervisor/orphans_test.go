package supervisor

import (
	"net/netip"
	"testing"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

func TestOnlyARequestThatEndedWithAnIKESAIsAnOrphan(t *testing.T) {
	to := func(name string, peer netip.Addr) (c whack.Connection) {
		c.Name, c.Remote.Host = name, peer
		return c
	}
	roster := state.NewRoster([]whack.Connection{to("c", onePeer), to("sibling", onePeer), to("stranger", otherPeer)})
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
		"refused":                {states{ike("sibling"), sent}, states{ike("sibling")}, 0},
		"rescheduled":            {states{ike("sibling"), sent}, states{{Name: "c", Parent: 3}}, 0},
		"the owner of the SA":    {states{ike("c"), sent}, nil, 0},
		"another peer's SA":      {states{ike("stranger"), sent}, nil, 0},
		"the peer's own request": {states{ike("sibling"), child("NEW_CHILD_R0")}, nil, 0},
		"never established":      {states{{Serial: 1, Name: "sibling", Phase: "STATE_V2_PARENT_I1"}, sent}, nil, 0},
	} {
		if have := orphans(roster, c.before, c.after); len(have) != c.want || c.want > 0 && have[0].Name != "c" {
			t.Errorf("%s: have %+v", name, have)
		}
	}
}
