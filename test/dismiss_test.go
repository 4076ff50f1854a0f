package test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// A roadWarrior is a gateway that has leased an address, and its traffic to the inside.
type roadWarrior struct {
	*gateway
	flow *lab.Flow
}

// withRoadWarriors makes a supervised gateway with the pool "c", and has alice and bob connect, in that order.
func withRoadWarriors(t *testing.T, v lab.System, more ...string) (a *gateway, alice, bob roadWarrior) {
	t.Helper()
	n := lab.NewNet(t)
	a = newGateway(t, n.Host("a", v))
	lines := append([]string{fmt.Sprint("leftsubnet=", a.Subnet(0)), "narrowing=yes"}, more...)
	pool := []string{"right=%any", "rightid=%any", "rightaddresspool=10.2.200.1-10.2.200.2", "leftmodecfgserver=yes"}
	a.Write(configPath, pair{n, t, a, a}.section("c", append(lines, pool...)...))
	a.supervise()

	connect := func(name, leased string) roadWarrior {
		p := pair{n, t, a, newGateway(t, n.Host(name, v))}
		p.b.Write(configPath, p.section("c", append(lines, "rightid=@"+name, "rightsubnet=0.0.0.0/0", "rightmodecfgclient=yes", "auto=start")...))
		p.b.Run("ip", "addr", "add", leased+"/32", "dev", "lo")
		p.b.stock()
		return roadWarrior{p.b, n.Flow(a.Client(0), p.b.At(netip.MustParseAddr(leased)), rate).Begin()}
	}
	alice, bob = connect("alice", "10.2.200.1"), connect("bob", "10.2.200.2")
	a.awaitStatus("two peers", func(s status.Status) bool { return len(connection(s, "c").Peers.Items()) == 2 })
	return a, alice, bob
}

func TestEndingAPeerEndsItsBridgeAndNoOther(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		a, alice, bob := withRoadWarriors(t, v)
		a.Run("pluto-supervisor", "restart")
		a.awaitState("c", status.Bridged)

		reply := a.whack("--deleteid", "--name", "@alice")
		wantText(t, reply, fmt.Sprintf(`ended the bridged tunnel of "c" with %v`, alice.Addr))
		wantNoText(t, reply, bob.Addr.String(), "no connections matching")
		wantEmpty(t, a.Kernel().Matching(alice.Addr.String()+" "))
		alice.flow.AwaitDark()
		survived(t, bob.flow)

		wantText(t, a.whack("--crash", bob.Addr.String()), fmt.Sprintf(`ended the bridged tunnel of "c" with %v`, bob.Addr))
		a.awaitKernel("nothing", lab.Kernel.Empty)
		a.await("converged")
	})
}

func TestAPeerWhoseIdentityWasLostIsNamed(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		a, alice, bob := withRoadWarriors(t, v)
		a.settled()
		a.killContainer()
		a.supervise()
		wantText(t, a.whack("--deleteid", "--name", "@alice"), "identity is not known", "--crash "+alice.Addr.String(), "--crash "+bob.Addr.String())
		survived(t, alice.flow, bob.flow)

		a.Run(addconnPath, "c")
		alice.flow.AwaitDark()
		bob.flow.AwaitDark()
	})
}

func TestEndingAUserEndsItsBridge(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v).withXauth()
		p.a.stock()
		p.b.supervise()
		p.a.whack("--name", "c", "--initiate", "--username", "alice", "--xauthpass", "secret")
		flow := p.flow(0)
		p.b.awaitState("c", status.Up)
		p.a.dropIKE("")
		p.b.crash()

		wantNoText(t, p.b.whack("--deleteuser", "--name", "bob"), "bridged")
		survived(t, flow)
		wantText(t, p.b.whack("--deleteuser", "--name", "alice"), "ended the bridged tunnel")
		if sas := p.b.Kernel().SAs; len(sas) > 0 {
			t.Errorf("these SAs are left: %v", sas)
		}
		p.b.await("converged")
	})
}

func TestNoBridgeOutlivesItsSAsLifetime(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		a, _, _ := withRoadWarriors(t, v, "salifetime=20m")
		a.crash()
		if limits := a.Run("ip", "-s", "xfrm", "state"); strings.Count(limits, "hard 1200(sec)") != 4 {
			t.Errorf("want the kernel to end all four SAs 20 minutes after their creation:\n%s", limits)
		}
	})
}

// Bare pluto has no crash here, and shows what the connection is without one.
func TestAConnectionThatIsOnlyLoadedStaysSoWhenItsPeerHangsUp(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		for kind, right := range map[string]string{"one peer": "192.0.2.2", "any peer": "%any"} {
			t.Run(kind, func(t *testing.T) {
				t.Parallel()
				besideBare(t, func(t *testing.T, r runner) { hangUpOnALoadedConnection(newPair(t, v), r, right) })
			})
		}
	})
}

func hangUpOnALoadedConnection(p pair, r runner, right string) {
	p.configure("add", p.subnets(0)...).b.stock()
	p.a.Write(configPath, p.section("c", p.subnets(0, "right="+right)...))
	r.start(p.a)
	p.b.whack("--name", "c", "--initiate")
	if r.supervised {
		p.a.awaitState("c", status.Up)
		before := p.a.settled()
		p.a.crash()
		p.a.handedOver(before)
	}

	p.b.whack("--name", "c", "--terminate")
	onlyLoaded := func() error {
		status := p.a.whack("--status")
		if strings.Contains(status, "+UP") || strings.Contains(status, "Child SA") {
			return fmt.Errorf("pluto is at work on the connection:\n%s", p.a.whack("--showstates"))
		}
		// Libreswan 4 leaves a trap after any tunnel.
		if k := p.a.Kernel(); len(k.SAs) > 0 || p.a.System != lab.V4 && !k.Empty() {
			return fmt.Errorf("the kernel has\n%v", k)
		}
		return nil
	}
	lab.Eventually(p.t, onlyLoaded)
	lab.Throughout(p.t, 7*time.Second, onlyLoaded)
	if r.supervised {
		p.a.await("converged")
		p.a.wantRestarts(1)
	}
}
