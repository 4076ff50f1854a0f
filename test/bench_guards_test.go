package test

import (
	"fmt"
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

// compareGuards takes turns with and without the guards on one gateway, so that nothing else differs.
// The supervisor is frozen during both, and puts the guards back in between.
func (p pair) compareGuards(b *testing.B, paths []pacedPath) {
	const turns, bursts = 15, 40
	figures := make([]figure, len(paths))
	read := func(into func(*figure) *samples) {
		for i, path := range paths {
			var took samples
			for range bursts {
				took = append(took, float64(path.pace().Nanoseconds())/1000)
			}
			*into(&figures[i]) = append(*into(&figures[i]), took.median())
		}
	}
	for range turns {
		p.a.awaitKernel("all guards", func(k lab.Kernel) bool { return len(k.Matching(guardPriority).Policies) == guardsEach*manyTunnels })
		p.a.daemon.Signal(syscall.SIGSTOP)
		read(func(f *figure) *samples { return &f.ours })
		p.a.Shell("ip xfrm policy deleteall " + guardPriority)
		wantEmpty(b, p.a.Kernel().Matching(guardPriority))
		read(func(f *figure) *samples { return &f.baseline })
		p.a.daemon.Signal(syscall.SIGCONT)
	}
	for i, f := range figures {
		f.measure, f.unit, f.against, f.target = fmt.Sprint("time for a forwarded packet ", paths[i].name), " µs", "without the guards", 1.02
		f.report(b, p.a.System.Name)
	}
}

// BenchmarkNativeGuardedForwarding is the worst case: the packets need no encryption, and without guards there is no inbound policy at all.
func BenchmarkNativeGuardedForwarding(b *testing.B) {
	p := newPair(b, lab.V5)
	var config string
	for i := range manyTunnels {
		config += p.section(fmt.Sprint("c", i), p.subnets(i, "auto=route", "leftupdown=%disabled")...)
	}
	p.a.Write(configPath, config)
	p.a.supervise()
	p.a.await("converged")
	p.compareGuards(b, p.bothWays("past 1,000 traps", manyTunnels))
}

func BenchmarkGuestGuardedForwarding(b *testing.B) {
	p := newPair(b, lab.V5)
	p.manyTunnels(manyTunnels)
	p.b.muteAddconn()
	p.b.stock()
	p.a.supervise()
	p.a.await("converged")
	p.compareGuards(b, append(p.bothWays("in one of 1,000 tunnels", manyTunnels/2), p.bothWays("past 1,000 tunnels", manyTunnels)...))
}
