package guard

import (
	"strings"
	"testing"

	"pluto-supervisor/internal/whack"
)

func TestFromListingToGuards(t *testing.T) {
	const (
		subnets = "10.1.0.0/24===192.0.2.1...192.0.2.2===10.2.0.0/24"
		link    = "conn_prio: 24,24; interface: ipsec3@eth0; metric: 0; mtu: unset; sa_prio:auto;"
		lease   = "modecfg info: us:client, them:server;"
		out     = "0 block out 10.1.0.0/24 to 10.2.0.0/24"
	)
	for name, tt := range map[string]struct {
		ends    string
		details []string
		// want are the outbound guards.
		want string
	}{
		"an interface":         {subnets, []string{"my_updown=ipsec _updown;", link}, out + "; " + out + " if_id 3"},
		"without updown":       {subnets, []string{"my_updown=<disabled>;", link}, out + " if_id 3"},
		"with a metric":        {subnets, []string{strings.Replace(link, "metric: 0", "metric: 9", 1)}, out + " if_id 3"},
		"a VTI":                {subnets, []string{"nflog-group: unset; mark: 5/0xff, 5/0xff; vti-iface:vti1; vti-routing:yes;"}, out + "; " + out + " mark 5"},
		"before a lease":       {"0.0.0.0/0===192.0.2.1...192.0.2.2===10.2.0.0/24", []string{lease}, "0 block out 192.0.2.1/32 to 10.2.0.0/24"},
		"with a lease":         {"10.9.0.1/32===192.0.2.1...192.0.2.2===10.2.0.0/24", []string{lease}, "0 block out 192.0.2.1/32 to 10.2.0.0/24"},
		"callers that narrow":  {"10.1.0.0/24===192.0.2.1...%any===0.0.0.0/0", []string{"policy: IKEv2+TUNNEL+IKEV2_ALLOW_NARROWING;"}, ""},
		"callers that may not": {"10.1.0.0/24===192.0.2.1...%any===10.2.0.0/24", []string{"policy: IKEv2+TUNNEL;"}, out},
	} {
		listing := `"c": ` + tt.ends + "; unrouted;\n"
		for _, detail := range tt.details {
			listing += `"c":   ` + detail + "\n"
		}
		traffic := TrafficOf(whack.ParseListing(whack.Reply(listing)).Connections[0])
		var have []string
		for _, line := range text(For(Intent{Connections: []Connection{{Traffic: traffic, InForce: true}}})) {
			if strings.Contains(line, "block out") {
				have = append(have, line)
			}
		}
		if strings.Join(have, "; ") != tt.want {
			t.Errorf("%s: want %q, have %q", name, tt.want, have)
		}
	}
}

func TestAMaskThatTheListingCutShortIsWhole(t *testing.T) {
	listing := `"c": 192.0.2.1...192.0.2.2; unrouted;
"c":   nflog-group: unset; mark: 3221225480/0xffffffff, 3221225479/0xfffffff; vti-iface:unset;`
	if have := TrafficOf(whack.ParseListing(whack.Reply(listing)).Connections[0]).OutMark; have.Mask != 0xffffffff {
		t.Errorf("have %x", have)
	}
}
