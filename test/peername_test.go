package test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios have a peer that is a name, and move it.

const peerName = "branch.example.test"

var formerAddress = netip.MustParseAddr("192.0.2.98")

func (g *gateway) pointPeerNameAt(addr netip.Addr) {
	g.t.Helper()
	g.Write("/etc/hosts", fmt.Sprintf("127.0.0.1 localhost\n%v %s\n", addr, peerName))
}

// wasCalledBy fails until this stock pluto has accepted that identity.
func (g *gateway) wasCalledBy(id string) error {
	for line := range strings.Lines(g.daemon.Output()) {
		if strings.Contains(line, "authenticated peer") && strings.Contains(line, "'"+id+"'") {
			return nil
		}
	}
	return fmt.Errorf("%s has not been called by %s", g.Name, id)
}

// This is the reason for the supervisor's own lookups. It outlasts pluto's, which come once a minute.
func TestBarePlutoGoesOnCallingANamesFirstAddress(t *testing.T) {
	withoutESP(t)
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.apart("c", 0, "right="+peerName, "auto=start"))
		p.a.pointPeerNameAt(formerAddress)
		runner{}.start(p.a)
		p.a.pointPeerNameAt(p.b.Addr)
		p.a.whack("--ddns")
		lab.Throughout(t, 75*time.Second, func() error {
			if !strings.Contains(p.a.whack("--status"), fmt.Sprintf("%v<%s>", formerAddress, peerName)) {
				return fmt.Errorf("pluto has given up %v", formerAddress)
			}
			return nil
		})
	})
}

func TestAPeerIsCalledWhereItsNameHasMoved(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		named := "right=" + peerName
		p.b.Write(configPath, p.apart("config", 0)+p.apart("addconn", 1)+p.apart("whack", 2))
		p.a.Write(configPath, p.apart("config", 0, named, "auto=start")+
			section("trap", "left="+peerName, fmt.Sprint("leftsubnet=", p.b.Subnet(3)), fmt.Sprint("right=", p.a.Addr), fmt.Sprint("rightsubnet=", p.a.Subnet(3)),
				"authby=secret", "auto=ondemand"))
		p.a.Write("/etc/other.conf", p.apart("addconn", 1, named))
		p.a.pointPeerNameAt(formerAddress)
		p.start()
		pid := p.a.pluto()
		p.a.Run(addconnPath, "--config", "/etc/other.conf", "addconn")
		p.a.whack("--name", "whack", "--psk", "--encrypt", "--tunnel", "--pfs", "--ikev2", "--id", "@a2", "--host", p.a.Addr.String(), "--client", p.a.Subnet(2).String(),
			"--to", "--id", "@b2", "--host", peerName, "--client", p.b.Subnet(2).String())
		p.a.whack("--name", "addconn", "--initiate", "--asynchronous")
		p.a.whack("--name", "whack", "--initiate", "--asynchronous")
		p.a.awaitState("whack", status.Negotiating)
		p.a.awaitTrap("trap", p.b.Subnet(3))
		p.a.awaitKernel("a guard", func(k lab.Kernel) bool { return !k.Matching(guardPriority).Empty() })
		flow := p.Flow(p.a.Client(3), p.b.Client(3), rate)
		flow.OutOnly()

		p.a.pointPeerNameAt(p.b.Addr)
		allHaveMoved := func() error {
			listed := p.a.whack("--status")
			if strings.Contains(listed, formerAddress.String()) {
				return fmt.Errorf("pluto still lists %v", formerAddress)
			}
			return nil
		}
		lab.Within(t, time.Minute, allHaveMoved)
		for _, id := range []string{"@a0", "@a1", "@a2"} {
			lab.Eventually(t, func() error { return p.b.wasCalledBy(id) })
		}
		p.a.wantSamePluto(pid)
		sealed(t, flow)

		// What clients had declared is replayed with the new address.
		p.a.crash()
		lab.Must(t, allHaveMoved())
	})
}

// Pluto would have the updown script remove the route along with the old definition.
func TestAMovedPeerCostsNoRoute(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.useStockUpdown()
		source := fmt.Sprint("leftsourceip=", p.a.Subnet(0).Addr().Next().Next())
		p.a.Write(configPath, p.section("c", p.subnets(0, "right="+peerName, source, "mtu=1400", "auto=ondemand")...))
		p.a.pointPeerNameAt(formerAddress)
		p.a.supervise()
		p.a.await("converged")
		p.a.pointPeerNameAt(p.b.Addr)
		p.a.awaitReplacement(1, "peer_moved")
		wantText(t, p.a.whack("--status"), fmt.Sprintf("%v<%s>", p.b.Addr, peerName))
		wantText(t, p.a.Run("ip", "route"), "mtu 1400")
	})
}

func TestAResolverThatNeverAnswersHoldsUpNoClient(t *testing.T) {
	withoutESP(t)
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.apart("c", 0, "right="+peerName, "auto=start"))
		p.a.pointPeerNameAt(formerAddress)
		p.a.supervise()
		p.a.deafResolvers(5)
		p.a.Write("/etc/hosts", "127.0.0.1 localhost\n")
		lab.Throughout(t, 25*time.Second, func() error {
			began := time.Now()
			wantText(t, p.a.whack("--status"), formerAddress.String())
			if took := time.Since(began); took > 4*time.Second {
				return fmt.Errorf("a client has waited for %v", took)
			}
			return nil
		})
		if repairs := p.a.repairs(); len(repairs) > 0 {
			t.Errorf("have the repairs %v", repairs)
		}
	})
}

// The tunnel is established, and has no liveness checks, so pluto would never find out.
func TestATunnelFollowsItsPeerOnlyOnceThatHasGone(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.b.Run("ip", "addr", "add", formerAddress.String()+"/24", "dev", "eth0")
		p.b.Write(configPath, p.apart("c", 0, fmt.Sprint("right=", formerAddress)))
		p.a.Write(configPath, p.apart("c", 0, "right="+peerName, "auto=start"))
		p.a.pointPeerNameAt(formerAddress)
		p.start()
		flow := p.flow(0)
		before := p.a.settled()

		p.a.pointPeerNameAt(p.b.Addr)
		lab.Throughout(t, 35*time.Second, func() error {
			if diff := cmp.Diff(before.SPIs(), p.a.Kernel().SPIs()); diff != "" {
				return fmt.Errorf("a tunnel that works has new SAs:\n%s", diff)
			}
			return nil
		})

		// The peer's bare pluto would let its own packets leave in the clear meanwhile.
		p.b.Shell("ip xfrm policy add src 10.2.0.0/16 dst 10.1.0.0/16 dir out action block priority 4000000000")
		p.b.Run("ip", "addr", "del", formerAddress.String()+"/24", "dev", "eth0")
		p.b.Write(configPath, p.apart("c", 0))
		p.b.Run(addconnPath, "--config", "/etc/ipsec.conf", "c")
		moved := time.Now()
		lab.Within(t, time.Minute, func() error {
			if c := connection(p.a.status(), "c"); c.State != status.Up || string(c.Peers) != p.b.Addr.String() {
				return fmt.Errorf("the tunnel is %s with %s", c.State, c.Peers)
			}
			return nil
		})
		t.Logf("up again after %v, by %v", time.Since(moved).Round(time.Second), p.a.repairs())
		flow.Measure()
		sealed(t, flow)
	})
}
