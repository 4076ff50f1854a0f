package test

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// awaitListening waits until pluto lists the address as one of its own.
func (g *gateway) awaitListening(addr string) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		if !strings.Contains(g.whack("--status"), " "+addr+":") {
			return fmt.Errorf("%s: pluto doesn't listen on %s", g.Name, addr)
		}
		return nil
	})
}

// Each outage but the first two comes with an address that another connection is waiting for, which is the one reason to listen.
var outages = []struct{ name, begin, late, end string }{
	{name: "the link flaps", begin: "ip link set eth0 down"},
	{name: "the address is away", begin: "ip addr del 192.0.2.1/24 dev eth0"},
	{name: "it is away and another comes", begin: "ip addr del 192.0.2.1/24 dev eth0", late: "198.18.0.1"},
	{name: "the IPv6 address is away", begin: "ip addr del 2001:db8::1/64 dev eth0", late: "198.18.0.2"},
	{name: "it moves", begin: "ip addr del 192.0.2.1/24 dev eth0; ip addr add 192.0.2.1/32 dev lan0", late: "198.18.0.3", end: "ip addr del 192.0.2.1/32 dev lan0"},
	{name: "it is there twice", begin: "ip addr add 192.0.2.1/32 dev lan0", late: "198.18.0.4", end: "ip addr del 192.0.2.1/32 dev lan0"},
	{name: "a peer's address comes here", begin: "ip addr add 192.0.2.77/32 dev lo", late: "198.18.0.5", end: "ip addr del 192.0.2.77/32 dev lo"},
}

func TestAnAddressThatIsAwayCostsNothing(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		besideBare(t, func(t *testing.T, r runner) {
			p := newPair(t, v)
			responder, template := p.subnets(1, "leftid=@responder"), p.subnets(2, "leftid=@template")
			ipv6 := slices.Concat(hosts6(p), subnets6(p), []string{"leftid=@ipv6"})
			ours := p.section("initiator", p.subnets(0, "auto=start")...) + p.section("responder", responder...) +
				p.section("template", append(template, "right=%any")...) + p.section("ipv6", append(ipv6, "auto=start")...) +
				p.section("trap", p.subnets(3, "right=192.0.2.77", "auto=ondemand")...)
			for i, outage := range outages[2:] {
				ours += p.section(fmt.Sprint("late", i), p.subnets(4+i, "left="+outage.late)...)
			}
			p.a.Write(configPath, ours)
			p.b.Write(configPath, p.section("initiator", p.subnets(0)...)+p.section("responder", responder...)+p.section("template", template...)+p.section("ipv6", ipv6...))
			p.b.stock()
			r.start(p.a)
			p.b.whack("--name", "responder", "--initiate")
			p.b.whack("--name", "template", "--initiate")
			flows := []*lab.Flow{p.flow(0), p.flow(1), p.flow(2), p.Flow(p.a.Client6(), p.b.Client6(), rate).Begin()}
			if r.supervised {
				p.a.awaitKernel("the guards of five connections", func(k lab.Kernel) bool { return len(k.Matching(guardPriority).Policies) == 5*guardsEach })
			}
			before := p.a.Kernel()

			for _, outage := range outages {
				p.a.Shell(outage.begin)
				if outage.late != "" {
					p.a.Run("ip", "addr", "add", outage.late, "dev", "lo")
				}
				if outage.late != "" && r.supervised {
					p.a.awaitStatus("the address held back", func(s status.Status) bool { return hasProblem(s, status.ProblemAddress) })
				}
				lab.Throughout(t, sized(3*time.Second, 10*time.Second), func() error {
					now := p.a.Kernel()
					if diff := cmp.Diff(before.Policies, now.Policies) + cmp.Diff(before.SPIs(), now.SPIs()); diff != "" {
						return fmt.Errorf("%s:\n%s", outage.name, diff)
					}
					return nil
				})
				p.a.Shell(outage.end)
				p.a.RestoreLink()
				if outage.late != "" && r.supervised {
					p.a.awaitListening(outage.late)
					p.a.awaitStatus("no problem", func(s status.Status) bool { return len(s.Problems) == 0 })
				}
				for _, flow := range flows {
					flow.Measure()
				}
				sealed(t, flows...)
			}
			if diff := cmp.Diff(before.SPIs(), p.a.Kernel().SPIs()); diff != "" {
				t.Errorf("the SAs have changed:\n%s", diff)
			}
		})
	})
}

func TestPlutoListensOnlyForAnAddressThatIsNeeded(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const told = "telling pluto to listen"
		g := alone(t, v)
		waiting := func(addr string) string {
			return section("for-"+addr, "left=%any", "right="+addr, "authby=secret", "auto=add")
		}
		g.Write(configPath, waiting("192.0.2.103")+waiting("192.0.2.104"))
		g.supervise()
		g.Shell("for i in 1 2 3; do echo addr add 192.0.2.10$i/24 dev eth0; done | ip -batch -")
		g.awaitListening("192.0.2.103")

		g.Shell("ip addr add 192.0.2.200/24 dev eth0")
		lab.Throughout(t, 3*time.Second, func() error {
			if n := strings.Count(g.daemon.Output(), told); n != 1 {
				return fmt.Errorf("pluto was told %d times", n)
			}
			return nil
		})
		// A controller that has an address does not wait between its requests.
		g.Shell(whackPath + " --name c --psk --encrypt --host 192.0.2.200 --to --host 192.0.2.2; " + whackPath + " --name c --route")

		g.daemon.Stop(syscall.SIGTERM)
		g.supervise("--no-watch-addresses")
		g.Shell("ip addr add 192.0.2.104/24 dev eth0")
		lab.Throughout(t, 3*time.Second, func() error {
			if strings.Contains(g.daemon.Output(), told) {
				return errors.New("pluto was told in spite of the flag")
			}
			return nil
		})
	})
}

// Pluto forgets its secrets when it is told to listen, and reads what the files have at that moment.
func TestALateAddressWaitsForWholeSecrets(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.Write(configPath, section("late", "left=192.0.2.103", "right=192.0.2.2", "authby=secret", "auto=add"))
		g.Write(secretsPath, sharedKey)
		g.supervise()
		awaitReason := func(reason string) {
			g.awaitStatus(reason, func(s status.Status) bool {
				return hasProblem(s, status.ProblemAddress) && strings.Contains(fmt.Sprint(s.Problems), reason)
			})
		}
		const mainFile = "/etc/ipsec.secrets"
		g.Remove(mainFile)
		g.Shell("ip addr add 192.0.2.103/24 dev eth0")
		awaitReason("is missing")

		writer, err := os.Create(g.Path(mainFile))
		lab.Must(t, err)
		awaitReason("open for writing")
		wantNoText(t, g.daemon.Output(), "forgetting secrets")
		fmt.Fprint(writer, sharedKey)
		lab.Must(t, writer.Close())
		g.awaitListening("192.0.2.103")
	})
}
