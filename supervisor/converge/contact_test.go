package converge

import (
	"net/netip"
	"slices"
	"testing"

	"pluto-supervisor/internal/whack"
)

func TestARenewalTakesInOnlyWhatSharesAnIKESA(t *testing.T) {
	var connections []whack.Connection
	for _, name := range []string{"lyon", "guest", "paris"} {
		connections = append(connections, whack.Connection{Name: name, Parsed: true, Remote: whack.End{Host: netip.MustParseAddr("192.0.2.2")}})
	}
	facts := Facts{Loaded: whack.NewLoaded(connections), States: []whack.State{
		{Serial: 1, Name: "paris"}, {Serial: 2, Name: "paris", Parent: 1},
		{Serial: 3, Name: "lyon"}, {Name: "guest", Parent: 3}, {Name: "lyon", Parent: 3},
	}}
	if have := facts.PlanRenewal("lyon", connections[:1]).Ending; !slices.Equal(have, []string{"guest", "lyon"}) {
		t.Errorf("have %v", have)
	}
}
