package test

import (
	"fmt"
	"strings"
	"testing"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// Started all at once, the last peer would send on its new SA for three scripts' time before pluto installed it.
func TestAutoStartConnectionsTakeTurns(t *testing.T) {
	longOnly(t)
	const peers = 4
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.manyTunnels(2*peers, "leftupdown=/etc/slow")
		p.a.Write("/etc/slow", "#!/bin/sh\n[ $PLUTO_VERB != up-client ] || [ ! -e /etc/be-slow ] || sleep 1\n")
		p.b.Write("/etc/slow", "#!/bin/sh\n")
		p.b.stock()
		p.a.superviseInContainer()
		var flows []*lab.Flow
		for i := range peers {
			flows = append(flows, p.flow(2*i))
		}
		p.a.Write("/etc/be-slow", "")
		p.survivesCrash(flows...)

		before := p.a.settled()
		for _, flow := range flows {
			flow.Begin()
		}
		p.a.killContainer()
		p.a.superviseInContainer()
		p.a.handedOver(before)
		survived(t, flows...)
	})
}

// Libreswan 5 starts such a connection once its address is there. Libreswan 4 never does.
func TestAutoStartWaitsForItsAddress(t *testing.T) {
	longOnly(t)
	t.Parallel()
	const late = "192.0.2.101"
	p := newPair(t, lab.V5)
	lines := p.subnets(1, "left="+late, "leftid=@late")
	p.a.Write(configPath, p.section("c", p.subnets(0, "auto=start")...)+p.section("late", append(lines, "auto=start")...))
	p.b.Write(configPath, p.section("c", p.subnets(0)...)+p.section("late", lines...))
	p.b.stock()
	p.a.superviseInContainer()
	flow := p.flow(0)
	p.a.awaitState("c", status.Up)
	p.a.Favour(true)

	p.a.killContainer()
	p.a.superviseInContainer()
	p.a.awaitState("c", status.Up)
	p.a.Shell(fmt.Sprintf("ip addr add %s/24 dev eth0", late))
	p.a.awaitState("late", status.Up)
	survived(t, flow)
}

// By itself, 5.2 never gets through such a config: it waits for addconn to read a reply, and addconn for pluto to read its output.
func TestALongConfigLoads(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	const n = 500
	g := alone(t, lab.V5)
	g.manyConnections(strings.Repeat("long", 50), n)
	g.supervise()
	g.wantConnections(n)
	g.wantNoRestart()
}

// Pluto leaves it to its addconn to say listen.
func TestPlutoListensThoughItsAddconnFails(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.wrapAddconn("case $* in *child/pluto.ctl*) touch /run/failed; exit 1; esac")
		if g.supervise(); !g.Exists("/run/failed") {
			t.Error("pluto's addconn has not failed")
		}
		wantText(t, g.whack("--status"), "interface eth0")
	})
}
