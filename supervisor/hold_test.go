package supervisor

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"pluto-supervisor/internal/xfrm"
)

func TestTheHoldHeedsPlainPoliciesOnlyAfterAnSA(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		subnet := netip.MustParsePrefix("10.0.0.0/24")
		plain, guard := xfrm.Event{Selector: xfrm.Selector{Src: subnet}}, xfrm.Event{Selector: xfrm.Selector{Src: subnet, User: 1}}
		var filter tunnelEvents
		for i, step := range []struct {
			after time.Duration
			event xfrm.Event
			want  bool
		}{
			{0, plain, false}, {0, xfrm.Event{Kind: xfrm.SAAdded}, true}, {6 * time.Second, plain, true}, {6 * time.Second, plain, false},
			{0, guard, true}, {time.Minute, xfrm.Event{Kind: xfrm.Lost}, true},
		} {
			if time.Sleep(step.after); filter.takes(step.event) != step.want {
				t.Errorf("step %d: want %v", i, step.want)
			}
		}
	})
}
