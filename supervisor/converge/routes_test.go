package converge

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
)

func connectionTo(name, subnet string) whack.Connection {
	c := whack.Connection{Name: name, Parsed: true, Local: whack.End{Host: netip.MustParseAddr("192.0.2.1")}}
	if subnet != "" {
		c.Remote.Subnets = []whack.Subnet{{Prefix: netip.MustParsePrefix(subnet)}}
		c.Local.Subnets = []whack.Subnet{{Prefix: netip.PrefixFrom(c.Remote.Subnets[0].Prefix.Addr(), 0)}} // any of the same family
	}
	return c
}

func factsWithPeerOf(name string) Facts {
	up := &bridge.Observation{Peers: []bridge.Peering{{Name: name, Peer: netip.MustParseAddr("192.0.2.2")}}}
	return Facts{Found: bridge.Findings{Connections: map[string]*bridge.Observation{name: up}}}
}

func TestWhichRoutesMayGoWithAConnection(t *testing.T) {
	for name, tt := range map[string]struct {
		subnet, routes string
		want           bool
	}{
		"the subnet's":             {"10.2.0.0/24", "10.3.0.0/24 10.2.0.0/24 0.0.0.0/0", true},
		"a part's":                 {"10.2.0.0/24", "10.2.0.0/16 10.2.0.128/25", true},
		"the halves of everything": {"0.0.0.0/0", "128.0.0.0/1 0.0.0.0/1", true},
		"all of global IPv6":       {"::/0", "10.0.0.0/8 2000::/3", true},
		"a template's peer's":      {"", "192.0.2.2/32", true},
		"wider ones":               {"10.2.0.0/24", "10.2.0.0/16 10.2.0.0/23 0.0.0.0/0", false},
		"the neighbours'":          {"10.2.1.0/24", "10.2.0.0/24 10.2.2.0/24", false},
		"the other family's":       {"0.0.0.0/0", "::/0", false},
		"the one to the gateway":   {"10.2.0.0/24", "192.0.2.2/32", false},
		"none":                     {"10.2.0.0/24", "", false},
	} {
		var routes []netip.Prefix
		for route := range strings.FieldsSeq(tt.routes) {
			routes = append(routes, netip.MustParsePrefix(route))
		}
		if owners := RouteOwners([]whack.Connection{connectionTo("c", tt.subnet)}, factsWithPeerOf("c"), routes); (len(owners) == 1) != tt.want {
			t.Errorf("%s: have %v", name, owners)
		}
	}
}

func TestNoDeleteBeforeARestartRemovesWhatNoGuardStandsInFor(t *testing.T) {
	facts := factsWithPeerOf("up")
	group, open := connectionTo("group", ""), connectionTo("open", "")
	group.Opportunistic = true
	open.FailsOpen, open.Routed = true, true
	facts.Loaded = whack.NewLoaded([]whack.Connection{connectionTo("up", ""), connectionTo("calling", ""), connectionTo("plain", ""), group, open})
	h := Handover{Told: []string{"calling", "group", "open", "plain", "up"}}
	h.PrepareRestart([]string{"calling", "up"}, facts)
	if !slices.Equal(h.Told, []string{"plain"}) || !slices.Equal(h.TakenDown, []string{"group", "open", "up"}) {
		t.Errorf("a delete tells %v, and a down %v", h.Told, h.TakenDown)
	}
}
