package converge

import (
	"net/netip"
	"testing"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
	"pluto-supervisor/state/bridge"
)

var callersSubnet = netip.MustParsePrefix("10.2.0.0/24")

// newTemplateRig has a new pluto with a template, whose one peer is on a bridge. Pluto is loaded, and has not been polled yet.
func newTemplateRig(t *testing.T) *rig {
	r := newRig(t, "5.2")
	r.conn.Remote.Host = netip.Addr{}
	r.entry.Peers, r.entry.Role = []netip.Addr{peer}, bridge.Responder
	r.planner, r.facts = New(r.planner.options), Facts{Poll: -1}
	r.facts.Kept = []state.Kept{{
		Peering: bridge.Peering{Name: "c", Local: first, Peer: peer}, Selector: xfrm.Selector{Dst: callersSubnet}, Bridged: true, Tunnel: true,
	}}
	r.run(time.Second)
	return r
}

// takeCall ends the bridge, and gives the template a tunnel from another address.
func (r *rig) takeCall(subnet netip.Prefix) {
	r.facts.Kept = nil
	r.facts.Found.Connections = map[string]*bridge.Observation{"c": {
		Policy: true, Peers: []bridge.Peering{{Name: "c", Local: first, Peer: late}}, Callers: []bridge.Caller{{Address: late, Subnet: subnet}},
	}}
}

// callPeer has pluto begin an exchange with the peer's old address.
func (r *rig) callPeer() {
	r.facts.States = []whack.State{{Serial: 1, Name: "c", Phase: "IKE_SA_INIT_I", Instance: peer}}
}

func TestAPeerThatIsBackFromAnotherAddressIsNotCalledAtItsOldOne(t *testing.T) {
	r := newTemplateRig(t)
	r.takeCall(callersSubnet)
	r.want("with its subnet served again", r.run(time.Hour))
	if len(r.planner.ladders) > 0 {
		t.Errorf("the planner still holds %+v", r.planner.ladders["c"])
	}

	r = newTemplateRig(t)
	r.takeCall(netip.MustParsePrefix("10.3.0.0/24"))
	r.want("after another peer's call", r.run(time.Minute), "initiate after 2s")

	r = newTemplateRig(t)
	r.facts.Kept[0].Claimed = true
	r.want("while it is away", r.run(3*time.Second), "initiate after 2s")
	r.callPeer()
	r.takeCall(callersSubnet)
	r.want("when it is back after our call", r.run(time.Hour), "unroute after 1s")
}

func TestPlutoIsNotLeftCallingAPeerOfATemplateThatHasGone(t *testing.T) {
	r := newTemplateRig(t)
	r.facts.Kept[0].Claimed = true
	r.want("at first", r.run(3*time.Second), "initiate after 2s")
	r.callPeer()
	r.want("while it has a bridge", r.run(time.Hour))
	r.facts.Kept = nil
	r.want("after that", r.run(time.Hour), "unroute after 1s")

	r = newTemplateRig(t)
	r.facts.Kept = nil
	r.want("without a bridge", r.run(3*time.Second), "initiate after 2s")
	r.callPeer()
	r.want("once pluto has had its own tries", r.run(time.Hour), "unroute after 5m0s")
}
