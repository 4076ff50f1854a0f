package test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

const (
	stateDir     = "/var/lib/pluto-supervisor"
	storedGuards = stateDir + "/guards"
	guardUnit    = "pluto-supervisor-guard.service"
)

// networkUnit stands in for a network manager, and has its place in the order of units. The link stays up for a second before
// ipsec.service may start and after it has stopped, so that a gap of any length there shows on the wire.
const networkUnit = `[Unit]
DefaultDependencies=no
After=network-pre.target
Before=network.target network-online.target shutdown.target
Wants=network.target
Conflicts=shutdown.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -ec 'ip -batch /etc/link; sleep 1'
ExecStop=/bin/sh -ec 'sleep 1; ip link set eth0 down; touch /var/link-went-down'
[Install]
WantedBy=network-online.target lab.target
`

// closedSubnet configures a connection to a subnet of b's, which has no pluto for it. So any datagram that arrives there, or from there,
// has passed a in the clear.
func (p pair) closedSubnet(name string, i int) string {
	return p.section(name, p.subnets(i, "leftid=@a-"+name, "rightid=@b-"+name, "auto=start")...)
}

// unanswered starts traffic both ways on such subnets.
func (p pair) unanswered(i int) *lab.Flow { return p.Flow(p.a.Client(i), p.b.Client(i), rate) }

// wantClosed waits for more datagrams to be sent, and checks that none has ever arrived.
func wantClosed(t testing.TB, flows ...*lab.Flow) {
	t.Helper()
	for _, flow := range flows {
		flow.AwaitDark()
		if passed := flow.Delivered(); passed > 0 {
			t.Fatalf("%d datagrams have passed the gateway in the clear", passed)
		}
	}
}

func (g *gateway) awaitStored(texts ...string) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		for _, text := range texts {
			if !g.Exists(storedGuards) || !strings.Contains(g.Read(storedGuards), text) {
				return fmt.Errorf("%s: the stored guards lack %s", g.Name, text)
			}
		}
		return nil
	})
}

func (g *gateway) damageStored(name string) {
	g.t.Helper()
	g.Write(storedGuards, strings.Replace(g.Read(storedGuards), `"`+name+`"`, "\x00\x00", 1))
}

// bootsIntoIPsec enables ipsec.service and a network, and boots.
func (p pair) bootsIntoIPsec() {
	p.t.Helper()
	p.a.stubModprobe()
	p.a.Write("/etc/link", p.a.LinkScript())
	p.a.Write("/etc/systemd/system/network.service", networkUnit)
	p.a.Shell("cd /etc/systemd/system; mkdir lab.target.wants; ln -s ../network.service /lib/systemd/system/ipsec.service lab.target.wants")
	p.a.Boot()
}

// reboot runs systemd's whole shutdown and boot. While the host is off, its disk may be changed.
func (g *gateway) reboot(whileOff ...func()) {
	g.t.Helper()
	g.Shutdown()
	g.Run("rm", "/var/link-went-down")
	g.PowerOff()
	for _, change := range whileOff {
		change()
	}
	g.PowerOn()
}

// A forwarder is a gateway under systemd with traffic on a tunnel, and on subnets whose tunnel never comes up.
type forwarder struct {
	pair
	tunnelled, closed *lab.Flow
}

func newForwarder(t *testing.T, v lab.System, unitLines ...string) forwarder {
	t.Helper()
	p := newPair(t, v)
	// The peer's trap keeps its own half of the flow off the wire.
	p.b.Write(configPath, p.section("c", p.subnets(0, "auto=route")...))
	p.b.stock()
	p.a.Write(configPath, p.section("c", p.subnets(0, "auto=start")...)+p.closedSubnet("never", 1)+p.closedSubnet("spare", 2))
	p.a.installDropIn(unitLines...)
	p.bootsIntoIPsec()
	p.a.awaitStored(`"c"`, `"never"`, `"spare"`)
	return forwarder{p, p.flow(0), p.unanswered(1)}
}

func (f forwarder) wantNoCleartext() {
	f.t.Helper()
	wantClosed(f.t, f.closed)
	sealed(f.t, f.tunnelled)
}

func (f forwarder) wantBack() {
	f.t.Helper()
	f.a.awaitState("c", status.Up)
	f.t.Log(f.tunnelled.Measure())
	f.wantNoCleartext()
}

func TestARebootLeaksNothing(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		f := newForwarder(t, v, "Restart=no")
		f.a.reboot()
		f.wantBack()
		if problems := f.a.status().Problems; len(problems) > 0 {
			t.Errorf("have %v", problems)
		}

		var mend func()
		f.a.reboot(func() { mend = f.a.breakConfig() })
		f.a.awaitUnit("ActiveState", "failed")
		f.wantNoCleartext()

		// In this shutdown it is the cleanup unit that acts, since there is no supervisor.
		f.a.reboot(mend, func() { f.a.damageStored("spare") })
		f.wantBack()
		wantText(t, f.a.Try("systemctl", "is-active", guardUnit).Output, "failed")
		f.a.awaitStatus("that problem", func(s status.Status) bool { return hasProblem(s, status.ProblemStateDir) })

		// An operator's stop opens, and the next boot closes again.
		f.a.Run("systemctl", "stop", "ipsec")
		wantEmpty(t, f.a.Kernel())
		f.closed.BeginInTheClear()
		f.a.reboot(func() { f.closed, mend = f.unanswered(2), f.a.breakConfig() })
		f.a.awaitUnit("ActiveState", "failed")
		wantClosed(t, f.closed)

		f.a.Run("systemctl", "stop", "ipsec")
		f.closed.BeginInTheClear()
	})
}

// This also shows that the meters of the scenario above see a leak at either end of a reboot.
func TestARebootIsOpenWithoutTheEarlyUnit(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		f := newForwarder(t, v)
		f.a.reboot(func() { f.a.Run("ln", "-sf", "/dev/null", "/etc/systemd/system/"+guardUnit) })
		f.a.awaitState("c", status.Up)
		if t.Logf("without the early unit: %d cleartext, %d passed", f.tunnelled.Cleartext(), f.closed.Delivered()); f.tunnelled.Cleartext() == 0 || f.closed.Delivered() == 0 {
			t.Error("the meters have seen no leak in the boot")
		}

		// The stock unit, though the early one is installed and its store is there.
		f.a.reboot(func() {
			f.a.Shell("rm -r " + dropInDir + "; cp --remove-destination " + lab.Files + "/packaging/systemd/" + guardUnit + " /etc/systemd/system")
		})
		wantText(t, f.a.Run("systemctl", "show", "--property", "ExecMainPID", guardUnit), "ExecMainPID=0")
		f.tunnelled.Begin()
		f.a.Shutdown()
		if t.Logf("the stock unit's shutdown: %d cleartext", f.tunnelled.Cleartext()); f.tunnelled.Cleartext() == 0 {
			t.Error("the meter has seen no leak in the shutdown")
		}
	})
}

func TestABootWithoutIPsecClosesNothing(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.closedSubnet("never", 1))
		p.a.installDropIn()
		p.bootsIntoIPsec()
		p.a.awaitStored(`"never"`)
		p.a.reboot(func() { p.a.Remove("/etc/systemd/system/lab.target.wants/ipsec.service") })
		wantEmpty(t, p.a.Kernel())
		p.unanswered(1).BeginInTheClear()
	})
}

// bootByHand does what the units or the chart's pod do, without systemd.
func (g *gateway) bootByHand() lab.Result {
	g.t.Helper()
	defer g.RestoreLink()
	return g.Try("pluto-supervisor", "guard", "--state-dir", stateDir)
}

func TestStoredGuardsStandBeforeTheLinkIsUp(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		kept := p.closedSubnet("plain", 0) + p.closedSubnet("replaced", 1) + p.closedSubnet("deleted", 2)
		g.Write(configPath, kept+p.closedSubnet("removed", 3))
		g.supervise("--state-dir", stateDir)
		g.Write(configPath, kept)
		g.Run("pluto-supervisor", "reload")
		g.Run(addconnPath, "--config", "/etc/ipsec.conf", "replaced")
		g.whack("--delete", "--name", "deleted")
		// What a client has opened stays so until the boot.
		opened := p.unanswered(2).BeginInTheClear()
		g.daemon.Stop(syscall.SIGTERM)
		wantText(t, g.Run("pluto-supervisor", "guard", "--state-dir", stateDir), "stay as they are")
		opened.BeginInTheClear()

		g.PowerOff()
		flows := []*lab.Flow{p.unanswered(0), p.unanswered(1), p.unanswered(2), p.unanswered(3)}
		wantText(t, g.bootByHand().Output, "connections: 4")
		wantClosed(t, flows...)
		p.unanswered(4).BeginInTheClear()
		g.supervise("--state-dir", stateDir)
		g.awaitState("plain", status.Negotiating)
		wantClosed(t, flows...)
		if s := g.status(); len(s.Problems) > 0 || s.Restarts > 0 {
			t.Errorf("have %+v", s)
		}

		g.whack("--shutdown")
		g.daemon.Wait()
		wantEmpty(t, g.Kernel())
		g.PowerOff()
		wantText(t, g.bootByHand().Output, "connections: 4")
		g.Run("pluto-supervisor", "cleanup", "--state-dir", stateDir)
		wantText(t, g.bootByHand().Output, "no guards")
		wantEmpty(t, g.Kernel())
	})
}

// Libreswan 5 flushes at its start, and the flow is dense enough to show a gap of a millisecond or two.
func TestTheFirstPlutoOfABootLeavesNoGap(t *testing.T) {
	withoutESP(t)
	for _, preserve := range []string{"veto", "restore"} {
		t.Run(preserve, func(t *testing.T) {
			onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
				p := newPair(t, v)
				g := p.a
				g.Write(configPath, p.closedSubnet("never", 0))
				g.supervise("--state-dir", stateDir)
				g.awaitStored(`"never"`)

				g.PowerOff()
				flow := p.Flow(g.Client(0), p.b.Client(0), 1000)
				g.bootByHand()
				g.supervise("--state-dir", stateDir, "--preserve", preserve)
				g.awaitState("never", status.Negotiating)
				wantClosed(t, flow)
			})
		})
	}
}

func TestADamagedStoreClosesWhatCanBeRead(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.Write(configPath, p.closedSubnet("lost", 0)+p.closedSubnet("sound", 1))
		g.supervise("--state-dir", stateDir)
		g.awaitStored(`"lost"`, `"sound"`)

		g.PowerOff()
		g.damageStored("lost")
		flow := p.unanswered(1)
		wantFailure(t, g.bootByHand(), storedGuards+" is damaged", "connections: 1")
		g.supervise("--state-dir", stateDir)
		g.awaitStored(`"lost"`, `"sound"`)
		wantClosed(t, flow)
		if s := g.status(); !hasProblem(s, status.ProblemStateDir) || !g.Exists(storedGuards+".damaged") {
			t.Errorf("have %+v", s.Problems)
		}
	})
}

func TestHoldOpensARetiredNodeButNotOneThatShutsDown(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.Write(configPath, p.closedSubnet("never", 0))
		g.superviseInContainer("--state-dir", stateDir)
		g.awaitStored(`"never"`)
		flow := p.unanswered(0)
		g.daemon.Stop(syscall.SIGTERM)
		stopHold := func(signals ...syscall.Signal) string {
			hold := g.StartContainer("pluto-supervisor", "hold", "--cleanup-after", "2s", "--state-dir", stateDir)
			g.awaitLog(hold, "holding")
			for _, sig := range signals {
				hold.Signal(sig)
			}
			return hold.Wait().Output
		}

		// As systemd stops a container's scope, and as it ends all that is left after the units.
		wantText(t, stopHold(syscall.SIGTERM, syscall.SIGCONT), "leaving the tunnels")
		wantText(t, stopHold(syscall.SIGSTOP, syscall.SIGTERM, syscall.SIGCONT), "leaving the tunnels")
		wantClosed(t, flow)
		g.awaitStored(`"never"`)

		wantText(t, stopHold(syscall.SIGTERM), "left for good")
		flow.BeginInTheClear()
		if g.Exists(storedGuards) {
			t.Error("the guards are still stored")
		}
	})
}
