package test

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios have tunnels that take the host's own traffic. The guards must leave it all that it needs to bring them up.

// bothWays runs a scenario beside bare pluto, on both versions.
func bothWays(t *testing.T, scenario func(t *testing.T, p pair, r runner)) {
	t.Helper()
	eachVersion(t, func(t *testing.T, v lab.System) {
		besideBare(t, func(t *testing.T, r runner) { scenario(t, newPair(t, v), r) })
	})
}

func (g *gateway) awaitCallFrom(id string) {
	g.t.Helper()
	lab.Eventually(g.t, func() error { return g.wasCalledBy(id) })
}

// serveName makes the gateway a name server that gives one IPv4 address for any name.
func (g *gateway) serveName(at, answer netip.Addr) {
	g.t.Helper()
	var conn *net.UDPConn
	lab.Must(g.t, g.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(at, 53)))
		return err
	}))
	g.t.Cleanup(func() { conn.Close() })
	go func() {
		const header, typeAndClass, typeA = 12, 4, 1
		for query := make([]byte, 512); ; {
			_, from, err := conn.ReadFromUDP(query)
			if err != nil {
				return
			}
			endOfName := header + slices.Index(query[header:], 0) + 1
			reply := slices.Concat(query[:2], []byte{0x81, 0x80, 0, 1, 0, 0, 0, 0, 0, 0}, query[header:endOfName+typeAndClass])
			if query[endOfName+1] == typeA {
				reply[7] = 1 // the number of answers
				reply = slices.Concat(reply, []byte{0xc0, header, 0, typeA, 0, 1, 0, 0, 0, 0, 0, 4}, answer.AsSlice())
			}
			_, _ = conn.WriteToUDP(reply, from) // the client asks again
		}
	}()
}

// configureFullTunnel has a send everything but its LAN's traffic to b, which it knows by name. Its name server is b too.
func (p pair) configureFullTunnel(more ...string) {
	p.t.Helper()
	p.b.serveName(p.b.Addr, p.b.Addr)
	p.a.Write("/etc/resolv.conf", fmt.Sprintf("nameserver %v\n", p.b.Addr))
	p.a.setup("dnssec-enable=no")
	p.a.Write(configPath, p.section("c", append(more, "right="+peerName, "rightsubnet=0.0.0.0/0", "auto=start")...)+
		p.shunt("lan", "passthrough", "rightsubnet=10.1.0.0/16"))
}

func TestAFullTunnelLeavesTheHostItsResolverDHCPAndLAN(t *testing.T) {
	withoutESP(t)
	bothWays(t, func(t *testing.T, p pair, r runner) {
		p.configureFullTunnel()
		own := p.a.At(p.a.Addr)
		dhcp := p.Flow(own.Port(68), p.b.At(p.b.Addr).Port(67), rate)
		lan, loopback := p.path("LAN", own, p.a.Client(0)), p.path("loopback", own, own)
		r.start(p.a)
		dhcp.BeginInTheClear()
		awaitOpen(lan, loopback)
		if r.supervised {
			wantStillClosed := awaitClosed(t, p.path("the rest", own, p.b.Client(0)))
			// This pluto is the first that has to find its peer from behind the guards.
			p.a.crash()
			wantStillClosed()
		}
		p.b.Write(configPath, p.section("c", "rightsubnet=0.0.0.0/0"))
		p.b.stock()
		p.b.awaitCallFrom("@a")
	})
}

func TestALaptopWithALeaseHasItsTunnelAndItsLAN(t *testing.T) {
	longOnly(t)
	t.Parallel()
	for name, lines := range map[string][]string{
		"IKEv2": {"narrowing=yes", "leftsubnet=0.0.0.0/0"},
		"IKEv1": {"ikev2=no", "modecfgpull=yes"},
	} {
		t.Run(name, func(t *testing.T) {
			bothWays(t, func(t *testing.T, p pair, r runner) {
				leased := netip.MustParseAddr("10.1.200.1")
				common := append(slices.Clone(lines), "leftmodecfgclient=yes", "rightmodecfgserver=yes", fmt.Sprint("rightsubnet=", p.b.Subnet(0)))
				p.a.setup("ikev1-policy=accept")
				p.b.setup("ikev1-policy=accept")
				p.a.Write(configPath, p.section("c", append(slices.Clone(common), "auto=start")...))
				p.b.Write(configPath, p.section("c", append(common, "left=%any", "leftsubnet=", fmt.Sprintf("leftaddresspool=%v-%[1]v", leased))...))
				p.a.Run("ip", "addr", "add", leased.String(), "dev", "lo")
				outer := p.path("from the outer address", p.a.At(p.a.Addr), p.b.Client(0))
				r.start(p.a)
				awaitOpen(p.lanPath(0)) // which the laptop forwards, and its tunnel will never take
				if r.supervised {
					awaitBlocked(t, outer.out)()
				}
				p.b.stock()
				p.Flow(p.a.At(leased), p.b.Client(0), rate).Begin()
				if r.supervised {
					p.a.whack("--listen") // after which the supervisor reads the connections again
					p.a.await("converged")
				}
				awaitOpen(outer)
			})
		})
	}
}

// forgetNeighbours also drops the permanent entries that the lab has made.
func forgetNeighbours(gateways ...*gateway) {
	for _, g := range gateways {
		g.Run("ip", "-6", "neigh", "flush", "dev", "eth0", "nud", "all")
	}
}

func TestHostsFindEachOtherOverIPv6(t *testing.T) {
	withoutESP(t)
	bothWays(t, func(t *testing.T, p pair, r runner) {
		p.configure("ondemand", append(hosts6(p), "type=transport")...)
		p.b.stock()
		r.start(p.a)
		p.a.Run("ip", "xfrm", "policy", "flush")
		if r.supervised {
			p.a.awaitKernel("the trap again", func(k lab.Kernel) bool { return !k.Matching("tmpl").Empty() })
		}
		forgetNeighbours(p.a, p.b)
		p.b.whack("--name", "c", "--initiate", "--asynchronous")
		p.a.awaitLog(p.b.daemon, "sent IKE_AUTH request")
	})
}

func TestATunnelBetweenHostsComesUp(t *testing.T) {
	longOnly(t)
	t.Parallel()
	for name, lines := range map[string][]string{
		"IPv6":       {"left=2001:db8::1", "right=2001:db8::2", "type=transport"},
		"ESP in UDP": {"encapsulation=yes"},
		"IPComp":     {"compress=yes"},
	} {
		t.Run(name, func(t *testing.T) {
			eachVersion(t, func(t *testing.T, v lab.System) {
				p := newPair(t, v)
				ours, theirs := p.a.At(p.a.Addr), p.b.At(p.b.Addr)
				if name == "IPv6" {
					ours, theirs = p.a.At(p.a.Addr6), p.b.At(p.b.Addr6)
				}
				p.configure("start", lines...)
				forgetNeighbours(p.a, p.b)
				p.start()
				flow := p.Flow(ours, theirs, rate).Begin()
				if name == "IPv6" {
					p.a.settled()
					p.a.Run("ip", "xfrm", "policy", "flush")
					p.a.awaitKernel("the tunnel's policies again", func(k lab.Kernel) bool { return len(k.Matching("tmpl").Policies) == 2 })
					forgetNeighbours(p.a, p.b)
					flow.Begin()
				}
			})
		})
	}
}

// The lab's kernels have no ESP in TCP, so this goes only as far as the connection.
func TestIKEOverTCPPassesTheGuards(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	for _, role := range []string{"initiator", "responder"} {
		t.Run(role, func(t *testing.T) {
			bothWays(t, func(t *testing.T, p pair, r runner) {
				p.a.setup("listen-tcp=yes")
				p.b.setup("listen-tcp=yes")
				p.configure("start", "enable-tcp=yes", "tcp-remoteport=4500")
				if role == "initiator" {
					p.b.stock()
					r.start(p.a)
					if r.supervised {
						p.a.crash() // so that the guards are there before the call
						p.b.daemon.Stop(syscall.SIGKILL)
						p.b.stock()
						p.a.whack("--name", "c", "--initiate", "--asynchronous")
					}
					p.b.awaitLog(p.b.daemon, "accepted connection")
					return
				}
				r.start(p.a)
				runner{}.start(p.b)
				p.b.whack("--name", "c", "--initiate", "--asynchronous")
				p.b.awaitLog(p.a.daemon, "accepted connection")
			})
		})
	}
}

func TestALaptopsUpAndDown(t *testing.T) {
	longOnly(t)
	bothWays(t, func(t *testing.T, p pair, r runner) {
		p.configure("add", "rightsubnet=0.0.0.0/0")
		p.b.stock()
		r.start(p.a)
		internet := p.Flow(p.a.At(p.a.Addr), p.b.Client(0), rate).BeginInTheClear()
		for range 2 {
			p.a.ipsec("up", "c")
			internet.Begin()
			internet.Pause(true) // a packet that met a trap would bring the tunnel up again
			p.a.ipsec("down", "c")
			p.b.whack("--name", "c", "--unroute")
			if p.a.System.Name == lab.V4.Name { // which keeps a trap after a down
				p.a.whack("--name", "c", "--unroute")
			}
			internet.Pause(false)
			internet.BeginInTheClear()
			wantEmpty(t, p.a.Kernel())
		}
	})
}

func TestAHubPassesWhatItsSpokesSendEachOther(t *testing.T) {
	longOnly(t)
	bothWays(t, func(t *testing.T, p pair, r runner) {
		other := pair{p.Net, t, p.a, newGateway(t, p.Host("c", p.a.System))}
		var config string
		for _, spoke := range []pair{p, other} {
			lines := []string{"leftsubnet=10.0.0.0/8", fmt.Sprint("rightsubnet=", spoke.b.Subnet(0)), "rightid=@" + spoke.b.Name}
			config += spoke.section(spoke.b.Name, append(lines, "auto=start")...)
			spoke.b.Write(configPath, spoke.section("hub", lines...))
			runner{}.start(spoke.b)
		}
		p.a.Write(configPath, config+p.section("absent", "right=192.0.2.99", "leftsubnet=10.0.0.0/8", "rightsubnet=10.4.0.0/16", "auto=start"))
		r.start(p.a)
		p.flow(0)
		p.Flow(p.b.Client(0), other.b.Client(0), rate).Begin()
	})
}

func TestAGatewayKeepsItsLANWithinItsPeersSubnet(t *testing.T) {
	withoutESP(t)
	bothWays(t, func(t *testing.T, p pair, r runner) {
		p.a.Write(configPath, p.section("c", "leftsubnet=10.0.0.0/15", "rightsubnet=10.0.0.0/8", "auto=start")+
			p.shunt("lan", "passthrough", "leftsubnet=10.0.0.0/15", "rightsubnet=10.0.0.0/15"))
		p.a.Run("ip", "addr", "add", "10.0.0.1", "dev", "lo")
		lan := p.path("LAN", p.a.At(netip.MustParseAddr("10.0.0.1")), p.a.Client(1))
		r.start(p.a)
		awaitOpen(lan)
		if r.supervised {
			wantStillClosed := awaitClosed(t, p.lanPath(0))
			p.a.breakPluto()
			p.a.strike(syscall.SIGKILL)
			wantStillClosed()
			awaitOpen(lan)
		}
	})
}

func TestADemotedGatewayPassesItsClustersTraffic(t *testing.T) {
	withoutESP(t)
	bothWays(t, func(t *testing.T, p pair, r runner) {
		r.start(p.a)
		c := cable{}
		c.add(p.a, p.b)
		p.a.whack("--name", c.name(), "--route")
		lan := p.lanPath(0)
		awaitBlocked(t, lan.out)

		p.a.Run("ip", "-4", "xfrm", "policy", "deleteall")
		if r.supervised {
			p.a.awaitState(c.name(), status.Fenced)
			p.a.crash()
			p.a.await("converged")
		}
		awaitOpen(lan)
		wantEmpty(t, p.a.Kernel())
	})
}

// Open vSwitch writes sections into a file that the config includes, and adds them itself.
func TestWhatAControllerHasAddedOpensWhenItTurnsIPsecOff(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.supervise()
		p.a.Write(configPath, p.apart("deleted", 0, "auto=route")+p.apart("dropped", 1, "auto=route"))
		for _, name := range []string{"deleted", "dropped"} {
			p.a.ipsec("add", name)
			p.a.ipsec("route", name)
		}
		deleted, dropped := p.lanPath(0), p.lanPath(1)
		p.a.crash()
		awaitClosed(t, deleted, dropped)

		p.a.Write(configPath, "")
		p.a.ipsec("delete", "deleted")
		awaitOpen(deleted)
		// This is OpenShift's way.
		p.a.Shell("ip xfrm state flush; ip xfrm policy flush; pluto-supervisor restart")
		p.a.await("converged")
		awaitOpen(dropped)
		wantEmpty(t, p.a.Kernel())
	})
}
