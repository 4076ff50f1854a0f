package converge

import (
	"net/netip"
	"testing"
	"time"

	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
)

func TestAConnectionThatIsOnlyLoadedIsTakenDownWhenTheTunnelThatWeMadeEnds(t *testing.T) {
	for name, tt := range map[string]struct {
		route intent.Choice
		// next is what follows the tunnel, if anything does.
		next bridge.Tunnel
		want []string
	}{
		"the peer hangs up":        {want: []string{"down after 0s", "unroute after 1s"}},
		"it is meant to be routed": {route: intent.Yes, want: []string{"down after 0s"}},
		"pluto has called again":   {next: bridge.Tunnel{ID: 2}, want: []string{"down after 0s", "unroute after 1s"}},
		"the peer has called":      {next: bridge.Tunnel{ID: 2, Answered: true}},
		"pluto has rekeyed":        {next: bridge.Tunnel{ID: 1}},
	} {
		r := newRig(t, "5.2")
		r.planner, r.facts.Poll = New(r.planner.options), 0
		r.entry.Peers, r.entry.Role, r.entry.Route, r.conn.Routed = []netip.Addr{peer}, bridge.Initiator, tt.route, tt.route == intent.Yes
		r.want(name+", after the crash", r.run(time.Second), "initiate after 0s")
		r.conn.Up = true
		r.establish()
		r.facts.Found.Connections["c"].Tunnels = map[netip.Addr]bridge.Tunnel{peer: {ID: 1}}
		r.want(name+", with the tunnel", r.run(time.Minute))

		r.facts.States, r.facts.Found.Connections = nil, map[string]*bridge.Observation{"c": {Tunnels: map[netip.Addr]bridge.Tunnel{peer: tt.next}}}
		r.want(name, r.run(time.Hour), tt.want...)
	}
}
