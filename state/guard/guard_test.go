package guard

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/xfrm"
)

var here, here6 = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")

func selector(src, dst string) xfrm.Selector {
	return xfrm.Selector{Src: netip.MustParsePrefix(src), Dst: netip.MustParsePrefix(dst)}
}

// conn is in force between two subnets, with whatever else change says.
func conn(src, dst string, change ...func(*Connection)) Connection {
	c := Connection{Name: "c", InForce: true, Traffic: Traffic{Selectors: []xfrm.Selector{selector(src, dst)}, Local: here}}
	if c.Selectors[0].Src.Addr().Is6() {
		c.Local = here6
	}
	for _, f := range change {
		f(&c)
	}
	return c
}

func site(change ...func(*Connection)) Connection {
	return conn("10.1.0.0/24", "10.2.0.0/24", change...)
}

func onlyLoaded(c *Connection)  { c.InForce = false }
func transport(c *Connection)   { c.Transport = true }
func passthrough(c *Connection) { c.Name, c.Passthrough = "hole", true }
func failsOpen(c *Connection)   { c.FailsOpen = true }
func negotiable(c *Connection)  { c.Negotiable = true }
func outOnly(c *Connection)     { c.Opportunistic, c.InGroup = true, true }
func setsSource(c *Connection)  { c.RouteSetsSource = true }
func onLink(c *Connection)      { c.IfID, c.RouteSetsLink = 3, true }

func trapOnLink(ifID uint32) []Tunnel {
	return []Tunnel{{Name: "c", Key: xfrm.Key{Selector: selector("10.1.0.0/24", "10.2.0.0/24"), Dir: xfrm.Out, IfID: ifID}, Routed: true}}
}

func tunnel(carries bool) []Tunnel {
	return []Tunnel{{Name: "c", Key: xfrm.Key{Selector: selector("10.1.0.0/24", "10.2.0.0/24"), Dir: xfrm.Out}, Carries: carries}}
}

// text has a line for each policy, which begins with how many steps it is ahead of the lowest priority.
func text(set Set) (lines []string) {
	for _, p := range set {
		line := fmt.Sprint(lowestPriority-p.Priority, " ", map[bool]string{true: "block", false: "pass"}[p.Block], " ", p.Key)
		if p.Priority < lowestPriority/2 { // and so among pluto's own
			_, line, _ = strings.Cut(line, " ")
			line = fmt.Sprint("at ", p.Priority, " ", line)
		}
		if p.Mark != (xfrm.Mark{}) {
			line += fmt.Sprint(" mark ", p.Mark.Value)
		}
		if p.IfID != 0 {
			line += fmt.Sprint(" if_id ", p.IfID)
		}
		lines = append(lines, line)
	}
	slices.Sort(lines)
	return lines
}

const siteIsClosed = `
	0 block out 10.1.0.0/24 to 10.2.0.0/24
	0 block in 10.2.0.0/24 to 10.1.0.0/24
	0 block fwd 10.2.0.0/24 to 10.1.0.0/24`

const linkIsClosed = `
	0 block out 10.1.0.0/24 to 10.2.0.0/24 if_id 3
	0 block in 10.2.0.0/24 to 10.1.0.0/24 if_id 3
	0 block fwd 10.2.0.0/24 to 10.1.0.0/24 if_id 3`

func TestFromIntentToPolicies(t *testing.T) {
	for name, tt := range map[string]struct {
		connections []Connection
		tunnels     []Tunnel
		want        string
	}{
		"a tunnel that has never been up": {connections: []Connection{site()}, want: siteIsClosed},
		"one that is only loaded":         {connections: []Connection{site(onlyLoaded)}},
		"the same, once it has a tunnel":  {[]Connection{site(onlyLoaded)}, tunnel(true), siteIsClosed},
		"a standby on the same subnets":   {connections: []Connection{site(onlyLoaded), site(func(c *Connection) { c.Name = "primary" })}, want: siteIsClosed},
		"a passthrough on the same":       {connections: []Connection{site(), site(passthrough)}, want: siteIsClosed},
		"a passthrough alone":             {connections: []Connection{site(passthrough)}},
		"one that was never ours":         {connections: []Connection{{Name: "c", InForce: true}}},
		"a tunnel of nobody's":            {nil, tunnel(true), "0 block out 10.1.0.0/24 to 10.2.0.0/24"},

		"failing open, with a trap":   {connections: []Connection{site(failsOpen)}, tunnels: tunnel(false)},
		"failing open, with a tunnel": {[]Connection{site(failsOpen)}, tunnel(true), siteIsClosed},
		"narrowed by the peer":        {[]Connection{conn("10.1.0.0/24", "10.0.0.0/8", negotiable)}, tunnel(true), siteIsClosed},
		"yet to be narrowed":          {connections: []Connection{site(negotiable)}, want: siteIsClosed},
		"an opportunistic group":      {connections: []Connection{site(outOnly)}, want: "0 block out 10.1.0.0/24 to 10.2.0.0/24"},

		"IPv6": {connections: []Connection{conn("fd00:1::/64", "fd00:2::/64")}, want: `
			0 block out fd00:1::/64 to fd00:2::/64
			0 block in fd00:2::/64 to fd00:1::/64
			0 block fwd fd00:2::/64 to fd00:1::/64`},
		"marks": {connections: []Connection{site(func(c *Connection) {
			c.OutMark, c.InMark = xfrm.Mark{Value: 7, Mask: 255}, xfrm.Mark{Value: 8, Mask: 255}
		})}, want: `
			0 block out 10.1.0.0/24 to 10.2.0.0/24 mark 7
			0 block in 10.2.0.0/24 to 10.1.0.0/24 mark 8
			0 block fwd 10.2.0.0/24 to 10.1.0.0/24 mark 8`},
		"everything, on an interface": {connections: []Connection{conn("0.0.0.0/0", "0.0.0.0/0", func(c *Connection) { c.IfID = 3 })}, want: `
			0 block out 0.0.0.0/0 to 0.0.0.0/0 if_id 3
			0 block in 0.0.0.0/0 to 0.0.0.0/0 if_id 3
			0 block fwd 0.0.0.0/0 to 0.0.0.0/0 if_id 3`},
		"one port in transport mode": {connections: []Connection{conn("192.0.2.1/32", "192.0.2.2/32", transport, func(c *Connection) {
			c.Selectors[0].Proto, c.Selectors[0].DstPort, c.Selectors[0].DstPortMask = 17, 6081, exactPort
		})}, want: `
			0 block out 192.0.2.1/32 port 0 to 192.0.2.2/32 port 6081, protocol 17
			0 block in 192.0.2.2/32 port 6081 to 192.0.2.1/32 port 0, protocol 17`},
		"a source address from updown's route": {connections: []Connection{site(setsSource)}, want: siteIsClosed + `
			0 block out 192.0.2.1/32 to 10.2.0.0/24`},
		"the same, once it has that route": {[]Connection{site(setsSource)}, tunnel(true), siteIsClosed},
		"the same, with the peer on the far side": {
			connections: []Connection{site(setsSource, func(c *Connection) { c.Peer = netip.MustParseAddr("10.2.0.9") })}, want: siteIsClosed,
		},
		"an interface without its route": {connections: []Connection{site(onLink)}, want: linkIsClosed + `
			0 block out 10.1.0.0/24 to 10.2.0.0/24`},
		"an interface with a trap": {[]Connection{site(onLink)}, trapOnLink(3), linkIsClosed},
		"an interface whose traffic another has": {[]Connection{site(onLink)}, trapOnLink(4), linkIsClosed + `
			0 block out 10.1.0.0/24 to 10.2.0.0/24 if_id 4
			0 block in 10.2.0.0/24 to 10.1.0.0/24 if_id 4
			0 block fwd 10.2.0.0/24 to 10.1.0.0/24 if_id 4`},
		"an interface with the LAN on its far side": {
			connections: []Connection{conn("10.1.0.0/24", "10.0.0.0/8", onLink, outOnly)}, want: "0 block out 10.1.0.0/24 to 10.0.0.0/8 if_id 3",
		},
		"IKE over TCP between hosts": {connections: []Connection{conn("192.0.2.1/32", "192.0.2.2/32", outOnly, func(c *Connection) {
			c.Peer, c.TCPPort = netip.MustParseAddr("192.0.2.2"), 4500
		})}, want: `
			0 block out 192.0.2.1/32 to 192.0.2.2/32
			1 pass out 192.0.2.1/32 port 68 to 0.0.0.0/0 port 67, protocol 17
			1 pass out 192.0.2.1/32 port 0 to 192.0.2.2/32 port 4500, protocol 6`},

		"a tunnel in a passthrough in a tunnel": {connections: []Connection{
			conn("10.1.0.0/24", "10.0.0.0/8", transport), conn("10.1.0.0/24", "10.2.0.0/16", transport, passthrough), site(transport),
		}, want: `
			0 block out 10.1.0.0/24 to 10.0.0.0/8
			0 block in 10.0.0.0/8 to 10.1.0.0/24
			1 pass out 10.1.0.0/24 to 10.2.0.0/16
			1 pass in 10.2.0.0/16 to 10.1.0.0/24
			at 1757407 block out 10.1.0.0/24 to 10.2.0.0/24
			at 1757407 block in 10.2.0.0/24 to 10.1.0.0/24`},
		"a passthrough that priority= puts behind": {connections: []Connection{
			site(func(c *Connection) { c.Priority = 10 }), conn("10.1.0.0/24", "10.2.0.0/25", passthrough, func(c *Connection) { c.Priority = 11 }),
		}, want: siteIsClosed},

		"a full tunnel to a name": {connections: []Connection{conn("192.0.2.1/32", "0.0.0.0/0", transport, func(c *Connection) { c.PeerIsName = true })}, want: `
			0 block out 192.0.2.1/32 to 0.0.0.0/0
			0 block in 0.0.0.0/0 to 192.0.2.1/32
			1 pass out 192.0.2.1/32 port 68 to 0.0.0.0/0 port 67, protocol 17
			1 pass in 0.0.0.0/0 port 67 to 192.0.2.1/32 port 68, protocol 17
			1 pass out 192.0.2.1/32 port 0 to 0.0.0.0/0 port 53, protocol 17
			1 pass in 0.0.0.0/0 port 53 to 192.0.2.1/32 port 0, protocol 17
			1 pass out 192.0.2.1/32 port 0 to 0.0.0.0/0 port 53, protocol 6
			1 pass in 0.0.0.0/0 port 53 to 192.0.2.1/32 port 0, protocol 6`},
	} {
		t.Run(name, func(t *testing.T) {
			var want []string
			for line := range strings.Lines(strings.TrimSpace(tt.want)) {
				want = append(want, strings.TrimSpace(line))
			}
			slices.Sort(want)
			if diff := cmp.Diff(want, text(For(Intent{Connections: tt.connections, Tunnels: tt.tunnels}))); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestNeighbourDiscoveryPassesAHostToHostGuard(t *testing.T) {
	lines := text(For(Intent{Connections: []Connection{conn("2001:db8::1/128", "2001:db8::2/128", transport)}}))
	for _, want := range []string{
		"1 pass in ::/0 port 134 to ::/0 port 0, protocol 58",
		"at 1 pass out ::/0 port 135 to ::/0 port 0, protocol 58",
		"at 1 pass in ::/0 port 136 to ::/0 port 0, protocol 58",
	} {
		if !slices.Contains(lines, want) {
			t.Errorf("no %q in %q", want, lines)
		}
	}
}

func TestNewGuardsGoInBeforeTheirGapsAndAfterTheirOwn(t *testing.T) {
	nested := For(Intent{Connections: []Connection{
		conn("10.1.0.0/24", "10.0.0.0/8", outOnly), conn("10.1.0.0/24", "10.2.0.0/16", outOnly, passthrough), site(outOnly),
	}})
	order := func(policies []xfrm.Policy) (bits []int) {
		for _, p := range policies {
			bits = append(bits, p.Dst.Bits())
		}
		return bits
	}
	put, _ := Diff(nil, nested)
	_, remove := Diff(nested, nil)
	if !slices.Equal(order(put), []int{24, 16, 8}) || !slices.Equal(order(remove), []int{8, 16, 24}) {
		t.Errorf("they go in as %v, and out as %v", put, remove)
	}
	if put, remove := Diff(nested, nested); put != nil || remove != nil {
		t.Errorf("a set differs from itself by %v and %v", put, remove)
	}
}

func TestATunnelKeepsWhatItHasUntilItsConnectionIsKnown(t *testing.T) {
	found := For(Intent{Connections: []Connection{site(), conn("10.1.0.0/24", "10.2.0.0/25", passthrough), conn("10.1.0.0/24", "10.3.0.0/24")}})
	have := text(For(Intent{Tunnels: tunnel(true), Found: found}))
	want := slices.DeleteFunc(text(found), func(line string) bool { return strings.Contains(line, "10.3.0.0") })
	if diff := cmp.Diff(want, have); diff != "" {
		t.Error(diff)
	}
}
