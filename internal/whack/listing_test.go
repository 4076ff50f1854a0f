package whack

import (
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"pluto-supervisor/internal/xfrm"
)

var addresses = cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{})

func end(host string, subnets ...Subnet) End {
	addr, _ := netip.ParseAddr(host)
	return End{Host: addr, Subnets: subnets}
}

func subnet(prefix string, proto uint8, port uint16) Subnet {
	return Subnet{Prefix: netip.MustParsePrefix(prefix), Proto: proto, Port: port}
}

// The lines are as 4.10 (with a code) and 5.2 print them.
var connectionLines = map[string]Connection{
	`000 "s": 10.5.0.0/24===192.0.2.1:4500[+S?C]...192.0.2.2:4500[+S?C]===10.6.0.0/24; unrouted; eroute owner: #0
000 "s":   policy: IKEv2+PSK+ENCRYPT+TUNNEL+UP;`: {
		Name: "s", Parsed: true, Up: true, Local: end("192.0.2.1", subnet("10.5.0.0/24", 0, 0)), Remote: end("192.0.2.2", subnet("10.6.0.0/24", 0, 0)),
	},
	`000 "in-1": 192.0.2.1/32:UDP/6081===192.0.2.1...192.0.2.2===192.0.2.2/32:UDP/0-65535; prospective erouted; eroute owner: #0`: {
		Name: "in-1", Parsed: true, Routed: true, Local: end("192.0.2.1", subnet("192.0.2.1/32", 17, 6081)), Remote: end("192.0.2.2", subnet("192.0.2.2/32", 17, 0)),
	},
	`000 "up4": 192.0.2.1...192.0.2.2; erouted; eroute owner: #2`: {
		Name: "up4", Parsed: true, Routed: true, Tunnelled: true, Local: end("192.0.2.1"), Remote: end("192.0.2.2"),
	},
	`"up5": 192.0.2.1...192.0.2.2; routed-tunnel; my_ip=unset; their_ip=unset;`: {
		Name: "up5", Parsed: true, Routed: true, Tunnelled: true, Local: end("192.0.2.1"), Remote: end("192.0.2.2"),
	},
	`"v6": fd00:1::/64/TCP/22===[2001:db8::1]:4501[@a]...2001:db8::2===fd00:2::/64/TCP; unrouted-bare-negotiation; my_ip=unset;`: {
		Name: "v6", Parsed: true, Local: end("2001:db8::1", subnet("fd00:1::/64", 6, 22)), Remote: end("2001:db8::2", subnet("fd00:2::/64", 6, 0)),
	},
	`"any": 0.0.0.0/0===192.0.2.1[@a,MS+S=C]...%any[C=US, CN=b\=\=\=c...d,+MC+S=C]==={10.9.0.1-10.9.0.9}; unrouted; my_ip=unset;
"any":   modecfg info: us:server, them:client, modecfg policy:push;`: {
		Name: "any", Parsed: true, Leases: true, Local: end("192.0.2.1", subnet("0.0.0.0/0", 0, 0)),
	},
	`000 "late": %any...192.0.2.2<peer.lab>[@b]; unrouted; eroute owner: #0
000 "late":     unoriented; my_ip=unset; their_ip=unset; my_updown=ipsec _updown;`: {Name: "late", Unoriented: true, Remote: end("192.0.2.2")},
	`"label"[1][2] 192.0.2.2: 10.1.1.1-10.1.1.9/TCP/22===192.0.2.1...192.0.2.2===fd00::1-fd00::ff; routed-tunnel; my_ip=unset;`: {
		Name: "label", Instance: true, Parsed: true, Routed: true, Tunnelled: true,
		Local: end("192.0.2.1", subnet("10.1.1.0/28", 6, 22)), Remote: end("192.0.2.2", subnet("fd00::/120", 0, 0)),
	},
	`000 "virtual": 192.0.2.1...%virtual===vhost:?; unrouted; eroute owner: #0`: {Name: "virtual", Parsed: true, Local: end("192.0.2.1")},
	`"multi": 10.1.9.0/24===192.0.2.1...192.0.2.2===10.2.9.0/24; routed-ondemand; my_ip=unset; their_ip=unset;
"multi": 10.1.10.0/24===192.0.2.1...192.0.2.2===10.2.9.0/24; routed-ondemand; my_ip=unset; their_ip=unset;
"multi":   conn_prio: 24,32,0; interface: ipsec0[16384]@eth0; metric: 0; mtu: unset; sa_prio:auto; sa_tfc:none;`: {
		Name: "multi", Parsed: true, Routed: true, IfID: 16384,
		Local: end("192.0.2.1", subnet("10.1.9.0/24", 0, 0), subnet("10.1.10.0/24", 0, 0)), Remote: end("192.0.2.2", subnet("10.2.9.0/24", 0, 0)),
	},
	`"q": "x/1x0": 192.0.2.1---192.0.2.9...192.0.2.2; routed-never-negotiate; my_ip=unset;
"q": "x/1x0":   policy: IKEv2+AUTH_NEVER+ROUTE+PASS+NEVER_NEGOTIATE;
"q": "x/1x0":   nflog-group: unset; mark: 7/0xff, 7/0xff; vti-iface:unset;
"q": "x/1x0":   aliases: x`: {
		Name: `q": "x/1x0`, Parsed: true, Routed: true, Shunt: true, Shape: Shape{InMark: xfrm.Mark{Value: 7, Mask: 255}, Passthrough: true}, Mark: xfrm.Mark{Value: 7, Mask: 0xff}, Aliases: []string{"x"}, Local: end("192.0.2.1"), Remote: end("192.0.2.2"),
	},
}

func TestConnectionsInAListing(t *testing.T) {
	for text, want := range connectionLines {
		if diff := cmp.Diff(Listing{Connections: []Connection{want}}, ParseListing(Reply(text)), addresses); diff != "" {
			t.Errorf("%s:\n%s", text, diff)
		}
	}
}

func TestWhatCannotBeReadIsNotPassedOver(t *testing.T) {
	for _, line := range []string{
		`"c": 10.1.0.0/24+10.3.0.0/24===192.0.2.1...192.0.2.2; unrouted;`,
		`"c": 192.0.2.1...peer.example; unrouted;`,
		`"c": 192.0.2.1 <=> 192.0.2.2; unrouted;`,
		`#1: c:500 established IKE SA;`,
	} {
		l := ParseListing(Reply(line))
		if len(l.Unread) != 1 || l.Unread[0] != line || len(l.Connections) > 0 && l.Connections[0].Parsed {
			t.Errorf("%s gives %+v", line, l)
		}
	}
}

func TestInterfacesInAListing(t *testing.T) {
	want := []xfrm.Address{{Device: "eth0", Addr: netip.MustParseAddr("2001:db8::1")}, {Device: "eth0:1", Addr: netip.MustParseAddr("192.0.2.50")}}
	for _, text := range []Reply{
		"000 interface eth0 UDP [2001:db8::1]:4500\n000 interface eth0 UDP [2001:db8::1]:500\n000 interface eth0:1 UDP 192.0.2.50:500\n",
		"interface eth0 [2001:db8::1]:UDP/4500 (NAT)\ninterface eth0 [2001:db8::1]:UDP/500\ninterface eth0:1 192.0.2.50:UDP/500\n",
	} {
		if diff := cmp.Diff(want, ParseListing(text).Interfaces, addresses); diff != "" {
			t.Errorf("%s:\n%s", text, diff)
		}
	}
}

const stateLines = `000 #1: "c":500 STATE_V2_PARENT_I1 (sent IKE_SA_INIT request); RETRANSMIT in 0s; idle;
000 #1: pending CHILD SA for "c"
000 #4: "any"[1][1] 192.0.2.2:500 ESTABLISHED_CHILD_SA (established Child SA); REKEY in 28s; newest; eroute owner; IKE SA #3; idle;
000 #4: "any"[1][1] 192.0.2.2 esp.1f@192.0.2.2 esp.c0ffee00@192.0.2.1 tun.0@192.0.2.2 tun.0@192.0.2.1 Traffic: ESPin=0B
`

func TestStatesInAListing(t *testing.T) {
	want := []State{
		{Serial: 1, Name: "c", Phase: "STATE_V2_PARENT_I1", Retransmitting: true, Port: 500},
		{Name: "c", Parent: 1},
		{Serial: 4, Name: "any", Phase: "ESTABLISHED_CHILD_SA", Parent: 3, OwnsPolicy: true, Instance: netip.MustParseAddr("192.0.2.2"), Port: 500, SAs: []xfrm.SAID{
			{Dst: netip.MustParseAddr("192.0.2.2"), SPI: 0x1f, Proto: 50}, {Dst: netip.MustParseAddr("192.0.2.1"), SPI: 0xc0ffee00, Proto: 50},
		}},
	}
	if diff := cmp.Diff(want, ParseListing(stateLines).States, addresses); diff != "" {
		t.Error(diff)
	}
}

const establishedLine = `"c"[2] 192.0.2.2 #2: initiator established Child SA using #1; IPsec tunnel [10.1.0.0/28===10.2.0.0/28] {ESPinUDP/ESN=>0x82fca3e8 <0x05ec78d9 xfrm=AES_GCM_16_256-NONE}`

func TestEstablishedInTheLog(t *testing.T) {
	if have, ok := ParseEstablished(establishedLine); !ok || have != (Established{"c", true, 0x82fca3e8, 0x5ec78d9}) {
		t.Errorf("have %v, %v", have, ok)
	}
	if have, ok := ParseEstablished("packet from 192.0.2.9: " + establishedLine); ok {
		t.Errorf("a peer's text passes for news: %v", have)
	}
}

func TestInstallingInTheLog(t *testing.T) {
	const authenticated = ` #1: initiator established IKE SA; authenticated peer using authby=secret and ID_FQDN '@b'`
	for _, tt := range []struct {
		line, name string
		news       bool
	}{
		{`"c"` + authenticated, "c", true},
		{`"c"[1] 192.0.2.2` + authenticated, "", false},
		{`packet from 192.0.2.9: "c"` + authenticated, "", false},
		{`"c" #2: up-client output: hello`, "", false},
		{`"c" #2: IKE_AUTH response rejected Child SA with TS_UNACCEPTABLE`, "", true},
		{establishedLine, "", true},
	} {
		if name, news := ParseInstalling(tt.line); name != tt.name || news != tt.news {
			t.Errorf("%s gives %q, %v", tt.line, name, news)
		}
	}
}

func TestAbandonedInTheLog(t *testing.T) {
	for line, want := range map[string]string{
		`"c" #4: deleting IKE SA (sent IKE_AUTH request)`:                                         "c",
		`"d" #1: deleting state (STATE_V2_PARENT_I2) aged 2.143107s and NOT sending notification`: "d",
		`"c" #5: deleting IKE SA (sent IKE_SA_INIT request)`:                                      "",
		`packet from 192.0.2.9: "c" #4: deleting IKE SA (sent IKE_AUTH request)`:                  "",
	} {
		if name, ok := ParseAbandoned(line); name != want || ok != (want != "") {
			t.Errorf("%s gives %q, %v", line, name, ok)
		}
	}
}

func FuzzListing(f *testing.F) {
	f.Add(stateLines + establishedLine)
	for text := range connectionLines {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		ParseEstablished(text)
		ParseAbandoned(text)
		ParseInstalling(text)
		for _, c := range ParseListing(Reply(text)).Connections {
			for _, s := range c.Selectors() {
				if !s.Src.IsValid() || !s.Dst.IsValid() {
					t.Errorf("%q has the selector %v", text, s)
				}
			}
		}
	})
}

func TestOnlyADisabledUpdownRunsNoScript(t *testing.T) {
	for command, want := range map[string]bool{"<disabled>": true, "ipsec _updown": false, "/usr/bin/true": false} {
		reply := `"c": 192.0.2.1...192.0.2.2; unrouted; eroute owner: #0` + "\n" +
			`"c":     oriented; my_ip=unset; their_ip=unset; my_updown=` + command + ";\n"
		if have := ParseListing(Reply(reply)).Connections; len(have) != 1 || have[0].NoUpdown != want {
			t.Errorf("%s: have %+v", command, have)
		}
	}
}
