package test

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"pluto-supervisor/health"
	"pluto-supervisor/test/lab"
)

const dropInDir = "/etc/systemd/system/ipsec.service.d/"

// installDropIn puts the shipped drop-in in place, and a second one with the lines of a scenario.
func (g *gateway) installDropIn(lines ...string) {
	g.t.Helper()
	shipped, err := os.ReadFile(lab.Files + "/packaging/systemd/pluto-supervisor.conf")
	lab.Must(g.t, err)
	g.Write(dropInDir+"pluto-supervisor.conf", string(shipped))
	g.Write(dropInDir+"scenario.conf", "[Service]\n"+strings.Join(lines, "\n")+"\n")
	lab.Must(g.t, os.Symlink(lab.Files+"/pluto-supervisor", g.Path("/usr/bin/pluto-supervisor")))
}

func (g *gateway) unit(property string) string {
	g.t.Helper()
	return strings.TrimSpace(g.Run("systemctl", "show", "--value", "--property", property, "ipsec"))
}

func TestUnderSystemd(t *testing.T) {
	eitherVersion(t, func(t *testing.T, v lab.System) {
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
	status := g.awaitStatus("the last route", func(s health.Status) bool { return connection(s, "slow7").State == health.Routed })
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
