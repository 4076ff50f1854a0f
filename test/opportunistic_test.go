package test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

const group = "private-or-clear"

// joinGroup has the gateway try opportunistic encryption with everyone on its link.
func (g *gateway) joinGroup(lines ...string) {
	g.t.Helper()
	g.Write("/etc/ipsec.d/policies/"+group, "192.0.2.0/24\n")
	g.Write(configPath, section(group, slices.Concat([]string{
		fmt.Sprint("left=", g.Addr), "right=%opportunisticgroup", "authby=null", "leftid=%null", "rightid=%null",
		"negotiationshunt=hold", "failureshunt=passthrough", "auto=ondemand",
	}, lines)...))
}

func TestAnOpportunisticTunnelOutlastsACrash(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.joinGroup()
		p.b.joinGroup()
		p.start()
		// One end calls first, so that the two don't cross.
		first := p.Flow(p.a.At(p.a.Addr), p.b.At(p.b.Addr), rate)
		first.OutOnly()
		first.Begin().Pause(true)
		flow := p.Flow(p.a.At(p.a.Addr), p.b.At(p.b.Addr), rate).Begin()
		old := p.a.settled().SPIs()

		p.a.crash()
		p.a.awaitKernel("new SAs only", func(k lab.Kernel) bool {
			return len(k.SAs) > 0 && !slices.ContainsFunc(k.SPIs(), func(spi string) bool { return slices.Contains(old, spi) })
		})
		p.a.await("converged")
		// Bare pluto is dark from its start until the next packet has brought the tunnel back.
		if loss := flow.Measure(); loss.Cleartext > 0 || loss.Dark > 3*darkLimit {
			t.Errorf("the flow did not return in time: %v", loss)
		}
	})
}

// A member's first packet may come in the clear, and it is the answer that makes the other call.
func TestAMeshOfGroupsComesUp(t *testing.T) {
	longOnly(t)
	bothWays(t, func(t *testing.T, p pair, r runner) {
		passive := newGateway(t, p.Host("c", p.a.System))
		p.a.joinGroup("failureshunt=drop")
		p.b.joinGroup("failureshunt=drop")
		passive.joinGroup("negotiationshunt=passthrough", "auto=add")
		for _, g := range []*gateway{p.a, p.b, passive} {
			r.start(g)
		}
		passive.whack("--listen") // which has pluto read the group's file

		uncalled := p.Flow(passive.At(passive.Addr), p.a.At(p.a.Addr), rate)
		uncalled.OutOnly()
		uncalled.BeginInTheClear().Pause(true)
		for _, ends := range [][2]*gateway{{p.a, p.b}, {p.a, passive}} {
			ours, theirs := ends[0].At(ends[0].Addr), ends[1].At(ends[1].Addr)
			first := p.Flow(ours, theirs, rate)
			first.OutOnly()
			first.Begin().Pause(true)
			p.Flow(ours, theirs, rate).Begin().Pause(true)
		}
	})
}

// This is as much of a mesh as a kernel without ESP can show.
func TestMembersOfAGroupCallEachOther(t *testing.T) {
	withoutESP(t)
	bothWays(t, func(t *testing.T, p pair, r runner) {
		for _, g := range []*gateway{p.a, p.b} {
			g.joinGroup("failureshunt=drop")
			r.start(g)
			g.awaitKernel("the group's trap", func(k lab.Kernel) bool { return !k.Matching("tmpl").Empty() })
		}
		flow := p.Flow(p.a.At(p.a.Addr), p.b.At(p.b.Addr), rate)
		flow.OutOnly()
		established := regexp.MustCompile(`total\.ike\.ikev2\.established=[1-9]`)
		lab.Eventually(t, func() error {
			if !established.MatchString(p.b.whack("--globalstatus")) {
				return fmt.Errorf("%s has not been called", p.b.Name)
			}
			return nil
		})
		sealed(t, flow)
	})
}

func TestAGroupIsClosedOnlyOutbound(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.joinGroup("failureshunt=drop")
		p.a.supervise("--probe-timeout", "10m")
		p.a.await("converged")
		lab.Must(t, syscall.Kill(p.a.pluto(), syscall.SIGSTOP))
		p.a.Run("ip", "xfrm", "policy", "flush")
		member := p.path("a member", p.a.At(p.a.Addr), p.b.At(p.b.Addr))
		awaitBlocked(t, member.out)()
		member.in.BeginInTheClear()
	})
}

// withPassShunt has a give up on a neighbour without IKE, and let its traffic pass for that long. It returns the shunt's selector.
func withPassShunt(t *testing.T, v lab.System, lifetime time.Duration) (a *gateway, shunt string) {
	t.Helper()
	p := newPair(t, v)
	p.a.setup(fmt.Sprintf("shuntlifetime=%.0fs", lifetime.Seconds()))
	p.a.joinGroup("retransmit-timeout=1s", "keyingtries=1")
	p.a.supervise("--claim-timeout", "2s")
	flow := p.Flow(p.a.At(p.a.Addr), p.b.At(p.b.Addr), rate)
	flow.OutOnly()
	flow.BeginInTheClear().Pause(true)
	wantText(t, p.a.whack("--shuntstatus"), "%pass")
	return p.a, fmt.Sprintf("src %v/32 dst %v/32", p.a.Addr, p.b.Addr)
}

func TestAPassShuntEndsOnTimeAfterACrash(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		// Pluto itself looks for expired shunts only that often.
		const lifetime, scan = 8 * time.Second, 20 * time.Second
		g, shunt := withPassShunt(t, v, lifetime)

		g.crash()
		lab.Within(t, lifetime+scan, func() error {
			if left := g.Kernel().Matching(shunt); !left.Empty() {
				return fmt.Errorf("the shunt has outlived its time:\n%v", left)
			}
			return nil
		})
		g.awaitKernel("the group's trap", func(k lab.Kernel) bool { return !k.Matching("dst 192.0.2.0/24").Matching("tmpl").Empty() })
		g.await("converged")
	})
}

func TestAGroupGoesWholeAfterACrash(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g, _ := withPassShunt(t, v, time.Hour)
		g.crash()

		g.whack("--name", group, "--delete")
		g.awaitStatus("convergence, and nothing of the group", func(s status.Status) bool {
			return s.Converged.OK && !slices.ContainsFunc(s.Connections, func(c status.Connection) bool { return strings.HasPrefix(c.Name, group) })
		})
		wantEmpty(t, g.Kernel().Matching("dst 192.0.2.0/24"))
		// Bare pluto too leaves a shunt to its time when the group is deleted.
		g.whack("--shutdown")
		wantEmpty(t, g.Kernel())
	})
}
