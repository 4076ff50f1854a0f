package test

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// spareAddress is on no host until a scenario adds it. It can come and go while the plain route to the peer stays.
const spareAddress = "198.18.0.1"

// outbound starts traffic from a's subnet number i to b's. None comes back, so all that leaks is a's doing.
func (p pair) outbound(i int) *lab.Flow {
	p.t.Helper()
	flow := p.Flow(p.a.Client(i), p.b.Client(i), rate)
	flow.OutOnly()
	return flow
}

// ranges are the lines for a tunnel between the first addresses of the two LANs, with that length of prefix.
func (p pair) ranges(bits int, more ...string) []string {
	return append([]string{fmt.Sprintf("leftsubnet=%v/%d", p.a.Subnet(0).Addr(), bits), fmt.Sprintf("rightsubnet=%v/%d", p.b.Subnet(0).Addr(), bits)}, more...)
}

// addByWhack loads a connection from local to b, between the subnets number i. Options for the local end may follow.
func (p pair) addByWhack(name, local string, i int, more ...string) {
	p.t.Helper()
	p.a.whack(slices.Concat([]string{"--name", name, "--psk", "--encrypt", "--tunnel", "--host", local, "--client", p.a.Subnet(i).String()}, more,
		[]string{"--to", "--host", p.b.Addr.String(), "--client", p.b.Subnet(i).String()})...)
}

// rebootStock gives the gateway a new stock pluto and an empty kernel, without a word to its peers.
func (g *gateway) rebootStock() {
	g.t.Helper()
	g.daemon.Stop(syscall.SIGKILL)
	g.flush()
	runner{}.start(g)
}

func (g *gateway) flush() {
	g.t.Helper()
	g.Shell("ip xfrm policy flush; ip xfrm state flush")
}

var trapped = regexp.MustCompile(`; (prospective erouted|routed-ondemand)$`)

// awaitTrap waits until pluto has the connection routed, and the kernel has a trap for what goes to that subnet.
func (g *gateway) awaitTrap(name string, to netip.Prefix) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		if have := g.loaded()[name]; !trapped.MatchString(have) {
			return fmt.Errorf("%s: want %q routed, have %q", g.Name, name, have)
		}
		return nil
	})
	g.awaitKernel("a trap for "+name, func(k lab.Kernel) bool {
		return slices.ContainsFunc(k.Matching(fmt.Sprint("dst ", to, " dir out")).Policies, func(policy string) bool {
			return strings.Contains(policy, "tmpl") && !strings.Contains(policy, "action block")
		})
	})
}

// awaitInitiate waits until pluto has called the connection's peer, which does not answer.
func (g *gateway) awaitInitiate(name string) {
	g.t.Helper()
	exchange := regexp.MustCompile(`"` + name + `".*sent IKE_SA_INIT request`)
	lab.Eventually(g.t, func() error {
		if states := g.whack("--showstates"); !exchange.MatchString(states) {
			return fmt.Errorf("%s: pluto is not initiating %s:\n%s", g.Name, name, states)
		}
		return nil
	})
}

// staysSealed is sealed for a period.
func staysSealed(t testing.TB, period time.Duration, flow *lab.Flow) {
	t.Helper()
	lab.Throughout(t, period, func() error {
		if leaked := flow.Cleartext(); leaked > 0 {
			return fmt.Errorf("%d datagrams crossed the wire in the clear", leaked)
		}
		return nil
	})
}

// wantOpen checks that a new flow passes in the clear without having to wait.
func wantOpen(t testing.TB, flow *lab.Flow) {
	t.Helper()
	lab.Within(t, darkLimit, func() error {
		if flow.Cleartext() == 0 {
			return errors.New("traffic that no connection protects is held back")
		}
		return nil
	})
}

func (g *gateway) staysUnconverged(period time.Duration) {
	g.t.Helper()
	lab.Throughout(g.t, period, func() error {
		if g.status().Converged.OK {
			return fmt.Errorf("%s: the status says converged", g.Name)
		}
		return nil
	})
}

func TestARouteWaitsClosedForItsAddress(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Run("ip", "addr", "add", spareAddress, "dev", "lo")
		p.a.supervise("--claim-timeout", "2s")
		p.addByWhack("c", spareAddress, 0)
		p.a.whack("--name", "c", "--route")
		p.a.awaitKernel("a trap and its guards", func(k lab.Kernel) bool { return len(k.Policies) == 1+guardsEach })

		p.a.Run("ip", "addr", "del", spareAddress+"/32", "dev", "lo")
		p.a.crash()
		flow := p.outbound(0)
		staysSealed(t, 8*time.Second, flow)
		p.a.staysUnconverged(time.Second)
		flow.Pause(true)
		sealed(t, flow)

		p.a.Run("ip", "addr", "add", spareAddress, "dev", "lo")
		p.a.awaitTrap("c", p.b.Subnet(0))
		p.a.await("converged")
		sealed(t, flow)
	})
}

func TestAutoWaitsForALateAddress(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.section("routed", p.subnets(0, "left="+spareAddress, "auto=ondemand")...)+
			p.section("started", p.subnets(1, "left="+spareAddress, "auto=start")...))
		p.a.supervise()

		p.a.Run("ip", "addr", "add", spareAddress, "dev", "lo")
		p.a.awaitListening(spareAddress)
		p.a.awaitTrap("routed", p.b.Subnet(0))
		p.a.awaitInitiate("started")
		wantNoText(t, p.a.whack("--showstates"), `"routed"`)
	})
}

func TestAConnectionWaitsForTheDefaultRoute(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("ondemand", p.subnets(0, "left=%defaultroute")...).a.supervise()
		p.a.awaitStatus("c waiting, and no convergence", func(s status.Status) bool {
			return regexp.MustCompile("not loaded|waiting").MatchString(connection(s, "c").Detail) && !s.Converged.OK
		})

		p.a.Run("ip", "route", "add", "default", "via", p.b.Addr.String())
		p.a.awaitTrap("c", p.b.Subnet(0))
		wantText(t, p.a.loaded()["c"], p.a.Addr.String())
		p.a.await("converged")
		p.a.wantNoRestart()
	})
}

func TestARejectedConnectionIsInTheStatus(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.section("bad", p.subnets(0, "esp=nonsense")...)+p.section("good", p.subnets(1, "auto=ondemand", "dpdaction=restart")...))
		p.a.supervise()
		p.a.awaitState("good", status.Routed)

		p.a.awaitStatus("the rejected connection", func(s status.Status) bool { return connection(s, "bad").Name != "" })
		p.a.staysUnconverged(3 * time.Second)
		// Libreswan 5 warns of dpdaction=, and the words of that are no connections.
		if connections := p.a.status().Connections; len(connections) != 2 {
			t.Errorf("have %v", connections)
		}
	})
}

func TestWidenedSubnetsCarryAllTheirTraffic(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("start", p.ranges(24)...).start().a.settled()
		covered := p.outbound(0).Begin()

		p.configure("start", p.ranges(16)...).b.rebootStock()
		p.a.Run("pluto-supervisor", "restart")
		const added = 16 // the first subnet beyond the /24
		p.flow(added)
		p.flow(0)
		p.a.awaitStatus("convergence, and no SA bridged", func(s status.Status) bool { return s.Converged.OK && s.BridgedSAs == 0 })
		p.a.awaitKernel("nothing of the old subnets", func(k lab.Kernel) bool { return k.Matching("/24").Empty() })
		sealed(t, covered)
	})
}

func TestNarrowedSubnetsLetTheRestGoOnceItIsOpened(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("start", p.ranges(24)...).start().a.settled()
		covered := p.outbound(0).Begin()

		p.configure("start", p.subnets(0)...).b.rebootStock()
		p.a.Run("pluto-supervisor", "restart")
		rest := p.outbound(1)
		staysSealed(t, time.Second, rest)
		p.a.Run("pluto-supervisor", "open", "c")
		wantOpen(t, rest)
		p.flow(0)
		p.a.awaitStatus("convergence, and no SA bridged", func(s status.Status) bool { return s.Converged.OK && s.BridgedSAs == 0 })
		p.a.awaitKernel("nothing of the old subnets", func(k lab.Kernel) bool { return k.Matching("/24").Empty() })
		sealed(t, covered)
	})
}

func TestAMovedPassthroughLeavesNoHole(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		passOnly := func(i int) {
			p.a.Write(configPath, p.section("c", p.ranges(16, "auto=ondemand")...)+
				p.section("pass", p.subnets(i, "type=passthrough", "authby=never", "leftid=", "rightid=", "auto=ondemand")...))
		}
		passOnly(5)
		p.a.supervise()
		p.a.settled()
		p.outbound(5).BeginInTheClear().Pause(true)

		passOnly(6)
		p.a.Run("pluto-supervisor", "restart")
		staysSealed(t, 2*time.Second, p.outbound(5))
		wantOpen(t, p.outbound(6))
	})
}

func TestTheLastDefinitionOutlastsACrash(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("ondemand", p.subnets(0)...).a.supervise()
		p.a.Write("/etc/other.conf", p.section("c", p.subnets(1, "auto=ondemand")...))
		p.a.Run(addconnPath, "--config", "/etc/other.conf", "c")
		p.a.whack("--name", "c", "--route")
		p.a.awaitTrap("c", p.b.Subnet(1))
		p.a.settled()

		p.a.crash()
		if have := p.a.loaded()["c"]; !strings.Contains(have, p.b.Subnet(1).String()) {
			t.Fatalf("want the other file's definition, have %q", have)
		}
		p.a.awaitTrap("c", p.b.Subnet(1))
		p.a.await("converged")
		p.a.awaitKernel("nothing of the config's definition", func(k lab.Kernel) bool { return k.Matching(p.b.Subnet(0).String()).Empty() })
	})
}

func TestAnAddEndsAutoUntilARestart(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("ondemand", p.subnets(0)...).a.supervise()
		p.a.Run(addconnPath, "--config", "/etc/ipsec.conf", "c")
		p.a.awaitState("c", status.Loaded)
		p.a.crash()
		p.a.await("converged")
		wantEmpty(t, p.a.Kernel().Matching(p.b.Subnet(0).String()))

		p.a.Run("pluto-supervisor", "restart")
		p.a.awaitTrap("c", p.b.Subnet(0))
		p.a.crash()
		p.a.awaitTrap("c", p.b.Subnet(0))
	})
}

func TestASectionThatIsRemovedJustAfterItsAddGoesWithARestart(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("add", p.subnets(0)...).a.supervise()
		p.a.Run(addconnPath, "--config", configPath, "c")
		p.a.Write(configPath, "")
		// Meanwhile the supervisor compares the ledger with the file.
		lab.Throughout(t, 2*time.Second, func() error { return p.a.probe("ready") })
		p.a.Run("pluto-supervisor", "restart")
		p.a.wantConnections(0)
	})
}

func TestATrapThatNoSupervisorSawGoesWithItsConnection(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.supervise()
		p.a.Write("/etc/updown", blockingUpdown)
		p.addByWhack("c", p.a.Addr.String(), 0, "--updown", "/etc/updown")
		p.a.Write("/run/block", "")
		p.a.Start(whackPath, "--name", "c", "--route")
		p.a.awaitFile("/run/blocked")
		p.a.awaitKernel("a trap", func(k lab.Kernel) bool { return !k.Matching("tmpl").Empty() })

		p.a.daemon.Stop(syscall.SIGKILL)
		p.a.Remove("/run/block")
		p.a.supervise()
		p.a.whack("--name", "c", "--delete")
		wantEmpty(t, p.a.Kernel())
	})
}

func TestARoadWarriorWhoReturnedStaysOnItsBridge(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		leased := p.configureAddressPool()
		p.a.supervise()
		p.b.stock()
		p.a.awaitState("c", status.Up)

		// The client would call again at once, so its IKE_SA_INIT is dropped until the template is down.
		lift := p.a.dropIKE("@th,208,8 34")
		p.a.whack("--name", "c", "--terminate")
		p.a.awaitKernel("no SA", func(k lab.Kernel) bool { return len(k.SAs) == 0 })
		p.b.rebootStock()
		lift()
		p.a.awaitState("c", status.Up)
		flow := p.Flow(p.a.Client(0), p.b.At(leased), rate).Begin()
		p.a.settled()

		p.a.crash()
		p.a.whack("--listen") // a request makes the supervisor look again
		staysSealed(t, 4*time.Second, flow)
		p.a.awaitState("c", status.Bridged)
		survived(t, flow)
	})
}

func TestADeleteDuringTheReplayAfterALongOutageHolds(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.supervise()
		p.addByWhack("c", p.a.Addr.String(), 0)
		p.a.addWithUpdown("slow", 77, blockingUpdown)
		p.a.whack("--name", "slow", "--route")
		p.a.settled()

		mend := p.a.keepPlutoFromStarting()
		p.a.strike(syscall.SIGKILL)
		// Each restart is another start that fails.
		for range 6 {
			wantFailure(t, p.a.Try("pluto-supervisor", "restart"), "FIFO")
		}
		p.a.Write("/run/block", "")
		mend()
		p.a.awaitFile("/run/blocked")

		client := p.a.Start(whackPath, "--name", "c", "--delete")
		p.a.awaitAnswerOrQueue(client)
		p.a.Remove("/run/block")
		if r := client.Wait(); r.Code != 0 {
			t.Fatalf("the delete failed: %v", r)
		}
		p.a.await("ready")
		if have, loaded := p.a.loaded()["c"]; loaded {
			t.Errorf("the delete was acknowledged, and pluto has %s", have)
		}
	})
}

// awaitAnswerOrQueue waits until a client has its answer, or has been waiting for it at the gate for a while.
func (g *gateway) awaitAnswerOrQueue(client *lab.Process) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		// The listener has a line too.
		if client.Running() && strings.Count(g.Run("cat", "/proc/net/unix"), " "+gatePath+"\n") < 2 {
			return fmt.Errorf("%s: the client has not reached the gate", g.Name)
		}
		return nil
	})
	// Nothing shows from outside whether the gate has queued a request, or has yet to look at it.
	for began := time.Now(); client.Running() && time.Since(began) < 2*time.Second; {
		time.Sleep(50 * time.Millisecond)
	}
}

func TestATemplatesInitiateOutlastsACrash(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("add", p.subnets(0, "right=%any")...).a.supervise()
		p.a.whack("--name", "c", "--initiate", "--remote-host", p.b.Addr.String(), "--asynchronous")
		p.a.awaitInitiate("c")

		p.a.crash()
		p.a.awaitInitiate("c")
		wantText(t, p.a.whack("--showstates"), p.b.Addr.String())
		p.a.staysUnconverged(time.Second)
	})
}

// A bare pluto has initiated an auto=start connection before any peer could, and so revives it whoever made its last tunnel.
func TestAStartedConnectionIsRevivedThoughItsPeerCameFirstAfterACrash(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		// Our own requests are lost at first. That makes us the responder, who leaves the peer two seconds after a crash.
		const initiatorsRequest = "@th,216,8 0x08"
		lift := p.b.dropIKE(initiatorsRequest)
		p.configure("start", p.subnets(0)...).start()
		p.b.whack("--name", "c", "--initiate")
		p.a.awaitState("c", status.Up)

		p.a.crash()
		p.a.daemon.Signal(syscall.SIGSTOP)
		lift()
		p.b.whack("--crash", p.a.Addr.String())
		p.a.awaitKernel("the peer's new SAs", func(k lab.Kernel) bool { return len(k.SAs) >= 4 })
		p.a.daemon.Signal(syscall.SIGCONT)
		p.a.awaitStatus("the handover", func(s status.Status) bool { return s.Converged.OK && s.BridgedSAs == 0 })
		wantNoText(t, p.a.whack("--status"), "+UP")

		before := len(p.a.daemon.Output())
		p.b.whack("--name", "c", "--terminate")
		lab.Eventually(t, func() error {
			if !strings.Contains(p.a.daemon.Output()[before:], "initiator established Child SA") {
				return errors.New("the connection has not been revived")
			}
			return nil
		})
		p.a.await("converged")
	})
}
