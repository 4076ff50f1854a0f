package test

import (
	"fmt"
	"strings"
	"testing"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios need pluto to listen again while it has policy groups, whose files it then reads anew.

func (g *gateway) groupSection(name string) string {
	return section(name, fmt.Sprint("left=", g.Addr), "right=%opportunisticgroup", "authby=null", "leftid=%null", "rightid=%null",
		"negotiationshunt=hold", "failureshunt=drop", "auto=ondemand")
}

// writeGroup puts b's subnets with those numbers in a group's file.
func (p pair) writeGroup(name string, subnets ...int) {
	var lines strings.Builder
	for _, i := range subnets {
		fmt.Fprintln(&lines, p.b.Subnet(i))
	}
	p.a.Write("/etc/ipsec.d/policies/"+name, lines.String())
}

// withPrivateGroup has a send to each of the group's three networks. Nobody answers IKE there.
func withPrivateGroup(t *testing.T, v lab.System, moreConfig string) (p pair, flows []*lab.Flow) {
	t.Helper()
	p = newPair(t, v)
	p.writeGroup("private", 0, 1, 2)
	p.a.Write(configPath, p.a.groupSection("private")+moreConfig)
	p.a.supervise()
	p.a.await("converged")
	for i := range 3 {
		flow := p.Flow(p.a.At(p.a.Addr), p.b.Client(i), 200)
		flow.OutOnly()
		flows = append(flows, flow)
	}
	return p, flows
}

// wantTraps looks at the first moment of convergence, by which none may be missing.
func (p pair) wantTraps(subnets ...int) {
	p.t.Helper()
	kernel := p.a.settled()
	for _, i := range subnets {
		if kernel.Matching(fmt.Sprint("dst ", p.b.Subnet(i))).Matching("tmpl").Empty() {
			p.t.Errorf("converged without a trap for %v", p.b.Subnet(i))
		}
	}
}

func (g *gateway) wantOneRestartForAReload() {
	g.t.Helper()
	if s := g.status(); s.Restarts != 1 || s.Recoveries[len(s.Recoveries)-1].Cause != status.CauseReload {
		g.t.Errorf("want one restart with the cause reload, have %+v", s.Recoveries)
	}
}

func TestANewGroupLeavesAnEditedOneItsOtherNetworks(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p, flows := withPrivateGroup(t, v, "")

		p.writeGroup("private", 0, 1)
		p.writeGroup("other", 3)
		p.a.Write(configPath, p.a.groupSection("private")+p.a.groupSection("other"))
		wantText(t, p.a.reload(edit{Added: []string{"other"}, Changed: []string{"private"}}).Restart, `policy group "private"`)
		p.wantTraps(0, 1, 3)
		p.a.wantOneRestartForAReload()
		sealed(t, flows...)
	})
}

func TestANewGroupBesideAnUneditedOneCostsNoRestart(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p, flows := withPrivateGroup(t, v, "")

		p.writeGroup("other", 4, 3)
		p.a.Write(configPath, p.a.groupSection("private")+p.a.groupSection("other"))
		p.a.reload(edit{Added: []string{"other"}})
		p.wantTraps(0, 1, 2, 3, 4)

		// A group that is defined anew starts without networks, so its own file may have changed.
		p.writeGroup("private", 0, 1)
		p.a.Write(configPath, p.a.groupSection("private")+"\tsalifetime=2h\n"+p.a.groupSection("other"))
		p.a.reload(edit{Changed: []string{"private"}})
		p.wantTraps(0, 1, 3, 4)
		p.a.wantNoRestart()
		sealed(t, flows...)
	})
}

func TestALateAddressLeavesAnEditedGroupItsOtherNetworks(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p, flows := withPrivateGroup(t, v, section("late", "left=192.0.2.101", "right=192.0.2.102", "authby=secret", "auto=add"))

		p.writeGroup("private", 0, 1)
		p.a.Shell("ip addr add 192.0.2.101/24 dev eth0")
		p.a.awaitListening("192.0.2.101")
		p.wantTraps(0, 1)
		p.a.wantOneRestartForAReload()
		sealed(t, flows...)
	})
}

// A dead pluto's passthrough would go on letting its network pass in the clear, and its trap would keep that from being opened.
func TestANetworkThatLeavesItsGroupAtACrashLosesItsPolicies(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		p.writeGroup("clear", 0, 1)
		p.writeGroup("private", 2, 3)
		g.Write(configPath, g.groupSection("private")+
			section("clear", "type=passthrough", "authby=never", fmt.Sprint("left=", g.Addr), "right=%group", "auto=ondemand"))
		g.supervise()
		p.wantTraps(2, 3)
		policiesFor := func(k lab.Kernel, subnet int) lab.Kernel { return k.Matching(p.b.Subnet(subnet).String()) }
		if policiesFor(g.Kernel(), 1).Empty() {
			t.Fatal("the passthrough is missing from the start")
		}

		p.writeGroup("clear", 0)
		p.writeGroup("private", 2)
		flow := p.Flow(g.At(g.Addr), p.b.Client(3), 200)
		flow.OutOnly()
		g.crash() // the next pluto reads the groups' files as they are
		g.awaitKernel("only the guard of the networks that have left", func(k lab.Kernel) bool {
			return policiesFor(k, 1).Empty() && len(policiesFor(k, 3).Policies) == 1 && !policiesFor(k, 0).Empty()
		})
		p.wantTraps(2)
		sealed(t, flow)
		g.Run("pluto-supervisor", "open", fmt.Sprint("private#", p.b.Subnet(3)))
		wantOpen(t, flow)
	})
}

func TestAnEditedGroupIsListedBesideAnEditOfTheSetup(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p, flows := withPrivateGroup(t, v, "")

		p.writeGroup("private", 0, 1)
		p.a.Write(configPath, "config setup\n\tuniqueids=no\n"+p.a.groupSection("private"))
		p.a.reload(edit{Changed: []string{"private"}})
		p.wantTraps(0, 1)
		p.a.wantOneRestartForAReload()
		sealed(t, flows...)
	})
}
