package test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios are about subnets that an edit takes from their connection, and what the operator is told of them.
// The peer runs no pluto, so whatever arrives has travelled in the clear.

func (p pair) selector(i int) string { return fmt.Sprint(p.a.Subnet(i), " to ", p.b.Subnet(i)) }

func (p pair) leftover(name string, i int, traffic status.Traffic) status.Leftover {
	return status.Leftover{Name: name, Selector: p.selector(i), Traffic: traffic}
}

// plainFlow is traffic both ways between the subnets number i, which needs no tunnel to work.
func (p pair) plainFlow(i int) *lab.Flow { return p.Flow(p.a.Client(i), p.b.Client(i), rate) }

// neverPassed checks that the flows are being sent, and that no datagram has ever arrived at either end.
func neverPassed(t testing.TB, flows ...*lab.Flow) {
	t.Helper()
	for i, flow := range flows {
		if flow.AwaitDark(); flow.Delivered() > 0 {
			t.Errorf("%d datagrams of flow %d have arrived in the clear", flow.Delivered(), i)
		}
	}
}

var inAnyOrder = cmp.Options{cmpopts.EquateEmpty(), cmpopts.SortSlices(func(a, b status.Leftover) bool { return a.Name+a.Selector < b.Name+b.Selector })}

func (g *gateway) awaitClosed(want ...status.Leftover) {
	g.t.Helper()
	g.awaitStatus(fmt.Sprint("closed: ", want), func(s status.Status) bool { return cmp.Equal(want, s.Closed, inAnyOrder) })
}

// reloadLosing checks that a dry run changes nothing, and that it and the reload name just those selectors.
func (g *gateway) reloadLosing(want ...status.Leftover) {
	g.t.Helper()
	definitions := func() map[string]string {
		all := g.loaded()
		for name, line := range all {
			all[name], _, _ = strings.Cut(line, ";") // what follows changes with the traffic
		}
		return all
	}
	loaded, closed := definitions(), g.status().Closed
	for _, flag := range []string{"--dry-run", ""} {
		if !cmp.Equal(loaded, definitions()) || !cmp.Equal(closed, g.status().Closed) {
			g.t.Errorf("after the dry run pluto has %v, and closed is %v", g.loaded(), g.status().Closed)
		}
		result, code := g.tryReload(flag)
		if diff := cmp.Diff(want, result.Lost, inAnyOrder); diff != "" || code != 0 || result.LostUnknown {
			g.t.Fatalf("reload %s exits with %d and refuses %v; want lost (-) and have (+):\n%s", flag, code, result.Refused, diff)
		}
	}
}

func TestATypoOrARenamedFileLeavesItsSubnetsClosed(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const address, ownFile = "127.0.0.1:9642", "/etc/ipsec.d/moved.conf"
		p := newPair(t, v)
		g := p.a
		several := func(subnets ...string) string {
			return p.apart("several", 4, "auto=ondemand", "rightsubnet=", "rightsubnets="+strings.Join(subnets, ","))
		}
		right := p.apart("typo", 0, "auto=ondemand") + p.apart("narrowed", 2, "auto=ondemand") + several(p.b.Subnet(4).String(), p.b.Subnet(5).String())
		g.Write(configPath, right+p.apart("spare", 3)+p.apart("old-name", 6, "auto=ondemand"))
		g.Write(ownFile, p.apart("moved", 1, "auto=start"))
		g.supervise("--listen", address)
		flows := []*lab.Flow{p.plainFlow(0), p.plainFlow(1), p.plainFlow(4), p.plainFlow(6)}

		g.Run("mv", ownFile, ownFile+".bak")
		g.Write(configPath, p.apart("typo", 0, "auto=ondemand", "rightsubnet=10.22.0.0/24")+several(p.b.Subnet(5).String())+
			p.apart("narrowed", 2, "auto=ondemand", fmt.Sprint("rightsubnet=", p.b.Subnet(2).Addr(), "/29"))+p.apart("new-name", 6, "auto=ondemand"))
		dryRun := g.Run("pluto-supervisor", "reload", "--dry-run")
		wantText(t, dryRun, p.selector(0)+` would lose the tunnel of typo: its packets would be blocked until "pluto-supervisor open typo"`,
			p.selector(3)+" would lose the tunnel of spare: its packets would be sent IN THE CLEAR")
		closed := []status.Leftover{
			p.leftover("typo", 0, status.Blocked), p.leftover("moved", 1, status.Blocked), p.leftover("narrowed", 2, status.Blocked), p.leftover("several/0x1", 4, status.Blocked),
		}
		g.reloadLosing(append(slices.Clone(closed), p.leftover("spare", 3, status.Cleartext))...)
		g.awaitLog(g.daemon, fmt.Sprintf(`are blocked until "pluto-supervisor open CONNECTION": connection=moved selector=%q`, p.selector(1)))
		g.awaitLog(g.daemon, "are sent in the clear: connection=spare")
		g.awaitClosed(closed...)
		g.await("converged")
		g.wantNoRestart()
		neverPassed(t, flows...)
		p.plainFlow(3).BeginInTheClear()

		table := g.Run("pluto-supervisor", "status")
		t.Log(dryRun + table + g.Run("pluto-supervisor", "status", "moved"))
		wantText(t, table, p.selector(1)+` has lost its connection, and is blocked until "pluto-supervisor open moved"`)
		wantText(t, g.Run("pluto-supervisor", "status", "moved"), p.selector(1), "What to do:")
		wantText(t, g.Shell("pluto-supervisor report --output - 2>/dev/null | tar -xzO --wildcards '*/status.txt'"), "open moved")
		wantText(t, g.metrics(), "pluto_supervisor_closed_selectors 4")
		_, public := g.request(address, http.MethodGet, "/status")
		wantText(t, public, `"moved"`)
		wantNoText(t, public, "/24")
		if code, _ := g.request(address, http.MethodPost, "/open?name=moved"); code != http.StatusNotFound {
			t.Errorf("on TCP, the route gives %d", code)
		}

		// Sections cover the subnets again, one of them under another name. Now it is the typo's own subnet that loses a tunnel.
		g.Write(configPath, right+p.apart("new-name", 6, "auto=ondemand")+p.apart("successor", 1, "auto=ondemand"))
		mistyped := status.Leftover{Name: "typo", Selector: fmt.Sprint(g.Subnet(0), " to 10.22.0.0/24"), Traffic: status.Blocked}
		g.reloadLosing(mistyped)
		g.awaitClosed(mistyped)
		wantText(t, g.Run("pluto-supervisor", "open", "typo"), mistyped.Selector+" now passes in the clear")
		g.awaitClosed()
		neverPassed(t, flows...)
	})
}

func TestWhatIsLeftClosedLastsUntilItIsOpened(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		names, kept := []string{"opened", "deleted", "opened-offline", "deleted-offline"}, p.apart("kept", 4, "auto=ondemand")+p.apart("spare", 5)
		config := kept
		var closed []status.Leftover
		for i, name := range names {
			config, closed = config+p.apart(name, i, "auto=ondemand"), append(closed, p.leftover(name, i, status.Blocked))
		}
		g.Write(configPath, config)
		g.supervise()
		flows := []*lab.Flow{p.plainFlow(0), p.plainFlow(1), p.plainFlow(2), p.plainFlow(3), p.plainFlow(4)}
		g.Write(configPath, kept)
		g.reloadLosing(closed...)

		g.crash()
		g.awaitClosed(closed...)
		g.daemon.Stop(syscall.SIGKILL)
		g.supervise()
		g.await("converged")
		wantFailure(t, g.Try("pluto-supervisor", "open", "nobody"), `nothing is left closed under the name "nobody"`, "pluto-supervisor status")
		wantFailure(t, g.Try("pluto-supervisor", "open", "kept"), `connection "kept" is still there`, "remove its section")
		wantFailure(t, g.Try("pluto-supervisor", "open", "spare"), `nothing of connection "spare" is left closed`)
		g.awaitClosed(closed...)
		neverPassed(t, flows...)

		opensTwo := func(i int) {
			t.Helper()
			wantText(t, g.Run("pluto-supervisor", "open", names[i]), p.selector(i)+" now passes in the clear")
			flows[i].BeginInTheClear()
			neverPassed(t, flows[i+1:]...)
			wantText(t, g.whack("--name", names[i+1], "--delete"), "opened what was left closed", p.selector(i+1)+" now passes in the clear")
			flows[i+1].BeginInTheClear()
			g.awaitClosed(closed[i+2:]...)
		}
		opensTwo(0)

		// From here on, what the status says of the traffic comes from the stored intent alone.
		mend := g.keepPlutoFromStarting()
		g.daemon.Stop(syscall.SIGKILL)
		g.launch()
		g.awaitStatus("no pluto", func(s status.Status) bool { return s.State == status.Backoff })
		g.awaitClosed(closed[2:]...)
		g.awaitTraffic("kept", status.Blocked, false)
		opensTwo(2)
		mend()
		g.await("converged")
		g.awaitClosed()
		flows[3].BeginInTheClear()
		neverPassed(t, flows[4])
	})
}

// Once nothing is left closed, a delete is pluto's again.
func TestADeleteOfAnUnknownNameFailsAsOnBarePluto(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.apart("c", 0, "auto=ondemand"))
		p.start()
		p.a.Write(configPath, "# none\n")
		p.a.reloadLosing(p.leftover("c", 0, status.Blocked))
		p.a.ipsec("delete", "c")
		p.a.awaitClosed()
		bare, supervised := p.b.tryWhack("--name", "c", "--delete"), p.a.tryWhack("--name", "c", "--delete")
		if t.Logf("bare: %+v", bare); bare != supervised {
			t.Errorf("supervised: %+v", supervised)
		}
	})
}

func TestEachWayOfApplyingAnEditTellsWhatIsLost(t *testing.T) {
	withoutESP(t)
	for name, way := range map[string]struct {
		flags []string
		apply func(g *gateway)
	}{
		"restart": {apply: func(g *gateway) { g.Run("pluto-supervisor", "restart") }},
		"new supervisor": {apply: func(g *gateway) {
			g.daemon.Stop(syscall.SIGTERM)
			g.supervise()
		}},
		"watch": {flags: []string{"--watch-config"}, apply: func(*gateway) {}},
	} {
		t.Run(name, func(t *testing.T) {
			eachVersion(t, func(t *testing.T, v lab.System) {
				p := newPair(t, v)
				g := p.a
				g.Write(configPath, p.apart("typo", 0, "auto=ondemand")+p.apart("removed", 1, "auto=ondemand")+p.apart("spare", 2))
				g.supervise(way.flags...)
				g.await("converged")
				flows := []*lab.Flow{p.plainFlow(0), p.plainFlow(1)}
				g.Write(configPath, p.apart("typo", 0, "auto=ondemand", "rightsubnet=10.22.0.0/24"))
				way.apply(g)
				for i, line := range []string{`CONNECTION": connection=typo`, `CONNECTION": connection=removed`, "in the clear: connection=spare"} {
					g.awaitLog(g.daemon, fmt.Sprintf("%s selector=%q", line, p.selector(i)))
				}
				g.awaitClosed(p.leftover("typo", 0, status.Blocked), p.leftover("removed", 1, status.Blocked))
				neverPassed(t, flows...)
				for i, name := range []string{"typo", "removed"} {
					wantText(t, g.Run("pluto-supervisor", "open", name), p.selector(i)+" now passes in the clear")
					flows[i].BeginInTheClear()
				}
				g.await("converged")
			})
		})
	}
}

func TestOnRemoveOpenSaysThatItOpens(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.Write(configPath, p.apart("typo", 0, "auto=ondemand")+p.apart("removed", 1, "auto=start"))
		g.supervise("--on-remove=open")
		flows := []*lab.Flow{p.plainFlow(0), p.plainFlow(1)}
		neverPassed(t, flows...)
		g.Write(configPath, p.apart("typo", 0, "auto=ondemand", "rightsubnet=10.22.0.0/24"))
		g.reloadLosing(p.leftover("typo", 0, status.Cleartext), p.leftover("removed", 1, status.Cleartext))
		for _, flow := range flows {
			flow.BeginInTheClear()
		}
		g.awaitClosed()
	})
}

func TestWithoutARehearsalADryRunKnowsOnlyWhatARemovalLoses(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.Write(configPath, p.apart("c", 0, "auto=ondemand"))
		g.superviseWithoutNamespaces()
		g.Write(configPath, p.apart("c", 1, "auto=ondemand"))
		wantText(t, g.Run("pluto-supervisor", "reload", "--dry-run"), "only the reload can name all subnets")
		g.Write(configPath, "# none\n")
		wantText(t, g.Run("pluto-supervisor", "reload", "--dry-run"), p.selector(0)+" would lose the tunnel of c")
	})
}

func TestAReloadNamesTheNetworksOfAGroup(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		configure := func(name string) {
			g.Write("/etc/ipsec.d/policies/"+name, "198.51.100.0/24\n")
			g.Write(configPath, section(name, fmt.Sprint("left=", g.Addr), "right=%opportunisticgroup", "authby=null", "leftid=%null", "rightid=%null",
				"negotiationshunt=hold", "failureshunt=drop", "auto=ondemand"))
		}
		configure("old")
		g.supervise()
		configure("new")
		for _, flag := range []string{"--dry-run", ""} {
			if result, code := g.tryReload(flag); code != 0 || len(result.Lost) > 0 || result.LostUnknown {
				t.Errorf("for a rename, reload %s exits with %d and gives %+v", flag, code, result)
			}
		}
		g.Write(configPath, "# none\n")
		g.reloadLosing(status.Leftover{Name: "new#198.51.100.0/24", Selector: "192.0.2.1/32 to 198.51.100.0/24", Traffic: status.Blocked})
		wantText(t, g.Run("pluto-supervisor", "open", "new"), "198.51.100.0/24 now passes in the clear")
		g.awaitClosed()
	})
}

func TestATypoTakesAWorkingTunnelAndLeaksNothing(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.apart("typo", 0, "auto=start")+p.apart("called", 1))
		p.b.Write(configPath, p.apart("typo", 0)+p.apart("called", 1))
		p.start()
		p.a.whack("--name", "called", "--initiate")
		flows := []*lab.Flow{p.flow(0), p.flow(1)}
		p.a.await("converged")
		for _, flow := range flows {
			flow.OutOnly() // the peer is bare, and leaks once its tunnel has gone
		}

		p.a.Write(configPath, p.apart("typo", 0, "auto=start", "rightsubnet=10.22.0.0/24"))
		p.a.reloadLosing(p.leftover("typo", 0, status.Blocked), p.leftover("called", 1, status.Blocked))
		for _, flow := range flows {
			flow.AwaitDark()
		}
		sealed(t, flows...)

		p.a.Write(configPath, p.apart("typo", 0, "auto=start"))
		p.a.Run("pluto-supervisor", "reload")
		flows[0].Begin()
		p.a.Run("pluto-supervisor", "open", "called")
		p.b.whack("--name", "called", "--delete") // on its way out, 4.10 may have called the peer again for a packet
		flows[1].BeginInTheClear()
	})
}

func TestTheStatusTellsAGuardFromAGapAndFromALeak(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		hole := p.apart("hole", 0, "type=passthrough", "authby=never", "leftid=", "rightid=", "auto=ondemand", fmt.Sprint("rightsubnet=", p.b.Subnet(0).Addr(), "/29"))
		config := p.apart("never-up", 0, "auto=start") + hole + p.apart("fails-open", 1, "auto=start", "failureshunt=passthrough")
		g.Write(configPath, config+p.apart("called", 2))
		g.supervise()
		g.awaitTraffic("never-up", status.Blocked, false)
		g.awaitTraffic("hole", status.Passthrough, false)
		g.awaitState("fails-open", status.Negotiating)
		if c := connection(g.status(), "fails-open"); c.Leaking {
			t.Errorf("have %+v", c)
		}
		g.whack("--name", "never-up", "--terminate")
		g.awaitStatus("never-up not wanted", func(s status.Status) bool { return !connection(s, "never-up").Wanted })
		g.awaitTraffic("never-up", status.Blocked, false)

		// This is the leak that is left, and its remedy.
		g.whack("--name", "called", "--initiate", "--asynchronous")
		g.awaitTraffic("called", status.Cleartext, true)
		wantText(t, g.Run("pluto-supervisor", "status", "called"), "give it auto=ondemand or auto=start")
		g.Write(configPath, config+p.apart("called", 2, "auto=start"))
		g.reloadLosing()
		g.awaitTraffic("called", status.Blocked, false)
		neverPassed(t, p.plainFlow(2))
	})
}

func TestTheDoctorNamesWhatASwitchWouldBlock(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		doctorForetells(t, v, func(g *gateway) { runner{}.start(g) })
	})
}

// doctorForetells checks the doctor's warnings beside whatever start runs, and then that they come true.
func doctorForetells(t *testing.T, v lab.System, start func(*gateway)) {
	p := newPair(t, v)
	g := p.a
	g.Write(configPath, p.apart("never-up", 0, "auto=start")+p.apart("trapped", 1, "auto=ondemand")+p.apart("spare", 2)+
		p.apart("fails-open", 3, "auto=start", "failureshunt=passthrough"))
	start(g)
	g.awaitTrap("trapped", p.b.Subnet(1))
	sent, accepted := p.plainFlow(0).BeginInTheClear(), p.Flow(p.b.Client(1), g.Client(1), rate)
	accepted.OutOnly()
	accepted.BeginInTheClear()

	before := g.Kernel().Policies
	findings := g.Try("pluto-supervisor", "doctor").Output // which may find that this kernel has no ESP
	t.Log(findings)
	wantText(t, findings, `connection "never-up" sends `+p.selector(0)+" in the clear now", `which this release would drop: "trapped"`+"\n")
	wantNoText(t, findings, "spare", "fails-open")
	if diff := cmp.Diff(before, g.Kernel().Policies); diff != "" {
		t.Errorf("the doctor has changed the policies:\n%s", diff)
	}

	g.daemon.Stop(syscall.SIGUSR1) // which ends either with its policies kept
	g.supervise()
	sent.AwaitDark()
	accepted.AwaitDark()
	p.plainFlow(2).BeginInTheClear()
	p.plainFlow(3).BeginInTheClear()
	wantNoText(t, g.Try("pluto-supervisor", "doctor").Output, "cleartext")
}
