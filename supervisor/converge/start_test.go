package converge

import (
	"testing"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/state/intent"
)

func TestANewPlutoGetsOnlyWhatTheIntentAllows(t *testing.T) {
	setup := pluto.Setup{Applied: &libreswan.Config{}, Autos: map[string]libreswan.Auto{"c": libreswan.AutoStart}}
	bridgeOf := func(name string) []state.Kept {
		k := state.Kept{Bridged: true}
		k.Name = name
		return []state.Kept{k}
	}
	const config, client = intent.FromConfig, intent.FromWhack
	recordedFor := func(build string) intent.Recording { return intent.Recording{Requests: [][]byte{{1}}, Build: build} }
	for name, tt := range map[string]struct {
		entries []intent.Entry
		kept    []state.Kept
		want    pluto.Treatment
	}{
		"untouched":                  {[]intent.Entry{{Name: "c", Origin: config}}, nil, pluto.AsConfigured},
		"bridged":                    {nil, bridgeOf("c/1x1"), pluto.HoldStart},
		"a bridge without a name":    {nil, bridgeOf(""), pluto.HoldStart},
		"taken down, and bridged":    {[]intent.Entry{{Name: "c", Origin: config, Up: intent.No}}, bridgeOf("c"), pluto.OnlyLoad},
		"deleted":                    {[]intent.Entry{{Name: "c", Origin: config, Deleted: true}}, nil, pluto.Withhold},
		"one of its subnets is":      {[]intent.Entry{{Name: "c/1x1", Origin: config, Deleted: true}, {Name: "c/1x2", Origin: config}}, nil, pluto.AsConfigured},
		"a client has redefined it":  {[]intent.Entry{{Name: "c", Origin: client, Recording: recordedFor("this")}}, nil, pluto.Withhold},
		"that can't be sent to this": {[]intent.Entry{{Name: "c", Origin: client, Recording: recordedFor("other")}}, nil, pluto.OnlyLoad},
	} {
		if have := PlanLaunch(tt.entries, tt.kept, setup, "this").Treatment("c"); have != tt.want {
			t.Errorf("%s: have treatment %d; want %d", name, have, tt.want)
		}
	}
}

func TestOnlyStartsThatNoPlanWouldMakeAreLeftToPluto(t *testing.T) {
	plain, template := whack.Connection{Name: "c", Parsed: true, Remote: whack.End{Host: peer}}, whack.Connection{Name: "c/1x1", Parsed: true}
	twin := template
	twin.Name = "c/1x2"
	held := map[string]whack.Request{"c": {Name: "c"}}
	for want, connections := range [][]whack.Connection{{plain}, {template, twin}} {
		if have := StartsForPluto(whack.NewLoaded(connections), held); len(have) != want || len(held) != 1 {
			t.Errorf("for %v: have %v, and %v is still held", connections, have, held)
		}
	}
}

func TestHowAFirstPlanIsSent(t *testing.T) {
	load, route, down := Action{Op: status.ActionLoad}, Action{Op: status.ActionRoute}, Action{Op: status.ActionDown}
	for name, tt := range map[string]struct {
		actions      []Action
		afterFailure bool
		batch        int
		canWait      bool
	}{
		"nothing":         {nil, false, 0, false},
		"routes":          {[]Action{route, route}, false, 2, true},
		"after a failure": {[]Action{route, route}, true, 0, true},
		"up to a down":    {[]Action{load, route, down, route}, false, 2, false},
		"a down first":    {[]Action{down, route}, false, 0, false},
	} {
		batch, canWait := Batch(tt.actions, tt.afterFailure), Plan{Actions: tt.actions}.CanWait()
		if batch != tt.batch || canWait != tt.canWait {
			t.Errorf("%s: a batch of %d; can wait: %v", name, batch, canWait)
		}
	}
}
