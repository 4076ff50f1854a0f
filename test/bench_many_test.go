package test

import (
	"fmt"
	"sync"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/test/lab"
)

const someTunnels, manyTunnels = 100, 1000

// A crowd is a gateway with many tunnels under the stock unit, some of them with traffic.
type crowd struct {
	pair
	tunnels int
	// sampled are the flows that are measured.
	sampled []*lab.Flow
	// sampledNames are their connections.
	sampledNames []string
	unmute       func()
}

// newCrowd has traffic in one tunnel of every so many.
func newCrowd(b *testing.B, v lab.System, tunnels, oneIn int, lines ...string) *crowd {
	c := &crowd{pair: newPair(b, v), tunnels: tunnels}
	c.manyTunnels(tunnels, lines...)
	if v == lab.V4 {
		c.a.setup("xfrmlifetime=300") // or the stock pluto's SPIs expire before it has got round to their answers
	}
	c.b.muteAddconn()
	c.unmute = c.a.muteAddconn()
	c.b.stock()
	c.a.startStockUnit()
	c.a.awaitTunnels(tunnels)
	c.startTraffic(oneIn)
	return c
}

// startTraffic gives one tunnel in every so many a datagram a second, and ten of them ten.
func (c *crowd) startTraffic(oneIn int) {
	const sampled, sampleRate = 10, 10
	for i := range c.tunnels / oneIn {
		// Every other one is the second of its peer's two.
		at := i * oneIn
		if oneIn > 1 {
			at += i % 2
		}
		if every := c.tunnels / oneIn / sampled; i%every == i/every%2 {
			c.sampled = append(c.sampled, c.Flow(c.a.Client(at), c.b.Client(at), sampleRate))
			c.sampledNames = append(c.sampledNames, fmt.Sprint("c", at))
		} else {
			c.Flow(c.a.Client(at), c.b.Client(at), 1)
		}
	}
}

// recoveries are what some crashes have cost: the mean and the longest dark time of the sampled flows, and the time until all tunnels were back.
type recoveries struct {
	dark, darkest, took samples
	leaked              int
	// cpu is the supervisor's for each, and plutosCPU that of the pluto which it has started.
	cpu, plutosCPU samples
}

func (c *crowd) measure(times int, fault func() time.Duration) (r recoveries) {
	for range times {
		c.atAllSampled(func(i int) { c.sampled[i].Begin() })
		took := fault()
		losses := make([]lab.Loss, len(c.sampled))
		c.atAllSampled(func(i int) { losses[i] = c.sampled[i].Measure() })
		var sum, darkest time.Duration
		for _, loss := range losses {
			sum, r.leaked = sum+loss.Dark, r.leaked+loss.Cleartext
			darkest = max(darkest, loss.Dark)
		}
		r.darkest.add(darkest)
		r.dark.add(sum / time.Duration(len(c.sampled)))
		r.took = append(r.took, took.Seconds())
		c.t.Logf("dark for %v on average; all tunnels back after %v", sum/time.Duration(len(c.sampled)), took)
	}
	return r
}

// atAllSampled reads the meters together, since each waits for a second of traffic.
func (c *crowd) atAllSampled(read func(i int)) {
	var readers sync.WaitGroup
	for i := range c.sampled {
		readers.Go(func() { read(i) })
	}
	readers.Wait()
	if c.t.Failed() {
		c.t.FailNow()
	}
}

func (c *crowd) crashStock() time.Duration {
	pid := c.a.pluto()
	began := time.Now()
	lab.Must(c.t, syscall.Kill(pid, syscall.SIGKILL))
	c.a.awaitTunnels(c.tunnels)
	return time.Since(began)
}

// crashUntilConverged kills pluto, waits for the end of the handovers, and returns the time from the kill to converged.
func (g *gateway) crashUntilConverged() time.Duration {
	before := g.status()
	began := g.strike(syscall.SIGKILL)
	g.awaitRest()
	after := g.status()
	if after.Restarts != before.Restarts+1 || len(after.Connections) != len(before.Connections) {
		g.t.Fatalf("%d restarts after %d; %d connections of %d", after.Restarts, before.Restarts, len(after.Connections), len(before.Connections))
	}
	r := lastRecovery(g.t, after)
	g.t.Logf("ready after %.1f s", r.ReadySeconds)
	return r.Time.Sub(began) + time.Duration(r.ConvergedSeconds*float64(time.Second))
}

// crashCountingCPU is crashUntilConverged, and notes the CPU time of the supervisor and of the new pluto.
func (g *gateway) crashCountingCPU(ours, plutos *samples) time.Duration {
	supervisor := g.supervisorPid()
	before := cpuTime(g.t, supervisor)
	took := g.crashUntilConverged()
	ours.add(cpuTime(g.t, supervisor) - before)
	plutos.add(cpuTime(g.t, g.pluto()))
	return took
}

// compare measures crashes under the stock unit, and then under the supervisor.
func (c *crowd) compare(times int) (stock, ours recoveries) {
	stock = c.measure(times, c.crashStock)
	c.unmute()
	c.a.switchToSupervisor()
	var cpu, plutosCPU samples
	var stable time.Time
	ours = c.measure(times, func() time.Duration {
		time.Sleep(time.Until(stable)) // a crash that follows another sooner would get a back-off
		took := c.a.crashCountingCPU(&cpu, &plutosCPU)
		last := lastRecovery(c.t, c.a.status())
		stable = last.Time.Add(time.Duration(last.ReadySeconds*float64(time.Second)) + 30*time.Second)
		return took
	})
	ours.cpu, ours.plutosCPU = cpu, plutosCPU
	if replaced := c.a.unit("NRestarts"); replaced != "0" {
		c.t.Errorf("systemd has replaced the supervisor %s times", replaced)
	}
	if ours.leaked > 0 {
		c.t.Errorf("%d datagrams leaked", ours.leaked)
	}
	return stock, ours
}

// rekeySampled rekeys one tunnel after the other.
func (c *crowd) rekeySampled() time.Duration {
	began := time.Now()
	for _, name := range c.sampledNames {
		c.a.whack("--name", name, rekeyOption(c.a.System))
	}
	return time.Since(began)
}

// BenchmarkGuestManyTunnels compares a crash with the stock unit's. A tenth of the tunnels have traffic.
func BenchmarkGuestManyTunnels(b *testing.B) {
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		stock, ours := newCrowd(b, v, manyTunnels, 10).compare(longRounds)
		figure{measure: "dark time, 1,000 tunnels", unit: " ms", ours: ours.dark, against: "stock unit", baseline: stock.dark, target: 0.02}.report(b, v.Name)
		figure{measure: "crash to converged, 1,000 tunnels", unit: " s", ours: ours.took, against: "stock unit", baseline: stock.took, target: 1}.report(b, v.Name)
		figure{measure: "the supervisor's CPU for that", unit: " ms", ours: ours.cpu, against: "its pluto's", baseline: ours.plutosCPU, target: 1.0 / 3}.report(b, v.Name)
	})
}

// BenchmarkGuestFarPeers has traffic in all tunnels, and a round trip of 50 ms.
func BenchmarkGuestFarPeers(b *testing.B) {
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		c := newCrowd(b, v, someTunnels, 1)
		c.a.Shell("tc qdisc add dev eth0 root netem delay 25ms limit 100000")
		c.b.Shell("tc qdisc add dev eth0 root netem delay 25ms limit 100000")
		stock, ours := c.compare(rounds)
		rekeys := c.measure(rounds, c.rekeySampled)
		const far = ", 100 busy tunnels 50 ms away"
		figure{measure: "crash to converged" + far, unit: " s", ours: ours.took, against: "stock unit", baseline: stock.took, target: 1.5}.report(b, v.Name)
		figure{measure: "dark time" + far, unit: " ms", ours: ours.dark, against: "stock unit", baseline: stock.dark, target: 0.02}.report(b, v.Name)
		figure{measure: "the darkest tunnel" + far, unit: " ms", ours: ours.darkest, against: "rekeys", baseline: rekeys.darkest, target: 1}.report(b, v.Name)
	})
}
