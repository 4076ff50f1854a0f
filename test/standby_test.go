package test

import (
	"fmt"
	"testing"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// Pluto gives a pair of subnets to one connection at a time, so a second section on them has no trap until the first lets go.
func TestAStandbyIsRoutedWhenItsPrimaryLeavesTheirSubnets(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		for name, tt := range map[string]struct{ moves, samePeer bool }{
			"removed":                {},
			"moved":                  {moves: true},
			"removed, with one peer": {samePeer: true},
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				p := newPair(t, v)
				standbysPeer := p.b.Addr.Next()
				if tt.samePeer {
					standbysPeer = p.b.Addr
				}
				standby := p.section("standby", p.subnets(0, fmt.Sprint("right=", standbysPeer), "rightid=@standby", "auto=ondemand")...)
				p.a.Write(configPath, p.section("primary", p.subnets(0, "auto=ondemand")...)+standby)
				p.a.supervise()
				// The kernel asks pluto only once in this many seconds for one destination, whichever trap a packet meets.
				p.a.Shell("echo 1 > /proc/sys/net/core/xfrm_acq_expires")
				flow := p.Flow(p.a.Client(0), p.b.Client(0), 500)
				flow.OutOnly()
				p.a.awaitLog(p.a.daemon, "on-demand")

				if tt.moves {
					p.a.Write(configPath, p.section("primary", p.subnets(1, "auto=ondemand")...)+standby)
					p.a.reload(edit{Changed: []string{"primary"}})
				} else {
					p.a.Write(configPath, standby)
					p.a.reload(edit{Removed: []string{"primary"}})
				}
				// Only a packet that meets its trap makes it call its peer.
				p.a.awaitState("standby", status.Negotiating)
				p.a.wantNoRestart()
				sealed(t, flow)
			})
		}
	})
}
