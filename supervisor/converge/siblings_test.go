package converge

import (
	"testing"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/intent"
)

func TestOnlyWhatWasUnderAnothersIKESAIsInitiatedAtOnce(t *testing.T) {
	ike := func(name, phase string) whack.State {
		return whack.State{Serial: 1, Name: name, Phase: "STATE_V2_" + phase}
	}
	own, siblings := ike("c", "ESTABLISHED_IKE_SA"), ike("sibling", "ESTABLISHED_IKE_SA")
	request := whack.State{Serial: 2, Name: "c", Phase: "STATE_V2_NEW_CHILD_I1", Retransmitting: true}
	child := whack.State{Serial: 2, Name: "c", Parent: 1, Phase: "STATE_V2_ESTABLISHED_CHILD_SA", SAs: make([]xfrm.SAID, 2)}
	peers := whack.State{Serial: 3, Name: "c", Phase: own.Phase}
	type states = []whack.State
	for name, tt := range map[string]struct {
		listings []states
		dropped  bool
	}{
		"a request":                              {[]states{{siblings, request}, nil}, true},
		"it outlasts the IKE SA":                 {[]states{{siblings, request}, {request}, nil}, true},
		"a Child SA":                             {[]states{{siblings, child}, nil}, true},
		"a request that none saw":                {[]states{{siblings}}, true},
		"it waits for a new IKE SA":              {[]states{{siblings, request}, {{Name: "c", Parent: 3}}}, false},
		"the owner of the IKE SA":                {[]states{{own, child}, nil}, false},
		"its own exchange has ended":             {[]states{{siblings, ike("c", "PARENT_I1")}, {siblings}}, false},
		"the peer's exchange supersedes its own": {[]states{{ike("c", "PARENT_I1")}, {ike("c", "PARENT_I1"), peers}, {peers}}, true},
		"the peer's exchange brings a Child SA":  {[]states{{ike("c", "PARENT_I1")}, {peers, {Serial: 4, Name: "c", Parent: 3, Phase: child.Phase, SAs: child.SAs}}}, false},
		"its Child SA is refused":                {[]states{{ike("c", "PARENT_I1")}, {own}}, false},
		"nothing is known":                       {[]states{nil}, false},
	} {
		r := newRig(t, "4.10")
		r.entry.Up, r.conn.Up = intent.Yes, true
		var did []string
		for _, r.facts.States = range tt.listings {
			did = append(did, r.run(3*time.Second)...)
		}
		if (len(did) > 0) != tt.dropped {
			t.Errorf("%s: have %q", name, did)
		}
	}
}
