package test

import (
	"fmt"
	"math"
	"slices"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/test/lab"
)

// A pacedPath is one way for packets through the gateway.
type pacedPath struct {
	name string
	pace func() time.Duration
}

// bothWays are the paths between the gateways' clients in the subnets of one number.
func (p pair) bothWays(name string, subnet int) []pacedPath {
	const size = 1200
	return []pacedPath{
		{name + ", outbound", p.Pace(p.a.Client(subnet), p.b.Client(subnet), size)},
		{name + ", inbound", p.Pace(p.b.Client(subnet), p.a.Client(subnet), size)},
	}
}

// compareGuards has two gateways that are alike, of which one lacks its guards. Their bursts alternate, so that a change in the machine's
// speed hits both. And they swap roles after each turn, so that nothing else about them counts. Their supervisors are frozen meanwhile.
func compareGuards(b *testing.B, setUp func() (*gateway, []pacedPath)) {
	const turns = 2 * rounds
	bursts := 20
	if lab.Native() {
		bursts = 200
	}
	var gateways [2]*gateway
	var paths [2][]pacedPath
	for i := range gateways {
		gateways[i], paths[i] = setUp()
	}
	// ratios has a reading of each path for each turn.
	ratios, baselines := make([]samples, len(paths[0])), make([]samples, len(paths[0]))
	for turn := range turns {
		guarded, bare := turn%2, 1-turn%2
		for _, g := range gateways {
			g.awaitKernel("all guards", func(k lab.Kernel) bool { return len(k.Matching(guardPriority).Policies) == guardsEach*manyTunnels })
			g.daemon.Signal(syscall.SIGSTOP)
		}
		gateways[bare].Shell("ip xfrm policy deleteall " + guardPriority)
		wantEmpty(b, gateways[bare].Kernel().Matching(guardPriority))
		for i := range ratios {
			var ratio, baseline samples
			for range bursts {
				with, without := paths[guarded][i].pace(), paths[bare][i].pace()
				ratio, baseline = append(ratio, float64(with)/float64(without)), append(baseline, float64(without)/float64(time.Microsecond))
			}
			ratios[i], baselines[i] = append(ratios[i], ratio.median()), append(baselines[i], baseline.median())
		}
		for _, g := range gateways {
			g.daemon.Signal(syscall.SIGCONT)
		}
	}
	for i, path := range paths[0] {
		// A round is two turns, one with each gateway guarded.
		var percent samples
		for both := range slices.Chunk(ratios[i], 2) {
			percent = append(percent, 100*(math.Sqrt(both[0]*both[1])-1))
		}
		measure, baseline := "added time for a forwarded packet "+path.name, "without the guards: "+baselines[i].format(" µs")
		reportRow(b, tableRow(measure, gateways[0].System.Name, percent.format("%"), baseline, "", judge("2%", percent.median() < 2)))
	}
}

// BenchmarkNativeGuardedForwarding is the worst case: the packets need no encryption, and without guards there is no inbound policy at all.
func BenchmarkNativeGuardedForwarding(b *testing.B) {
	compareGuards(b, func() (*gateway, []pacedPath) {
		p := newPair(b, lab.V5)
		var config string
		for i := range manyTunnels {
			config += p.section(fmt.Sprint("c", i), p.subnets(i, "auto=route", "leftupdown=%disabled")...)
		}
		p.a.Write(configPath, config)
		p.a.supervise()
		p.a.await("converged")
		return p.a, p.bothWays("past 1,000 traps", manyTunnels)
	})
}

func BenchmarkGuestGuardedForwarding(b *testing.B) {
	compareGuards(b, func() (*gateway, []pacedPath) {
		p := newPair(b, lab.V5)
		p.manyTunnels(manyTunnels)
		p.b.muteAddconn()
		p.b.stock()
		p.a.supervise()
		p.a.await("converged")
		return p.a, p.bothWays("in one of 1,000 tunnels", manyTunnels/2)
	})
}
