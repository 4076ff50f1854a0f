package test

import (
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios send plain datagrams at a gateway whose tunnel is not up. Its peer has no policy, so whatever the gateway lets by arrives.

// A path is traffic between a's side and b's, with a flow for each direction, so that each can be judged alone.
type path struct {
	name    string
	out, in *lab.Flow
}

func (p pair) path(name string, ours, theirs lab.Endpoint) path {
	p.t.Helper()
	out, in := p.Flow(ours, theirs, rate), p.Flow(theirs, ours, rate)
	out.OutOnly()
	in.OutOnly()
	return path{name, out, in}
}

// lanPath is between the subnets number i.
func (p pair) lanPath(i int) path {
	p.t.Helper()
	return p.path(fmt.Sprint("subnet ", i), p.a.Client(i), p.b.Client(i))
}

// awaitOpen waits until the paths work both ways, with a tunnel or without.
func awaitOpen(paths ...path) {
	for _, p := range paths {
		p.out.BeginInTheClear()
		p.in.BeginInTheClear()
	}
}

// awaitClosed waits until nothing gets through either way. The check that it returns fails if anything has since.
func awaitClosed(t testing.TB, paths ...path) (wantStillClosed func()) {
	t.Helper()
	var flows []*lab.Flow
	for _, p := range paths {
		flows = append(flows, p.out, p.in)
	}
	return awaitBlocked(t, flows...)
}

// awaitBlocked is awaitClosed for single flows.
func awaitBlocked(t testing.TB, flows ...*lab.Flow) (wantStillBlocked func()) {
	t.Helper()
	before := make([]int, len(flows))
	for i, flow := range flows {
		flow.AwaitDark()
		before[i] = flow.Delivered()
	}
	return func() {
		t.Helper()
		flows[0].AwaitDark() // the others send as many meanwhile
		for i, flow := range flows {
			if flow.Delivered() > before[i] {
				t.Errorf("%d datagrams of flow number %d got through", flow.Delivered()-before[i], i)
			}
		}
	}
}

// markPackets gives the packets from the gateway's LAN one mark, and those from its link another.
func (g *gateway) markPackets(out, in uint32) {
	g.t.Helper()
	g.Run("nft", fmt.Sprintf(`table inet marks { chain in { type filter hook prerouting priority mangle; iifname "lan0" meta mark set %d; iifname "eth0" meta mark set %d; }; }`, out, in))
}

func TestATunnelThatWasNeverUpIsClosed(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.markPackets(0xc0000007, 0xc0000008) // so long that 4.x's listing has no room for them
		p.a.Write(configPath, p.apart("start", 0, "auto=start")+
			p.apart("drops", 1, "auto=start", "failureshunt=drop")+
			p.apart("marks", 2, "auto=start", "mark-out=0xc0000007/0xffffffff", "mark-in=0xc0000008/0xffffffff")+
			p.apart("ipv6", 3, append(subnets6(p), "auto=start")...)+
			p.apart("vti", 5, "auto=start", "leftupdown=", "vti-interface=vti1", "vti-routing=yes", "mark=5/0xffffffff")+
			p.apart("source", 6, "auto=start", fmt.Sprint("leftsourceip=", p.a.Subnet(6).Addr().Next()))+
			p.section("transport", "type=transport", "leftprotoport=udp", "rightprotoport=udp", "auto=start")+
			p.section("transport6", append(hosts6(p), "type=transport", "auto=start")...))
		paths := []path{
			p.lanPath(0), p.lanPath(1), p.lanPath(2), p.path("the gateway's own", p.a.ownAddress(), p.b.Client(0)), p.path("IPv6", p.a.Client6(), p.b.Client6()),
			p.path("hosts", p.a.At(p.a.Addr), p.b.At(p.b.Addr)), p.path("IPv6 hosts", p.a.At(p.a.Addr6), p.b.At(p.b.Addr6)),
		}
		// These miss their connections' policies for want of updown's route.
		strays := []path{p.lanPath(5), p.path("from the outer address", p.a.At(p.a.Addr), p.b.Client(6))}
		other := p.lanPath(4)

		runner{}.start(p.a)
		awaitOpen(slices.Concat(paths, strays)...)
		p.a.daemon.Stop(syscall.SIGTERM)

		p.a.supervise()
		wantStillClosed := awaitClosed(t, paths...)
		awaitBlocked(t, strays[0].out, strays[1].out)()
		awaitOpen(other)
		p.a.crash()
		wantStillClosed()
		p.a.daemon.Stop(syscall.SIGKILL)
		wantStillClosed()

		p.a.supervise()
		wantStillClosed()
		p.a.whack("--shutdown")
		awaitOpen(paths...)
		wantEmpty(t, p.a.Kernel())
	})
}

// ownAddress is ownSocket, unconnected.
func (g *gateway) ownAddress() lab.Endpoint {
	g.t.Helper()
	addr := g.Subnet(0).Addr().Next().Next()
	g.Run("ip", "addr", "add", addr.String(), "dev", "lo")
	return g.At(addr)
}

func TestAPeerThatDisagreesLeavesItClosed(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.apart("c", 0, "auto=start", "ike=aes256-sha2_256-dh19"))
		p.b.Write(configPath, p.apart("c", 0, "ike=aes128-sha2_512-dh20"))
		p.start()
		wantStillClosed := awaitClosed(t, p.lanPath(0))
		p.a.awaitLog(p.a.daemon, "NO_PROPOSAL_CHOSEN")
		wantStillClosed()
	})
}

func TestCleartextIsNotAcceptedBesideATrap(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v).configure("ondemand", "leftsubnet=10.1.0.0/28", "rightsubnet=10.2.0.0/28")
		forwarded, own := p.Flow(p.b.Client(0), p.a.Client(0), rate), p.Flow(p.b.Client(0), p.a.ownAddress(), rate)
		forwarded.OutOnly()
		own.OutOnly()

		runner{}.start(p.a)
		forwarded.BeginInTheClear()
		own.BeginInTheClear()
		p.a.daemon.Stop(syscall.SIGTERM)

		p.a.supervise()
		awaitBlocked(t, forwarded, own)()
	})
}

func TestWhatClientsOpenAndClose(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.apart("start", 0, "auto=start")+p.apart("ondemand", 1, "auto=ondemand")+p.apart("add", 2))
		p.a.supervise()
		start, ondemand, add, declared := p.lanPath(0), p.lanPath(1), p.lanPath(2), p.lanPath(3)
		byWhack := cable{subnet: 3}
		byWhack.add(p.a, p.b)
		p.a.whack("--name", "add", "--initiate", "--asynchronous")
		awaitOpen(add, declared)

		p.a.whack("--name", "add", "--route")
		p.a.whack("--name", byWhack.name(), "--route")
		wantStillClosed := awaitClosed(t, start, ondemand, add, declared)
		for _, name := range []string{"start", "ondemand", "add", byWhack.name()} {
			p.a.ipsec("down", name)
		}
		p.a.await("converged")
		wantStillClosed()
		p.a.crash()
		p.a.await("converged")
		wantStillClosed()

		p.a.whack("--name", "start", "--unroute")
		p.a.whack("--name", "add", "--unroute")
		p.a.whack("--name", "ondemand", "--delete")
		p.a.whack("--name", byWhack.name(), "--delete")
		awaitOpen(start, ondemand, add, declared)
		p.a.crash()
		p.a.await("converged")
		wantEmpty(t, p.a.Kernel())
	})
}

func (p pair) shunt(name, kind string, lines ...string) string {
	return p.section(name, slices.Concat([]string{"type=" + kind, "authby=never", "leftid=", "rightid=", "auto=ondemand"}, lines)...)
}

func TestWhatAConfigLeavesOpen(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.apart("failure", 0, "auto=start", "failureshunt=passthrough")+
			p.apart("negotiation", 1, "auto=start", "negotiationshunt=passthrough")+
			p.apart("others", 2, "auto=start", "left=192.0.2.77")+
			// Each caller names its own part of these subnets, so nothing tells what the tunnels will take.
			p.apart("callers", 3, "auto=start", "right=%any", "rightsubnet=0.0.0.0/0", "narrowing=yes")+
			p.apart("wide", 4, "auto=start", "leftsubnet=10.1.0.64/26", "rightsubnet=10.2.0.64/26")+
			p.shunt("hole", "passthrough", p.subnets(5)...)+p.shunt("drop", "drop", p.subnets(8)...))
		p.a.supervise("--probe-timeout", "10m")
		open, closed := []path{p.lanPath(0), p.lanPath(1), p.lanPath(2), p.lanPath(3), p.lanPath(5)}, []path{p.lanPath(4), p.lanPath(8)}
		awaitOpen(open...)
		awaitClosed(t, closed...)()

		// Without pluto's own policies, too.
		lab.Must(t, syscall.Kill(p.a.pluto(), syscall.SIGSTOP))
		p.a.Run("ip", "xfrm", "policy", "flush")
		wantStillClosed := awaitClosed(t, closed...)
		awaitOpen(open...)
		wantStillClosed()
	})
}

func TestGuardsComeBackWithoutAPluto(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		for name, disable := range map[string]func(g *gateway){
			"frozen": func(g *gateway) { lab.Must(g.t, syscall.Kill(g.pluto(), syscall.SIGSTOP)) },
			"unable to start": func(g *gateway) {
				g.breakPluto()
				g.strike(syscall.SIGKILL)
			},
		} {
			t.Run(name, func(t *testing.T) {
				p := newPair(t, v)
				p.a.Write(configPath, p.apart("c", 0, "auto=ondemand"))
				p.a.supervise("--probe-timeout", "10m")
				byWhack := cable{subnet: 1}
				byWhack.add(p.a, p.b)
				p.a.whack("--name", byWhack.name(), "--route")
				paths := []path{p.lanPath(0), p.lanPath(1)}
				awaitClosed(t, paths...)

				disable(p.a)
				p.a.Run("ip", "xfrm", "policy", "flush")
				awaitClosed(t, paths...)()
				wantBriefLeak(t, paths...)
			})
		}
	})
}

// breakPluto has each new pluto exit at once.
func (g *gateway) breakPluto() {
	g.t.Helper()
	g.Write(plutoPath, "#!/bin/sh\nexit 1\n")
}

// wantBriefLeak is for a flush that nothing could prevent: what passes until the guards are back must be less than half a second's worth.
func wantBriefLeak(t testing.TB, paths ...path) {
	t.Helper()
	for _, p := range paths {
		out, in := p.out.Delivered(), p.in.Delivered()
		if t.Logf("%s: %d datagrams passed out, and %d in", p.name, out, in); max(out, in) > rate/2 {
			t.Errorf("%s was open for too long", p.name)
		}
	}
}

func TestGuardsComeBackAfterPlutosOwnFlush(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.apart("trap", 0, "auto=ondemand")+p.apart("start", 1, "auto=start"))
		p.a.supervise("--preserve", "restore")
		paths := []path{p.lanPath(0), p.lanPath(1)}
		awaitClosed(t, paths...)

		// The next pluto flushes too, as it starts.
		p.a.strike(syscall.SIGTERM)
		p.a.await("ready")
		awaitClosed(t, paths...)()
		p.a.breakPluto()
		p.a.strike(syscall.SIGTERM)
		awaitClosed(t, paths...)()
		wantBriefLeak(t, paths...)
	})
}

func TestWhatCannotBeLoadedAgainStaysClosed(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.apart("c", 0, "auto=start"))
		p.a.supervise("--claim-timeout", "1s")
		wantStillClosed := awaitClosed(t, p.lanPath(0))

		p.a.Write(configPath, p.apart("c", 0, "auto=start", "esp=no-such-cipher"))
		p.a.daemon.Stop(syscall.SIGTERM)
		p.a.Remove("/run/pluto/state/config") // with which the edit would be kept out
		p.a.supervise("--claim-timeout", "1s")
		wantNoText(t, p.a.whack("--status"), `"c":`)
		lab.Throughout(t, 3*time.Second, func() error { wantStillClosed(); return nil })
	})
}

func TestAStandbyThatLeavesOpensNothing(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		standby := p.apart("standby", 0)
		p.a.Write(configPath, p.apart("primary", 0, "right=192.0.2.99", "auto=start")+standby)
		p.b.Write(configPath, standby)
		p.start()
		flow := p.Flow(p.a.Client(0), p.b.Client(0), rate)
		flow.OutOnly()
		p.a.ipsec("down", "primary") // 5.x gives no other connection the subnets of one that is still trying
		p.b.whack("--name", "standby", "--initiate")
		flow.Begin()

		p.b.whack("--name", "standby", "--delete")
		p.a.awaitStatus("the standby down", func(s status.Status) bool { return connection(s, "standby").State != status.Up })
		awaitClosed(t, p.lanPath(0))()
		sealed(t, flow)
	})
}

func TestDownLeavesATunnelThatStartsByItselfClosed(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v).configure("start", "leftsubnet=10.1.0.0/28", "rightsubnet=10.2.0.0/28").start()
		lan := p.lanPath(0)
		lan.out.Begin()
		p.a.ipsec("down", "c")
		p.b.whack("--shutdown")
		p.a.await("converged")
		awaitClosed(t, lan)()
		sealed(t, lan.out)
	})
}

func TestAGatewaysOwnPacketsAreClosedUntilUpdownHasRouted(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.useStockUpdown()
		p.configure("start", p.subnets(0, "leftsourceip=10.1.0.2")...).a.supervise()
		// Without the route, this is the address that a socket gets if it asks for none.
		outer := p.path("from the outer address", p.a.At(p.a.Addr), p.b.Client(0))
		awaitBlocked(t, outer.out)()

		// With the route, whoever uses that address means to, as on bare pluto.
		p.b.stock()
		p.flow(0)
		p.a.Run("ip", "neigh", "replace", "10.2.0.1", "lladdr", "02:00:00:00:00:02", "dev", "eth0") // that route has no gateway
		awaitOpen(outer)
	})
}

func TestAnInterfacesTrafficDoesNotTakeThePlainRoute(t *testing.T) {
	longOnly(t)
	t.Parallel()
	for name, lines := range map[string][]string{
		"ipsec-interface": {"ipsec-interface=1"},
		"VTI":             {"vti-interface=vti1", "vti-routing=yes", "mark=5/0xffffffff"},
	} {
		t.Run(name, func(t *testing.T) {
			eachVersion(t, func(t *testing.T, v lab.System) {
				p := newPair(t, v)
				p.a.useStockUpdown()
				// Not subnet 0, whose address the script would find in the lab's wider route, and so add none for a VTI.
				p.b.Write(configPath, p.section("c", p.subnets(1)...))
				p.a.Write(configPath, p.section("c", p.subnets(1, append(lines, "auto=start")...)...))
				flow := p.Flow(p.a.Client(1), p.b.Client(1), rate)
				flow.OutOnly()
				runner{}.start(p.a)
				flow.BeginInTheClear()
				p.a.daemon.Stop(syscall.SIGTERM)

				p.a.supervise()
				wantStillBlocked := awaitBlocked(t, flow)
				p.a.crash()
				wantStillBlocked()

				p.b.stock()
				flow.Begin()
				p.survivesCrash(flow)

				p.a.ipsec("down", "c")
				p.b.whack("--shutdown")
				p.a.await("converged")
				awaitBlocked(t, flow)()
				// Libreswan 5 takes the route away before it answers, and only a poll can tell.
				t.Logf("%d datagrams left in the clear at the down", flow.Cleartext())
			})
		})
	}
}

func TestAWiderPassthroughDoesNotOpenAConnectionWithinIt(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		around := p.section("around", "leftsubnet=10.1.0.0/16", "rightsubnet=10.2.0.0/16", "type=passthrough", "authby=never", "leftid=", "rightid=", "auto=route")
		p.a.Write(configPath, around+p.closedSubnet("within", 1))
		p.a.supervise()
		p.a.awaitTraffic("within", status.Blocked, false)
		p.Flow(p.a.Client(0), p.b.Client(0), rate).BeginInTheClear()
		wantClosed(t, p.unanswered(1))
	})
}
