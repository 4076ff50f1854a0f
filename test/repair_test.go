package test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

var repairCounter = regexp.MustCompile(`(?m)^pluto_supervisor_repairs_total\{action="([^"]+)"\} (\S+)$`)

// repairs lists the actions whose counter is above zero.
func (g *gateway) repairs() (actions []string) {
	g.t.Helper()
	counters := repairCounter.FindAllStringSubmatch(g.metrics(), -1)
	if len(counters) == 0 {
		g.t.Errorf("%s: the metrics have no counter of repairs", g.Name)
	}
	for _, counter := range counters {
		if counter[2] != "0" {
			actions = append(actions, counter[1])
		}
	}
	return actions
}

// flushedUnderPluto has a routed connection "trap" and an idle cable, until another process flushes a's policies and SAs.
func flushedUnderPluto(t *testing.T, v lab.System, flags ...string) (pair, *lab.Flow) {
	t.Helper()
	p := newPair(t, v)
	p.a.Write(configPath, p.section("trap", p.subnets(1, "right=192.0.2.77", "auto=ondemand")...))
	flow := p.start(flags...).connect(cable{})
	flow.Pause(true)
	p.a.awaitKernel("the guards of both", func(k lab.Kernel) bool { return len(k.Matching(guardPriority).Policies) == 2*guardsEach })
	p.a.flush()
	return p, flow
}

func TestAFlushIsRepaired(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p, flow := flushedUnderPluto(t, v)
		p.a.awaitTrap("trap", p.b.Subnet(1))
		p.a.awaitKernel("new SAs", func(k lab.Kernel) bool { return len(k.SAs) >= 2 })
		p.a.awaitStatus("convergence, no drift and no fence", func(s status.Status) bool {
			return s.Converged.OK && len(s.Drift) == 0 && connection(s, "trap").State == status.Routed && connection(s, cable{}.name()).State == status.Up
		})
		flow.Pause(false)
		flow.Measure()
		sealed(t, flow)

		log := strings.Split(p.a.daemon.Output(), "\n")
		for _, name := range []string{"trap", cable{}.name()} {
			if !slices.ContainsFunc(log, func(line string) bool { return strings.Contains(line, "repairing") && strings.Contains(line, name) }) {
				t.Errorf("the log doesn't tell of repairing %s", name)
			}
		}
		if len(p.a.repairs()) == 0 {
			t.Error("no repair was counted")
		}
	})
}

func TestADeletedTrapIsRepaired(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("ondemand", p.subnets(0)...).a.supervise()
		p.a.await("converged")
		p.a.Run("ip", "xfrm", "policy", "delete", "src", p.a.Subnet(0).String(), "dst", p.b.Subnet(0).String(), "dir", "out")
		p.a.awaitTrap("c", p.b.Subnet(0))
		p.a.await("converged")
		if len(p.a.repairs()) == 0 {
			t.Error("no repair was counted")
		}
	})
}

func TestNoRepairOnlyReportsAFlush(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p, _ := flushedUnderPluto(t, v, "--no-repair")
		p.a.awaitStatus("drift", func(s status.Status) bool { return len(s.Drift) > 0 })
		lab.Throughout(t, 5*time.Second, func() error {
			if s := p.a.status(); s.Converged.OK || len(s.Drift) == 0 {
				return fmt.Errorf("converged: %v; drift: %v", s.Converged, s.Drift)
			}
			return nil
		})
		if actions := p.a.repairs(); len(actions) > 0 {
			t.Errorf("these repairs were counted: %v", actions)
		}
		wantEmpty(t, p.a.Kernel().Matching("proto esp"))
	})
}

// Libreswan 4 ends an IKE SA with the connection that made it, whatever other tunnels it carries or is negotiating.
func TestDeletingAConnectionLeavesItsSiblingUp(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		for _, state := range []status.ConnectionState{status.Up, status.Negotiating} {
			t.Run(string(state), func(t *testing.T) {
				t.Parallel()
				p := newPair(t, v).start()
				owner, sibling := soakCable(0), soakCable(1)
				sibling.add(p.b, p.a)
				p.connect(owner).Pause(true)
				lift := func() {}
				if state == status.Negotiating {
					lift = p.b.dropIKE("")
				}
				sibling.declare(p.a, p.b)
				p.a.awaitState(sibling.name(), state)
				if states := p.a.whack("--showstates"); strings.Count(states, "(established IKE SA)") != 1 || strings.Contains(states, "IKE_SA_INIT") {
					t.Fatalf("the two don't share an IKE SA:\n%s", states)
				}

				p.a.whack("--name", owner.name(), "--delete")
				lift()
				// No traffic until then: a packet would spring the trap, and pluto would negotiate by itself.
				p.a.awaitTunnel(sibling.name())
				p.b.awaitTunnel(sibling.name())
				p.a.await("converged")
				p.flow(sibling.subnet)
			})
		}
	})
}

// awaitTunnel waits until pluto has a Child SA for the connection, and an IKE SA.
func (g *gateway) awaitTunnel(name string) {
	g.t.Helper()
	child := regexp.MustCompile(`"` + name + `".*established Child SA`)
	lab.Eventually(g.t, func() error {
		if states := g.whack("--showstates"); !child.MatchString(states) || !strings.Contains(states, "established IKE SA") {
			return fmt.Errorf("%s: %s is not up:\n%s", g.Name, name, states)
		}
		return nil
	})
}

// "ipsec stop" flushes the SAs and then the policies. Under traffic pluto may negotiate in between, as it is made to here.
func TestAFlushOfThePoliciesAloneIsRepairedWhateverCameBefore(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		flow := p.configure("start", p.subnets(0)...).start().flow(0)
		for range 2 {
			p.a.settled()
			p.a.Shell("ip xfrm state flush; ip xfrm policy flush")
			flow.Begin()
		}

		p.a.settled()
		p.a.daemon.Signal(syscall.SIGSTOP)
		p.a.Run("ip", "xfrm", "state", "flush")
		p.a.Run(whackPath, "--ctlsocket", p.a.rundir+"/child/pluto.ctl", "--name", "c", libreswan.Version(v.Name).Quirks().RekeyOption)
		p.a.Run("ip", "xfrm", "policy", "flush")
		p.a.daemon.Signal(syscall.SIGCONT)
		flow.Begin()
		p.a.await("converged")
	})
}

// Libreswan 5.2 refuses the peer's call for the second connection, and leaves a trap in the place of the first's policy.
func TestATunnelWhosePolicyPlutoHasDisplacedIsRepaired(t *testing.T) {
	longOnly(t)
	onVersions(t, []lab.System{lab.Debian5}, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		onLink := func(name, link, auto string) string {
			return p.section(name, "leftsubnet=0.0.0.0/0", "rightsubnet=0.0.0.0/0", "leftid=@a-"+name, "rightid=@b-"+name, "ipsec-interface="+link, "auto="+auto)
		}
		p.a.Write(configPath, onLink("first", "1", "start")+onLink("second", "2", "add"))
		p.b.Write(configPath, onLink("first", "1", "add")+onLink("second", "2", "add"))
		p.start().a.await("converged")

		p.b.whack("--name", "second", "--initiate", "--asynchronous")
		p.a.awaitLog(p.a.daemon, "cannot install kernel policy")
		p.b.whack("--name", "second", "--delete")
		p.a.awaitLog(p.a.daemon, "repairing: initiating the connection: connection=first")
		p.a.await("converged")
		for g, peer := range map[*gateway]*gateway{p.a: p.b, p.b: p.a} {
			g.Run("ip", "route", "add", peer.Subnet(0).String(), "dev", "ipsec1")
		}
		p.flow(0)
	})
}
