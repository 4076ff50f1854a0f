package converge

import (
	"testing"

	"pluto-supervisor/state/bridge"
)

func TestWhatWasUpCountsAsMeantToBeUpUntilAPlanHasSeenIt(t *testing.T) {
	wasUp := bridge.Intent{Known: true, WasUp: true}
	for name, tt := range map[string]struct {
		asked                 bridge.Intent
		firstPoll, unread, up bool
	}{
		"in the first poll":    {asked: wasUp, firstPoll: true, up: true},
		"later, with no debt":  {asked: wasUp},
		"it is fenced":         {asked: bridge.Intent{Known: true, WasUp: true, Fenced: true}, firstPoll: true},
		"a client asked":       {asked: bridge.Intent{Known: true, Up: true}, up: true},
		"requests pass unread": {asked: bridge.Intent{Known: true, Up: true}, firstPoll: true, unread: true},
	} {
		if have := New(Options{}).IntentOf("c", tt.asked, tt.firstPoll, tt.unread); have.Up != tt.up {
			t.Errorf("%s: have %+v", name, have)
		}
	}
}
