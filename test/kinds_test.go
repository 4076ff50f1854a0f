package test

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// A kind of tunnel, as lines of ipsec.conf.
type kind struct {
	// version is the one that the usual run takes.
	version lab.System
	// common kinds are in make test, and the others only in make test-long.
	common bool
	lines  func(p pair) []string
	// prepare runs before the plutos start, and traffic picks the ends if they aren't the subnets number 0.
	prepare func(p pair)
	traffic func(p pair) [][2]lab.Endpoint
	// shows is what the kernel must have, for the scenario to be of this kind.
	shows []string
}

func between(more ...string) func(pair) []string {
	return func(p pair) []string { return p.subnets(0, more...) }
}

func hosts6(p pair) []string {
	return []string{fmt.Sprint("left=", p.a.Addr6), fmt.Sprint("right=", p.b.Addr6)}
}

func subnets6(p pair) []string {
	return []string{fmt.Sprint("leftsubnet=", p.a.Subnet6()), fmt.Sprint("rightsubnet=", p.b.Subnet6())}
}

func traffic6(p pair) [][2]lab.Endpoint { return [][2]lab.Endpoint{{p.a.Client6(), p.b.Client6()}} }

func onBoth(f func(g *gateway)) func(pair) {
	return func(p pair) {
		f(p.a)
		f(p.b)
	}
}

var kinds = map[string]kind{
	"IPv6":         {version: lab.V4, common: true, lines: func(p pair) []string { return slices.Concat(hosts6(p), subnets6(p)) }, traffic: traffic6, shows: []string{"src 2001:db8::1"}},
	"IPv6 in IPv4": {version: lab.V4, lines: subnets6, traffic: traffic6, shows: []string{"src fd00:1::/64", "tmpl src 192.0.2.1"}},
	"IPv4 in IPv6": {version: lab.V4, lines: func(p pair) []string { return p.subnets(0, hosts6(p)...) }, shows: []string{"tmpl src 2001:db8::1"}},
	"IKEv1": {
		version: lab.V5, lines: between("ikev2=no", "leftid=", "rightid="), prepare: onBoth(func(g *gateway) { g.setup("ikev1-policy=accept") }), shows: []string{"cbc(aes)"},
	},
	"CBC without ESN": {version: lab.V5, lines: between("esp=aes128-sha2_256", "esn=no"), shows: []string{"cbc(aes)", "hmac(sha256)", "anti-replay"}},
	"IPComp":          {version: lab.V4, lines: between("compress=yes"), shows: []string{"proto comp"}},
	"subnets": {
		version: lab.V5, lines: func(p pair) []string {
			return p.subnets(0, "leftsubnet=", fmt.Sprintf("leftsubnets=%v,%v", p.a.Subnet(0), p.a.Subnet(1)))
		},
		traffic: func(p pair) [][2]lab.Endpoint {
			return [][2]lab.Endpoint{{p.a.Client(0), p.b.Client(0)}, {p.a.Client(1), p.b.Client(0)}}
		},
	},
	"a connected socket": {
		version: lab.V4, lines: between(), traffic: func(p pair) [][2]lab.Endpoint { return [][2]lab.Endpoint{{p.a.ownSocket(), p.b.Client(0)}} },
	},
	"mark, reqid and priority": {
		version: lab.V4, lines: between("mark=7/0xff", "reqid=100", "priority=1"), shows: []string{"mark 0x7/0xff", "reqid 100", "priority 1 "},
		prepare: onBoth(func(g *gateway) {
			g.Run("nft", "table inet marks { chain in { type filter hook prerouting priority mangle; meta mark set 7; }; }")
		}),
	},
	"ipsec-interface": {version: lab.V5, lines: between("ipsec-interface=1"), prepare: onBoth((*gateway).useStockUpdown), shows: []string{"if_id 0x1"}},
}

func TestEveryKindOfTunnelSurvives(t *testing.T) {
	t.Parallel()
	for name, k := range kinds {
		t.Run(name, func(t *testing.T) {
			if !k.common {
				longOnly(t)
			}
			onVersion(t, k.version, func(t *testing.T, v lab.System) {
				p := newPair(t, v)
				if k.prepare != nil {
					k.prepare(p)
				}
				p.configure("start", k.lines(p)...).start()
				wantText(t, p.a.settled().String(), k.shows...)
				ends := [][2]lab.Endpoint{{p.a.Client(0), p.b.Client(0)}}
				if k.traffic != nil {
					ends = k.traffic(p)
				}
				var flows []*lab.Flow
				for _, e := range ends {
					flows = append(flows, p.Flow(e[0], e[1], rate))
				}
				p.survivesCrash(flows...)
				p.a.whack("--shutdown")
				wantEmpty(t, p.a.Kernel())
			})
		})
	}
}

func TestInterfaceConnectionLoadedAtRunTime(t *testing.T) {
	longOnly(t)
	t.Parallel()
	p := newPair(t, lab.V4)
	p.configure("", p.subnets(0, "ipsec-interface=1")...).start()
	p.a.Run(addconnPath, "c")
	p.a.whack("--name", "c", "--initiate")
	for g, peer := range map[*gateway]*gateway{p.a: p.b, p.b: p.a} {
		g.Run("ip", "route", "add", peer.Subnet(0).String(), "dev", "ipsec1")
	}
	p.survivesCrash(p.flow(0))
	p.a.Run(addconnPath, "c")
	p.a.Run("ip", "link", "show", "ipsec1")
}

func TestUpdownsDaemonOutlivesItsPluto(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		// Its writes are of a flush's size and on a high descriptor, so the veto's filter reports each.
		p.a.Write("/etc/daemon", `#!/usr/bin/perl
			open(my $out, ">>", "/run/daemon") or die; select(undef, undef, undef, 0.1) while syswrite($out, "x" x 16) == 16;`)
		p.a.Write("/etc/updown", "#!/bin/sh\nif mkdir /run/once 2>/dev/null; then setsid /etc/daemon >/dev/null 2>&1 & fi\n")
		p.configure("start", p.subnets(0, "leftupdown=/etc/updown")...).start().survivesCrash(p.flow(0))
		if restarts := p.a.status().Restarts; restarts != 1 {
			t.Errorf("%d restarts", restarts)
		}
		written := len(p.a.Read("/run/daemon"))
		lab.Eventually(t, func() error {
			if len(p.a.Read("/run/daemon")) == written {
				return fmt.Errorf("the daemon has stopped writing")
			}
			return nil
		})
	})
}

func TestTransportModeAsOVSWritesIt(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const geneve = 6081
		p := newPair(t, v)
		config := p.section("in-1", "type=transport", "auto=route", "leftprotoport=udp/6081", "rightprotoport=udp") +
			p.section("out-1", "type=transport", "auto=route", "leftprotoport=udp", "rightprotoport=udp/6081")
		p.a.Write(configPath, config)
		p.b.Write(configPath, config)
		p.start()
		p.a.whack("--name", "in-1", "--initiate")
		p.a.whack("--name", "out-1", "--initiate")
		a, b := p.a.At(p.a.Addr), p.b.At(p.b.Addr)
		p.survivesCrash(p.Flow(a.Port(geneve), b, rate), p.Flow(a, b.Port(geneve), rate))
	})
}

func TestCertificatesAndRawKeys(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		// One database with both ends' keys serves both. ECDSA, because RSA keys take long to make under emulation.
		// Left to itself, certutil takes the serial from the clock, and refuses a second certificate within half a second.
		p.a.Shell(`cd /var/lib/ipsec/nss; head -c 64 /dev/urandom >noise
			new() { certutil -S -d sql:. -z noise -k ec -q nistp256 "$@"; }
			printf 'y\n\ny\n' | new -m 1 -n ca -s CN=ca -x -t CT,, -2
			new -m 2 -n a -s CN=a -c ca -t u,u,u
			new -m 3 -n b -s CN=b -c ca -t u,u,u
			for host in a b; do /usr/libexec/ipsec/ecdsasigkey --nssdir .; done`)
		for _, file := range []string{"cert9.db", "key4.db"} {
			p.b.Write("/var/lib/ipsec/nss/"+file, p.a.Read("/var/lib/ipsec/nss/"+file))
		}
		raw := p.subnets(1, "authby=ecdsa", "leftid=@raw-a", "rightid=@raw-b", "auto=")
		ids := regexp.MustCompile(`(?m)([0-9a-f]{40}) +\(orphan\)`).FindAllStringSubmatch(p.a.Run("certutil", "-K", "-d", "sql:/var/lib/ipsec/nss"), -1)
		if len(ids) != 2 {
			t.Fatalf("have %d raw keys", len(ids))
		}
		for i, side := range []string{"--left", "--right"} {
			raw = append(raw, regexp.MustCompile(`(left|right)\w*key=\S+`).FindString(p.a.Run("/usr/libexec/ipsec/showhostkey", side, "--ckaid", ids[i][1])))
		}
		for g, own := range map[*gateway]string{p.a: "leftcert=a", p.b: "rightcert=b"} {
			g.Write(configPath, p.section("cert", p.subnets(0, "authby=ecdsa", own, "leftid=CN=a", "rightid=CN=b", "auto=")...)+p.section("raw", raw...))
		}
		// Both are loaded at run time, so that the keys have to be replayed too.
		p.start()
		p.b.Run(addconnPath, "cert", "raw")
		p.a.Run(addconnPath, "cert", "raw")
		wantText(t, p.a.whack("--name", "cert", "--initiate")+p.a.whack("--name", "raw", "--initiate"), "peer certificate", "preloaded")
		p.survivesCrash(p.flow(0), p.flow(1))
	})
}

func TestBridgesKeepTheOrderOfShunts(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		wide := func(g *gateway) string { return g.Subnet(0).Addr().String() + "/24" }
		shunt := func(name string, i, priority int, kind string) string {
			return p.section(name, p.subnets(i, "type="+kind, "authby=never", "leftid=", "rightid=", "auto=route", fmt.Sprint("priority=", priority))...)
		}
		for g, auto := range map[*gateway]string{p.a: "start", p.b: "add"} {
			config := p.section("c", "leftsubnet="+wide(p.a), "rightsubnet="+wide(p.b), "priority=1000", "auto="+auto) + shunt("pass", 1, 999, "passthrough")
			if g == p.a {
				config += shunt("drop", 2, 999, "drop") + shunt("behind", 3, 1001, "passthrough")
			}
			g.Write(configPath, config)
		}
		p.start().a.await("converged")
		if strings.Contains(p.a.daemon.Output(), "ignored for never-negotiate") {
			t.Skip("this Libreswan gives a shunt no priority, so none can go ahead of the tunnel")
		}
		tunnelled, passed, behind := p.flow(0), p.Flow(p.a.Client(1), p.b.Client(1), rate).BeginInTheClear(), p.flow(3)
		dropped := p.Flow(p.a.Client(2), p.b.Client(2), rate)
		dropped.AwaitDark()
		before := p.a.settled()

		lift := p.stayBridged()
		p.a.awaitState("c", status.Bridged)
		lift()
		p.a.handedOver(before)
		survived(t, tunnelled, behind)
		if loss := passed.Measure(); loss.Out+loss.In > 0 || passed.Tunnelled() > 0 {
			t.Errorf("of what should pass in the clear, %d were tunnelled; %v", passed.Tunnelled(), loss)
		}
		if dropped.Delivered() > 0 || dropped.Cleartext() > 0 {
			t.Errorf("of what should be dropped, %d got through and %d leaked", dropped.Delivered(), dropped.Cleartext())
		}
	})
}

func TestTwoIdentitiesBehindOneNAT(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		n := lab.NewNet(t)
		a := newGateway(t, n.Host("a", v))
		var peers []pair
		config := ""
		for _, host := range n.HostsBehindNAT(time.Minute, v, "b", "c") {
			p := pair{n, t, a, newGateway(t, host)}
			p.b.Write(configPath, p.section("c", p.subnets(0, "rightid=@"+host.Name, "auto=start")...))
			config += p.section(host.Name, p.subnets(0, "right=%any", "rightid=@"+host.Name)...)
			a.Shell(fmt.Sprintf("ip route replace %v via %v", host.Subnet(0), host.Public))
			peers = append(peers, p)
		}
		a.Write(configPath, config)
		a.supervise()
		var flows []*lab.Flow
		for _, p := range peers {
			p.b.stock()
			flows = append(flows, p.flow(0))
			a.awaitState(p.b.Name, status.Up)
		}
		a.await("converged")
		a.crash()
		survived(t, flows...)

		// c sends from b's subnet, through its own SA.
		victim, forger := peers[0].b, peers[1].b
		forged := victim.Subnet(0).Addr().Next().Next()
		reqid := regexp.MustCompile(`reqid \d+`).FindString(forger.Kernel().SAs[0])
		forger.Shell(fmt.Sprintf("ip addr add %v/32 dev lo; ip xfrm policy add src %[1]v dst %v dir out tmpl src %v dst %v proto esp %s mode tunnel",
			forged, a.Subnet(0), forger.Addr, a.Addr, reqid))
		spoof := n.Flow(forger.At(forged), a.Client(0), rate)
		spoof.OutOnly()
		spoof.AwaitDark()
		if wantNoText(t, a.metrics(), `{reason="XfrmInTmplMismatch"} 0`); spoof.Delivered() > 0 {
			t.Errorf("%d forged datagrams came through another's bridge", spoof.Delivered())
		}

		// We can't reach them, so they have to come back by themselves.
		for _, p := range peers {
			p.b.whack("--crash", a.Addr.String())
		}
		a.awaitStatus("no bridge", func(s status.Status) bool { return s.BridgedSAs == 0 })
		sealed(t, flows...)
		for _, flow := range flows {
			flow.Begin()
		}
	})
}

func TestResponderOnlyTemplate(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.section("c", p.subnets(0, "right=%any")...))
		p.b.Write(configPath, p.section("c", p.subnets(0, "auto=start")...))
		p.a.supervise()
		p.b.stock()
		p.a.awaitState("c", status.Up)
		p.survivesCrash(p.flow(0))
	})
}

// The lease dies with pluto, and only the road warrior can ask for another: it stays on its bridge until it does.
// configureAddressPool makes b a road warrior, and returns the one address that a has to lease.
func (p pair) configureAddressPool() netip.Addr {
	leased := netip.MustParseAddr("10.2.200.1")
	lines := []string{fmt.Sprint("leftsubnet=", p.a.Subnet(0)), "narrowing=yes"}
	p.a.Write(configPath, p.section("c", append(lines, "right=%any", "rightaddresspool=10.2.200.1-10.2.200.1", "leftmodecfgserver=yes")...))
	p.b.Write(configPath, p.section("c", append(lines, "rightsubnet=0.0.0.0/0", "rightmodecfgclient=yes", "auto=start")...))
	p.b.Shell(fmt.Sprintf("ip addr add %v/32 dev lo", leased))
	return leased
}

func TestRoadWarriorWithAnAddressPool(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		leased := p.configureAddressPool()
		p.a.supervise()
		p.b.stock()
		flow := p.Flow(p.a.Client(0), p.b.At(leased), rate).Begin()
		p.a.awaitState("c", status.Up)
		before := p.a.settled()
		p.a.crash()
		p.a.awaitState("c", status.Bridged)
		lab.Throughout(t, 6*time.Second, func() error { return p.a.probe("ready") })
		survived(t, flow)
		wantNoText(t, p.a.daemon.Output(), "initiating", "[WARN]  tunnel", "hears nothing")
		wantText(t, p.a.metrics(), `connection_up{connection="c"} 1`, `connection_wanted{connection="c"} 0`, "in_order 1", "converged 0")
		p.b.whack("--crash", p.a.Addr.String())
		p.a.handedOver(before)
		sealed(t, flow.Begin())
	})
}
