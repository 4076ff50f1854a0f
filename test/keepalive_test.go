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

// These scenarios leave idle tunnels without a pluto, for longer than a peer with liveness checks would bear without keepalives.

func (g *gateway) keepsItsSAs(spis []string, period time.Duration) {
	g.t.Helper()
	lab.Throughout(g.t, period, func() error {
		if now := g.Kernel().SPIs(); !slices.Equal(now, spis) {
			return fmt.Errorf("%s had the SAs %v, and now has %v", g.Name, spis, now)
		}
		time.Sleep(2 * time.Second) // each look costs the guest two programs' starts
		return nil
	})
}

func (g *gateway) awaitNoSAs() {
	g.t.Helper()
	g.awaitKernel("no SAs", func(k lab.Kernel) bool { return len(k.SAs) == 0 })
}

func TestIdleTunnelsOutlastLibreswansLivenessChecks(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		config := p.apart("four", 0) + p.apart("link", 1, "ipsec-interface=1") +
			p.apart("six", 2, fmt.Sprint("left=", p.a.Addr6), fmt.Sprint("right=", p.b.Addr6), fmt.Sprint("leftsubnet=", p.a.Subnet6()), fmt.Sprint("rightsubnet=", p.b.Subnet6())) +
			p.apart("hosts", 3, "type=transport", "leftsubnet=", "rightsubnet=")
		p.b.Write(configPath, strings.ReplaceAll(config, "\tauto=add\n", "\tauto=add\n\tdpddelay=12\n\tdpdtimeout=4\n\tretransmit-timeout=4\n"))
		p.a.Write(configPath, started(config))
		p.b.Run("nft", `table inet seen {
			chain before { type filter hook prerouting priority 0; icmp type 253 meta ipsec missing counter; icmpv6 type 100 meta ipsec missing counter; }
			chain beyond { type filter hook forward priority 0; meta l4proto { icmp, icmpv6 } counter; }
			chain answers { type filter hook output priority 0; icmp type { time-exceeded, destination-unreachable } counter; icmpv6 type time-exceeded counter; }
		}`)
		p.b.stock()
		p.a.superviseInContainer()
		p.a.awaitRest()
		spis := p.b.Kernel().SPIs()

		// First the supervisor has no pluto, and then the hold has no supervisor.
		mend := p.a.keepPlutoFromStarting()
		p.a.strike(syscall.SIGKILL)
		p.a.awaitState("four", status.Bridged)
		before := p.a.status().Connections
		p.b.keepsItsSAs(spis, sized(20*time.Second, time.Minute))
		for i, c := range p.a.status().Connections {
			if c.OutBytes != before[i].OutBytes || !c.SilentSince.IsZero() {
				t.Errorf("keepalives count as traffic: had %+v, have %+v", before[i], c)
			}
		}
		// The hold comes only now. On a slow host it would stand in for a late keepalive, which the totals can't tell from traffic.
		p.a.awaitLog(p.a.Start("pluto-supervisor", "hold"), "holding")
		p.a.killContainer()
		p.b.keepsItsSAs(spis, sized(20*time.Second, 5*time.Minute))
		if counters := p.b.Run("nft", "list", "table", "inet", "seen"); strings.Count(counters, "packets 0 ") != 5 {
			t.Errorf("a keepalive has come in the clear, gone on or been answered:\n%s", counters)
		}

		mend()
		p.a.superviseInContainer()
		p.a.awaitRest()
		p.flow(0)
	})
}

func TestIdleTunnelsOutlastStrongSwansLivenessChecks(t *testing.T) {
	longOnly(t)
	eachStrongSwan(t, lab.V5, func(t *testing.T, p swanPair) {
		links := []link{{name: "udp", number: 1, ours: inUDP, theirs: impatient}, {name: "plain", number: 2, theirs: impatient}}
		p.startPeer(impatience(3), links...)
		p.a.Write(configPath, p.configOf(links))
		hold := p.a.Start("pluto-supervisor", "hold")
		p.a.superviseInContainer()
		p.a.awaitRest()
		p.a.awaitLog(hold, "udp4-4500")
		spis := p.b.Kernel().SPIs()
		p.a.killContainer()
		if p.b.System == lab.StrongSwan6 { // which over plain ESP asks whatever comes
			spis = p.b.Kernel().Matching("espinudp").SPIs()
			p.b.awaitKernel("only the SAs in UDP", func(k lab.Kernel) bool { return slices.Equal(k.SPIs(), spis) })
		}
		p.b.keepsItsSAs(spis, sized(40*time.Second, 5*time.Minute))
		p.flow(1)
	})
}

func TestWithoutKeepalivesAPeerWithLivenessChecksGivesUp(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.b.Write(configPath, p.apart("c", 0, "dpddelay=8", "dpdtimeout=4", "retransmit-timeout=4"))
		p.a.Write(configPath, started(p.apart("c", 0)))
		p.b.stock()
		p.a.Start("pluto-supervisor", "hold", "--no-keepalives")
		p.a.supervise("--no-keepalives")
		p.a.awaitRest()
		p.a.keepPlutoFromStarting()
		p.a.strike(syscall.SIGKILL)
		p.b.awaitNoSAs()
	})
}

// A keepalive comes too late for a peer that has asked already, so its tunnels must not wait for their turn.
func TestAPeerThatWaitsForAnAnswerGoesFirst(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.manyTunnels(6) // with three peers, of which c4's has the highest address
		p.start().a.awaitRest()
		mend := p.a.keepPlutoFromStarting()
		p.a.strike(syscall.SIGKILL)
		p.a.awaitState("c4", status.Bridged)
		p.b.whack("--name", "c4", rekeyOption(v), "--asynchronous")
		p.b.awaitLog(p.b.daemon, "retransmission; will wait 2 seconds")
		logged := len(p.a.daemon.Output())

		mend()
		p.a.awaitRest()
		first := regexp.MustCompile(`(c\d)\\?" #\d+: initiating`).FindStringSubmatch(p.a.daemon.Output()[logged:])
		if first == nil || first[1] != "c4" {
			t.Errorf("the first to be initiated is %q", first)
		}
		lab.Eventually(t, func() error {
			if sockets := p.a.Run("cat", "/proc/net/packet"); strings.Count(strings.TrimSpace(sockets), "\n") > 0 {
				return fmt.Errorf("packet sockets are still open:\n%s", sockets)
			}
			return nil
		})
	})
}
