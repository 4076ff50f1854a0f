package test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/test/lab"
)

// useAnotherUplink leaves the host with a default route whose source address no selector covers. Its own packets get the right one
// only from the updown script's route, and without that they pass every policy.
func (g *gateway) useAnotherUplink() {
	g.t.Helper()
	g.useStockUpdown()
	g.Shell("ip addr add 198.51.100.1/32 dev eth0; ip route del 10.2.0.0/16; ip route add default via 192.0.2.2 src 198.51.100.1")
}

func TestAReloadKeepsTheRoutesOfTheUpdownScript(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		spellings := map[string][]string{
			"mtu":          {"mtu=1400"},
			"updown":       {`leftupdown="ipsec _updown --route yes"`},
			"everything":   {"mtu=1400", "rightsubnet=0.0.0.0/0"},
			"leftsourceip": {"leftsubnet=10.1.0.0/28", "leftsourceip=10.1.0.2"},
		}
		if v == lab.V5 {
			// Without a side it is the right end's.
			spellings["sourceip"] = []string{"left=192.0.2.2", "leftsubnet=10.2.0.0/28", "right=192.0.2.1", "rightsubnet=10.1.0.0/28", "sourceip=10.1.0.2"}
			spellings["left-sourceip"] = []string{"leftsubnet=10.1.0.0/28", "left-sourceip=10.1.0.2"}
		}
		for name, lines := range spellings {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				p := newPair(t, v)
				p.a.useAnotherUplink()
				config := p.section("c", append([]string{fmt.Sprint("rightsubnet=", p.b.Subnet(0)), "auto=ondemand"}, lines...)...)
				p.a.Write(configPath, config)
				p.a.supervise()
				p.a.await("converged")
				own := p.Flow(p.a.At(netip.IPv4Unspecified()), p.b.Client(0), 1000)
				own.OutOnly()
				p.a.awaitLog(p.a.daemon, "on-demand")

				p.a.Write(configPath, config+"\tsalifetime=2h\n")
				wantText(t, p.a.reload(edit{Changed: []string{"c"}}).Restart, `the routes of connection "c"`)
				wantText(t, p.a.whack("--status"), "ipsec_life: 7200s")
				sealed(t, own)
			})
		}
	})
}

// To take down a connection that is only meant to be up is to unroute it, on Libreswan 5.
func TestAReloadKeepsTheRouteOfATunnelThatIsBeingRevived(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.useAnotherUplink()
		p.configure("start", p.subnets(0, "leftsourceip=10.1.0.2")...).start().a.await("converged")
		p.b.whack("--shutdown")
		own := p.Flow(p.a.At(netip.IPv4Unspecified()), p.b.Client(0), 200)
		own.OutOnly()
		p.a.awaitStatus("a peer that doesn't answer", func(s status.Status) bool { return connection(s, "c").Reason() == whack.NoAnswer })

		p.a.Write(configPath, p.a.Read(configPath)+"\tsalifetime=2h\n")
		p.a.reload(edit{Changed: []string{"c"}})
		wantText(t, p.a.Run("ip", "route"), "src 10.1.0.2")
		sealed(t, own)
	})
}

func TestRoutesThatAreNotTheConnectionsCostNoRestart(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.useStockUpdown()
		other := p.section("other", p.subnets(1, "mtu=1400", "auto=ondemand")...)
		config := other + p.section("c", p.subnets(0, "auto=ondemand")...)
		p.a.Write(configPath, config)
		p.a.supervise()
		p.a.await("converged")

		p.a.Write(configPath, config+"\tsalifetime=2h\n")
		p.a.reload(edit{Changed: []string{"c"}})
		p.a.wantNoRestart()
		if routes := p.a.Run("ip", "route"); !strings.Contains(routes, p.b.Subnet(1).String()) {
			t.Errorf("the other connection's route is not among\n%s", routes)
		}
	})
}

// Kernels since 6.2 rename a link that is up, so only LAB_KERNEL with an older one has this take the link down.
func TestARenamedLinkKeepsItsRoutesAndAddresses(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	g := alone(t, lab.V5)
	g.Shell(`ip link add old up type veth peer name far; ip link set far up
		ip addr add 198.51.100.1/24 dev old; ip addr add 2001:db8:1::1/64 dev old nodad
		ip route add 10.9.0.0/24 via 198.51.100.2 table 1000 mtu lock 1400; ip route add fd00:9::/64 via 2001:db8:1::2 metric 7`)
	var routes []netip.Prefix
	var addresses map[netip.Addr]string
	lab.Must(t, g.Do(func() (err error) {
		if err := xfrm.RenameLink("old", "new"); err != nil {
			return err
		}
		if routes, err = xfrm.AddedRoutes(); err != nil {
			return err
		}
		addresses, err = xfrm.Addresses()
		return err
	}))
	for route, want := range map[string]bool{"10.9.0.0/24": true, "fd00:9::/64": true, "198.51.100.0/24": false} {
		if slices.Contains(routes, netip.MustParsePrefix(route)) != want {
			t.Errorf("%s among %v: want %v", route, routes, want)
		}
	}
	if addresses[netip.MustParseAddr("198.51.100.1")] != "new" || addresses[netip.MustParseAddr("2001:db8:1::1")] != "new" {
		t.Errorf("have %v", addresses)
	}
	all := g.Run("ip", "route", "show", "table", "all")
	wantText(t, all, "dev new table 1000 mtu lock 1400")
	wantNoText(t, all, "blackhole")
}
