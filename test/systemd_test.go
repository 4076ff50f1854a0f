package test

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

const dropInDir = "/etc/systemd/system/ipsec.service.d/"

// installDropIn puts the shipped drop-in and its units in place, and a second drop-in with the lines of a scenario.
func (g *gateway) installDropIn(lines ...string) {
	g.t.Helper()
	const shipped = lab.Files + "/packaging/systemd/"
	g.Shell("install -Dt " + dropInDir + " -m644 " + shipped + "*.conf; cp " + shipped + "*.service /etc/systemd/system/")
	g.amendUnit(lines...)
	lab.Must(g.t, os.Symlink(lab.Files+"/pluto-supervisor", g.Path("/usr/bin/pluto-supervisor")))
}

func (g *gateway) amendUnit(lines ...string) {
	g.t.Helper()
	g.Write(dropInDir+"scenario.conf", "[Service]\n"+strings.Join(lines, "\n")+"\n")
}

func (g *gateway) awaitUnit(property, want string) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		if have := g.unit(property); have != want {
			return fmt.Errorf("%s: the unit has %s=%s; want %s", g.Name, property, have, want)
		}
		return nil
	})
}

func (g *gateway) unit(property string) string {
	g.t.Helper()
	return strings.TrimSpace(g.Run("systemctl", "show", "--value", "--property", property, "ipsec"))
}

func TestUnderSystemd(t *testing.T) {
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.installDropIn("WatchdogSec=8")
		p.a.Boot()
		p.b.stock()
		wantText(t, p.a.Run("ipsec", "start")+p.a.Run("systemctl", "is-active", "ipsec"), "active")
		wantText(t, p.a.Run("ipsec", "status"), "Total IPsec connections")
		flow := p.connect(cable{natt: true})
		main := p.a.unit("MainPID")

		p.survivesCrash(flow)
		if state, now := p.a.unit("ActiveState"), p.a.unit("MainPID"); state != "active" || now != main {
			t.Errorf("after pluto's crash the unit is %s with pid %s; before, %s", state, now, main)
		}
		wantText(t, p.a.unit("StatusText"), "pluto "+v.Name+" is running; connections up: 1 of 1; restarts: 1")

		warnings := p.a.Run("journalctl", "--unit", "ipsec", "--priority", "warning", "--output", "cat")
		wantText(t, "\n"+warnings, "\n[WARN]  pluto was killed") // with no time of our own before it
		wantNoText(t, warnings, "[INFO]")

		p.a.Write(configPath, p.apart("added", 1))
		p.a.awaitJournal(`run "systemctl reload ipsec"`)
		p.a.Run("systemctl", "reload", "ipsec")
		wantText(t, p.a.loaded()["added"], p.b.Subnet(1).String())

		before := p.a.settled()
		p.a.Run("systemctl", "restart", "ipsec")
		p.a.handedOver(before)
		survived(t, flow)

		before, main = p.a.settled(), p.a.unit("MainPID")
		flow.Begin()
		p.a.Run("kill", "-STOP", main)
		client := p.a.Start(whackPath, "--briefstatus")
		lab.Eventually(t, func() error {
			if now := p.a.unit("MainPID"); now == main || now == "0" {
				return fmt.Errorf("the frozen supervisor %s has not been replaced", main)
			}
			return nil
		})
		wantText(t, client.Wait().Output, "IKE SAs:")
		p.a.handedOver(before)
		survived(t, flow)

		spis := p.a.settled().SPIs()
		p.a.Run("systemctl", "stop", "ipsec")
		wantEmpty(t, p.a.Kernel())
		p.b.awaitKernel("the peer told", func(k lab.Kernel) bool { return k.Matching(spis[0]).Empty() })
		if result := p.a.unit("Result"); result != "success" || p.a.Exists(gatePath) {
			t.Errorf("the stop ended in %q, or left the socket", result)
		}
	})
}

func TestLongLoadExtendsSystemdsTimeout(t *testing.T) {
	longOnly(t)
	t.Parallel()
	const connections, limit = 8, 20
	g := alone(t, lab.V5)
	g.installDropIn("TimeoutStartSec=" + strconv.Itoa(limit))
	g.Boot()
	g.Favour(true) // the limit is for the load, and not for a start behind other scenarios
	g.Run("systemctl", "start", "ipsec")
	for i := range connections {
		name := fmt.Sprint("slow", i)
		g.addWithUpdown(name, 100+i, "#!/bin/sh\ncase $PLUTO_VERB in route-*) [ ! -e /run/slow ] || sleep 3 ;; esac\n")
		g.whack("--name", name, "--route")
	}
	g.Write("/run/slow", "")
	g.Run("systemctl", "restart", "ipsec")
	status := g.awaitStatus("the last route", func(s status.Status) bool { return connection(s, "slow7").State == status.Routed })
	if took := lastRecovery(t, status).ReadySeconds; took < limit || g.unit("NRestarts") != "0" {
		t.Errorf("the load took %.0f s, and systemd restarted the unit %s times", took, g.unit("NRestarts"))
	}
	// STOPPING=1 is how systemd knows that an end which it didn't ask for is no failure in the making.
	g.Write("/run/block", "")
	g.Write("/etc/updown-slow0", blockingUpdown)
	client := g.Start(whackPath, "--shutdown")
	g.awaitFile("/run/blocked")
	if state := g.unit("ActiveState"); state != "deactivating" {
		t.Errorf("during a shutdown the unit is %s", state)
	}
	g.Remove("/run/block")
	client.Wait()
}

func TestATypoUnderSystemdStopsNoTraffic(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.installDropIn("[Unit]", "StartLimitIntervalSec=1h", "StartLimitBurst=3") // the guest is too slow for five starts in ten seconds
		p.a.Boot()
		p.b.stock()
		p.a.Run("systemctl", "start", "ipsec")
		flow := p.connect(cable{natt: true})
		fail := func() (mend func()) {
			p.a.awaitJournal("holding a NAT-T port")
			mend = p.a.keepPlutoFromStarting()
			wantFailure(t, p.a.Try("systemctl", "restart", "ipsec"))
			p.a.awaitUnit("ActiveState", "failed")
			p.a.awaitUnit("NFileDescriptorStore", "0")
			return mend
		}

		before := p.a.settled()
		mend := fail()
		wantText(t, p.a.Try("journalctl", "--unit", "ipsec").Output, "fifo.secrets is a FIFO")
		wantFailure(t, p.a.tryWhack("--status"))
		survived(t, flow)
		mend()
		p.a.Shell("systemctl reset-failed ipsec; systemctl start ipsec")
		p.a.handedOver(before)
		survived(t, flow)

		flow.Pause(true)
		fail()
		p.a.Run("systemctl", "stop", "ipsec")
		p.a.awaitKernel("nothing, after the stop of the failed unit", lab.Kernel.Empty)
	})
}

func (g *gateway) awaitJournal(text string) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		if !strings.Contains(g.Run("journalctl", "--output=cat"), text) {
			return fmt.Errorf("%s: no %q in the journal", g.Name, text)
		}
		return nil
	})
}

// Systemd sends SIGTERM for all of these, and runs no ExecStop while the unit is starting.
func TestOnlyAStopOrAShutdownTearsDown(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		execDir := "Environment=PLUTO_SUPERVISOR_EXECDIR=" + p.a.holdable()[1]
		p.a.installDropIn(execDir, "Restart=no")
		p.configure("start", p.subnets(0, "encapsulation=yes")...).b.stock()
		p.a.Boot()
		p.a.Run("systemctl", "start", "ipsec")
		flow := p.flow(0)
		restartSlowly := func() {
			old := p.a.unit("MainPID")
			p.a.Run("systemctl", "restart", "--no-block", "ipsec")
			p.a.awaitStatus("a new supervisor whose pluto is held", func(s status.Status) bool {
				return s.State == status.Starting && s.Pluto.Pid != 0 && p.a.unit("MainPID") != old
			})
		}

		before := p.a.settled()
		release := p.a.holdStart()
		restartSlowly()
		restartSlowly()
		// The reload applies the limit to the start that is under way, so the timeout finds a supervisor with a pluto.
		p.a.amendUnit(execDir, "Restart=no", "TimeoutStartSec=5")
		p.a.Run("systemctl", "daemon-reload")
		p.a.awaitUnit("Result", "timeout")
		p.a.awaitUnit("ActiveState", "failed")
		survived(t, flow)
		release()
		p.a.amendUnit(execDir)
		p.a.Shell("systemctl daemon-reload; systemctl start ipsec")
		p.a.handedOver(before)
		survived(t, flow)

		flow.Pause(true)
		for _, stop := range []string{"kill $(cat /run/pluto/pluto.pid)", "systemctl --no-block exit"} {
			p.a.Run("systemctl", "start", "ipsec")
			spi := p.a.settled().SPIs()[0]
			p.a.Favour(false)
			p.a.Try("sh", "-c", stop) // the second may end the shell itself
			p.b.awaitKernel("the peer told", func(k lab.Kernel) bool { return k.Matching(spi).Empty() })
			if strings.HasPrefix(stop, "kill") {
				p.a.awaitUnit("ActiveState", "inactive")
				wantEmpty(t, p.a.Kernel())
			}
		}
	})
}

// Both of these tear down on SIGTERM, and the drop-in has no directive that would make systemd send another signal.
func TestARestartTakesOverFromWhateverRan(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("start", p.subnets(0, "encapsulation=yes")...).b.stock()
		p.a.stubModprobe()
		p.a.Boot()
		p.a.Run("systemctl", "start", "ipsec")
		flow := p.flow(0)
		before := withGuards(p.a.Kernel(), 1)

		p.a.installDropIn("ExecStart=", "ExecStart=/usr/bin/pluto-supervisor run --on-stop teardown")
		p.a.Shell("systemctl daemon-reload; systemctl start pluto-supervisor-hold")
		p.a.awaitJournal("holding a NAT-T port")
		for range 2 {
			p.a.Favour(true)
			p.a.Run("systemctl", "restart", "ipsec")
			p.a.handedOver(before)
			survived(t, flow)
			before = p.a.settled()
			p.a.amendUnit()
			p.a.Run("systemctl", "daemon-reload")
		}
	})
}

func TestASlowTeardownExtendsSystemdsTimeout(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		// The long run takes longer than the two minutes that pluto gets for any one script.
		connections := sized(4, 35)
		g := alone(t, v)
		g.installDropIn("TimeoutStopSec=10")
		g.Boot()
		g.Favour(true) // the limit is for the teardown, and not for a stop behind other scenarios
		g.Run("systemctl", "start", "ipsec")
		for i := range connections {
			name := fmt.Sprint("slow", i)
			g.addWithUpdown(name, 100+i, "#!/bin/sh\ncase $PLUTO_VERB in unroute-*) sleep 4; echo >>/run/unrouted ;; esac\n")
			g.whack("--name", name, "--route")
		}
		g.Run("systemctl", "stop", "ipsec")
		if unrouted, result := len(g.Read("/run/unrouted")), g.unit("Result"); unrouted != connections || result != "success" {
			t.Errorf("the stop ended in %q after %d scripts", result, unrouted)
		}
		wantEmpty(t, g.Kernel())
	})
}
