package converge

import (
	"testing"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

func TestOnlyAnExchangeWithoutATimerIsWedged(t *testing.T) {
	const request, established = "STATE_V2_NEW_CHILD_I1", "STATE_V2_ESTABLISHED_IKE_SA"
	// 4.x lists no parent.
	for _, parent := range []int{0, 1} {
		child := whack.State{Serial: 3, Name: "c2", Phase: request, Parent: parent}
		for name, tt := range map[string]struct {
			other  whack.State
			wedged bool
		}{
			"no timer":                {whack.State{Serial: 1, Phase: established}, true},
			"a timer on another peer": {whack.State{Serial: 9, Phase: "STATE_V2_PARENT_I1", Retransmitting: true}, true},
			"the peer is unreachable": {whack.State{Serial: 1, Phase: established, Retransmitting: true}, false},
			"it waits for a sibling":  {whack.State{Serial: 2, Phase: request, Parent: parent, Retransmitting: true}, false},
		} {
			watch := wedgeWatch{}
			start, states := time.Now(), []whack.State{tt.other, child}
			if early, late := watch.look(start, states), watch.look(start.Add(time.Minute), states); len(early) > 0 || late["c2"].Equal(start) != tt.wedged {
				t.Errorf("%s, with parent %d: have %v, then %v", name, parent, early, late)
			}
		}
	}
}

// The listing is 5.2's, of a peer that lets port 500 through and drops port 4500.
func TestOnlyVersionsThatCanWedgeAreRestarted(t *testing.T) {
	for version, want := range map[libreswan.Version][]string{"5.2": nil, "4.10": {"restart after 20s"}} {
		r := newRig(t, version)
		r.facts.States = whack.ParseListing(`#1: "c":4500 IKE_AUTH_I (sent IKE_AUTH request); RETRANSMIT in 0s; idle;
#2: "c":4500 NEW_CHILD_I1 (sent CREATE_CHILD_SA request for new IPsec SA); eroute owner; idle;`).States
		r.want(string(version), r.run(24*time.Second), want...)
	}
}

func TestAWedgeRestartsPlutoOnceInTenMinutes(t *testing.T) {
	r := newRig(t, "4.10")
	r.planner.options.LastRestart = r.now.Add(-time.Minute)
	r.facts.States = []whack.State{{Serial: 2, Name: "c", Phase: "STATE_V2_NEW_CHILD_I1"}}
	r.want("after a restart", r.run(9*time.Minute+time.Second), string(status.ActionRestart)+" after 9m0s")
}
