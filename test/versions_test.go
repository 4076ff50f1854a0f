package test

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios are about what differs between builds of Libreswan. LAB_LIBRESWAN adds builds to them.

func (g *gateway) hasAtLeast(major, minor int) bool {
	return libreswan.Version(g.System.Name).AtLeast(major, minor)
}

// socketType is that of pluto's control socket, and so of the gate.
func (g *gateway) socketType() string {
	if g.hasAtLeast(5, 4) {
		return "unixpacket"
	}
	return "unix"
}

// ipsec runs one of that command's verbs for connections, in the version's spelling.
func (g *gateway) ipsec(verb string, args ...string) {
	g.t.Helper()
	command := []string{"ipsec", verb}
	if !g.hasAtLeast(5, 0) {
		command = []string{"ipsec", "auto", "--" + verb}
	}
	g.Run(append(command, args...)...)
}

func TestTheVerbsOfIpsecMeanTheSameOnEachVersion(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v) // whose peer stays absent
		var config string
		for i, name := range []string{"added", "trapped", "routed", "started", "raised", "lowered", "deleted"} {
			config += p.section(name, p.subnets(i, "rightid=@"+name, "auto=")...)
		}
		g := p.a
		g.Write(configPath, config)
		g.supervise()
		for _, name := range []string{"added", "routed", "raised"} {
			g.ipsec("add", name)
		}
		g.ipsec("ondemand", "trapped")
		g.ipsec("route", "routed")
		g.ipsec("up", "--asynchronous", "raised")
		for _, name := range []string{"started", "lowered", "deleted"} {
			g.ipsec("start", "--asynchronous", name)
		}
		g.ipsec("down", "lowered")
		g.ipsec("delete", "deleted")

		want := map[string]status.ConnectionState{
			"added": status.Loaded, "trapped": status.Routed, "routed": status.Routed,
			"started": status.Negotiating, "raised": status.Negotiating, "lowered": status.Loaded, "deleted": "",
		}
		for _, event := range []func(){func() {}, g.crash, func() { g.Run("pluto-supervisor", "restart") }} {
			event()
			for name, state := range want {
				g.awaitState(name, state)
			}
			if status := g.status(); len(status.Problems) > 0 {
				t.Errorf("have the problems %v", status.Problems)
			}
		}
	})
}

// Since 5.4 a trap has a reqid, and with reqid= in transport mode it is the very policy that a tunnel would have.
func TestATrapIsGuardedWhateverItsReqid(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.Write(configPath, p.section("dealt", p.subnets(0, "auto=route")...)+p.section("chosen", "type=transport", "reqid=100", "auto=route"))
		g.supervise()
		g.await("converged")
		mend := g.keepPlutoFromStarting()
		g.strike(syscall.SIGTERM)
		if closed := g.Kernel().Matching("dir out").Policies; len(closed) < 2 {
			t.Errorf("without a pluto, have only %q", closed)
		}
		mend()
		g.await("converged")

		// The next pluto would take a kept trap's reqid for whichever connection has that number by then.
		mend = g.keepPlutoFromStarting()
		g.strike(syscall.SIGKILL)
		lab.Eventually(t, func() error {
			if traps := g.Kernel().Matching("tmpl"); len(traps.Matching("reqid 0 ").Policies) != 2 {
				return fmt.Errorf("want two traps without a reqid, have\n%v", traps)
			}
			return nil
		})
		g.daemon.Stop(syscall.SIGTERM)
		g.Run("pluto-supervisor", "cleanup")
		wantEmpty(t, g.Kernel())
		mend()
	})
}

func TestAQuestionThatAddconnCannotAnswerStopsNothing(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.configure("route", p.subnets(0)...).a
		g.wrapAddconn(`case "$*" in *--configsetup*|*--checkconfig*) kill -ABRT $$ ;; esac`)
		g.supervise()
		g.Run("pluto-supervisor", "restart")
		g.awaitState("c", status.Routed)
		const cost = `addconn can't print "config setup"`
		wantText(t, fmt.Sprint(g.status().Problems), cost, "the config is unchecked")
		wantText(t, g.Try("pluto-supervisor", "doctor").Output, cost, "the config is unchecked")
	})
}

func TestARestartKeepsAWorkingPlutoIfTheNextCouldNotBeRun(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		for program, check := range map[string]string{whackPath: "FAIL  whack", plutoPath: "FAIL  pluto"} {
			g := alone(t, v)
			g.supervise()
			g.Write(program, "#!/bin/sh\n[ \"$1\" = --version ] && echo Libreswan 6.0 && exit\necho 'no such library' >&2\nexit 127\n")
			wantFailure(t, g.Try("pluto-supervisor", "restart"), "not restarting", "no such library")
			wantFailure(t, g.Try("pluto-supervisor", "doctor"), check, "no such library")
			g.wantNoRestart()
		}
	})
}

// onBasicTier runs a scenario on each tree that is too old to be calibrated, and on both versions with their calibration spoilt.
// The flags are for the supervisor.
func onBasicTier(t *testing.T, scenario func(t *testing.T, p pair, flags []string)) {
	t.Helper()
	systems := slices.Clone(lab.Versions)
	for _, tree := range lab.Trees {
		if !libreswan.Version(tree.Name).AtLeast(4, 0) {
			systems = append(systems, tree)
		}
	}
	onVersions(t, systems, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		var flags []string
		if slices.Contains(lab.Versions, v) {
			flags = p.a.spoilCalibration()
		}
		if p.a.isOpenswan() {
			if lab.Native() {
				t.Skip("Openswan needs the guest's af_key module")
			}
			p.a.Run("modprobe", "af_key")
			onBoth(func(g *gateway) {
				g.setup("oe=off")
				g.Write("/etc/ipsec.secrets", sharedKey)
			})(p)
			flags = []string{"--", "--use-netkey"}
		}
		scenario(t, p, append([]string{"--probe-interval", "200ms", "--probe-timeout", "2s"}, flags...))
	})
}

func (g *gateway) isOpenswan() bool { return g.Exists("/usr/libexec/ipsec/showdefaults") }

func TestTheBasicTierOwnsPlutoAndBringsItsConfigBack(t *testing.T) {
	withoutESP(t)
	onBasicTier(t, func(t *testing.T, p pair, flags []string) {
		g := p.configure("route", p.subnets(0)...).a
		g.Write(g.rundir+"/pluto.pid", "4194000\n")
		g.Write(gatePath, "")
		g.supervise(flags...)
		wantText(t, fmt.Sprint(g.status().Problems), "basic tier")
		doctorFlags := flags[slices.Index(flags, "2s")+1:]
		wantText(t, g.Try(append([]string{"pluto-supervisor", "doctor"}, doctorFlags...)...).Output, "basic tier")
		for _, fault := range []syscall.Signal{syscall.SIGKILL, syscall.SIGSTOP} {
			g.awaitState("c", status.Routed)
			g.strike(fault)
			g.await("ready")
		}
		g.Run("pluto-supervisor", "restart")
		g.awaitState("c", status.Routed)
		if listed := g.whack("--status"); !strings.Contains(listed, `"c":`) || hasProblem(g.status(), status.ProblemListing) {
			t.Errorf("have the problems %v, and through the gate\n%s", g.status().Problems, listed)
		}
		g.whack("--shutdown")
		if r := g.daemon.Wait(); r.Code != 0 {
			t.Errorf("exit code %d", r.Code)
		}
		wantEmpty(t, g.Kernel())
	})
}

func TestTheBasicTierKeepsTheTraffic(t *testing.T) {
	longOnly(t)
	onBasicTier(t, func(t *testing.T, p pair, flags []string) {
		p.configure("start", p.subnets(0)...)
		if p.b.isOpenswan() {
			p.b.supervise(flags...) // a bare one would need Openswan's scripts to load it
		} else {
			p.b.stock()
		}
		p.a.supervise(flags...)
		flow := p.flow(0)
		before := p.a.settled()
		flow.Begin()
		p.a.crash()
		p.a.awaitRest()
		p.a.awaitState("c", status.Up)
		survived(t, flow)
		if kept := slices.DeleteFunc(p.a.Kernel().SPIs(), func(spi string) bool { return !slices.Contains(before.SPIs(), spi) }); len(kept) > 0 {
			t.Errorf("the old SAs %v are still there", kept)
		}
		p.a.whack("--shutdown")
		p.a.daemon.Wait()
		wantEmpty(t, p.a.Kernel())
	})
}

// Each tree is upgraded to Debian's 5.2 or from it, whichever is the way up.
func TestAnUpgradeToOrFromATreeKeepsTheTraffic(t *testing.T) {
	longOnly(t)
	onVersions(t, slices.DeleteFunc(fullTier(), func(v lab.System) bool { return v == lab.Debian5 }), func(t *testing.T, v lab.System) {
		from, to := v, lab.Debian5
		if libreswan.Version(v.Name).AtLeast(5, 2) {
			from, to = to, from
		}
		p := newPair(t, from)
		p.configure("start", p.subnets(1)...).start()
		flows := []*lab.Flow{p.connect(cable{natt: true, extra: []string{"--esn"}}), p.flow(1)}
		before := p.a.settled()
		p.a.Upgrade(to)
		p.a.Run("pluto-supervisor", "restart")
		p.a.handedOver(before)
		survived(t, flows...)
		wantText(t, p.a.whack("--status"), cable{}.name())
		if status := p.a.status(); status.Pluto.Version != to.Name || len(status.Problems) > 0 {
			t.Errorf("have %+v", status)
		}
	})
}
