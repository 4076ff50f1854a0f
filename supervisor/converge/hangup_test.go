package converge

import (
	"net/netip"
	"testing"
	"time"

	"pluto-supervisor/state"
)

func TestAConnectionThatIsOnlyLoadedIsTakenDownWhenTheTunnelThatWeMadeEnds(t *testing.T) {
	for name, tt := range map[string]struct {
		route state.Wish
		// next is what follows the tunnel, if anything does.
		next state.Tunnel
		want []string
	}{
		"the peer hangs up":        {want: []string{"down after 0s", "unroute after 1s"}},
		"it is meant to be routed": {route: state.Yes, want: []string{"down after 0s"}},
		"pluto has called again":   {next: state.Tunnel{ID: 2}, want: []string{"down after 0s", "unroute after 1s"}},
		"the peer has called":      {next: state.Tunnel{ID: 2, Answered: true}},
		"pluto has rekeyed":        {next: state.Tunnel{ID: 1}},
	} {
		r := newRig(t, "5.2")
		r.planner, r.facts.Survey = New(r.planner.options), 0
		r.entry.Peers, r.entry.Role, r.entry.Route, r.conn.Routed = []netip.Addr{peer}, state.Initiator, tt.route, tt.route == state.Yes
		r.want(name+", after the crash", r.run(time.Second), "initiate after 0s")
		r.conn.Up = true
		r.establish()
		r.facts.Found.Connections["c"].Tunnels = map[netip.Addr]state.Tunnel{peer: {ID: 1}}
		r.want(name+", with the tunnel", r.run(time.Minute))

		r.facts.States, r.facts.Found.Connections = nil, map[string]*state.Observation{"c": {Tunnels: map[netip.Addr]state.Tunnel{peer: tt.next}}}
		r.want(name, r.run(time.Hour), tt.want...)
	}
}
