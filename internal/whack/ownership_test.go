package whack

import (
	"net/netip"
	"strings"
	"testing"

	"pluto-supervisor/internal/xfrm"
)

// Each connection owns its own key, and none of the others'. The lines are as pluto prints them.
func TestOursIsAnExactKey(t *testing.T) {
	const hosts = "===192.0.2.1...192.0.2.2==="
	listed := func(local, remote string, details ...string) string {
		lines := append([]string{`"c": 10.1.0.0/24` + local + hosts + "10.2.0.0/24" + remote + "; routed-ondemand;"}, details...)
		return strings.Join(lines, "\n"+`"c":   `)
	}
	owners := map[string]func(*xfrm.Key){
		listed("", ""):                         func(*xfrm.Key) {},
		listed("/ICMP/0", "/ICMP/0"):           func(k *xfrm.Key) { k.Proto = 1 },
		listed(":ICMP/2049", ":ICMP/0-65535"):  func(k *xfrm.Key) { k.Proto, k.SrcPort, k.DstPort = 1, 8, 1 },
		listed("/TCP", "/TCP/22"):              func(k *xfrm.Key) { k.Proto, k.DstPort = 6, 22 },
		listed("/TCP/22", "/TCP"):              func(k *xfrm.Key) { k.Proto, k.SrcPort = 6, 22 },
		listed("/IPv6-ICMP/0", "/IPv6-ICMP/0"): func(k *xfrm.Key) { k.Proto = 58 },
		listed("/VRRP/0", "/VRRP/0"):           func(k *xfrm.Key) { k.Proto = 112 },
		listed("/200/1", "/200/0"):             func(k *xfrm.Key) { k.Proto, k.SrcPort = 200, 1 },
		listed("", "", "nflog-group: unset; mark: 5/0x00000f, 7/0x0000ff; vti-iface:unset;"): func(k *xfrm.Key) { k.Mark = xfrm.Mark{Value: 7, Mask: 0xff} },
		listed("", "", "nflog-group: unset; mark: 7/0x0000ff, 5/0x0000ff; vti-iface:unset;"): func(k *xfrm.Key) { k.Mark = xfrm.Mark{Value: 5, Mask: 0xff} },
		listed("", "", "nflog-group: unset; mark: 4294967295/0xffffffff, 4294967295/0xfffffff; vti-iface:unset;"): func(k *xfrm.Key) {
			k.Mark = xfrm.Mark{Value: 1<<32 - 1, Mask: 1<<32 - 1}
		},
		listed("", "", "conn_prio: 24,32; interface: ipsec3@eth0; metric: 0;"): func(k *xfrm.Key) { k.IfID = 3 },
		listed("", "", "conn_prio: 24,32; interface: ipsec0@eth0; metric: 0;"): func(k *xfrm.Key) { k.IfID = 16384 },
		"nobody's, on a device": func(k *xfrm.Key) { k.Ifindex = 2 },
		"nobody's, labelled":    func(k *xfrm.Key) { k.Label = "x" },
		"nobody's, narrower":    func(k *xfrm.Key) { k.Dst = netip.MustParsePrefix("10.2.0.0/25") },
	}
	owned := 0
	for text := range owners {
		for _, c := range ParseListing(Reply(text)).Connections {
			for owner, change := range owners {
				key := xfrm.Key{Dir: xfrm.Out, Selector: xfrm.Selector{Src: netip.MustParsePrefix("10.1.0.0/24"), Dst: netip.MustParsePrefix("10.2.0.0/24")}}
				change(&key)
				if c.Owns(key) != (owner == text) {
					t.Errorf("%s\nowns the key of\n%s\n%v", text, owner, c.Owns(key))
				}
			}
			owned++
		}
	}
	if owned != len(owners)-3 {
		t.Errorf("only %d connections were read", owned)
	}
}
