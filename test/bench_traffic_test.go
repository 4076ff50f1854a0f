package test

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/test/lab"
)

// stubModprobe spares 4.x's start script its hundred calls of modprobe, which under emulation would make it an easy mark.
func (g *gateway) stubModprobe() { g.Write("/usr/sbin/modprobe", "#!/bin/sh\n") }

// muteAddconn lets a stock 5.2 load a long config, over which it would hang, until undo is called.
func (g *gateway) muteAddconn() (undo func()) {
	g.t.Helper()
	return g.wrapAddconn("case $* in *--autoall*) exec >/dev/null 2>&1; esac")
}

// startStockUnit boots systemd and starts Libreswan's own service.
func (g *gateway) startStockUnit() {
	g.t.Helper()
	g.stubModprobe()
	g.Boot()
	g.Run("systemctl", "start", "ipsec")
}

// switchToSupervisor puts the running service under the shipped drop-in.
func (g *gateway) switchToSupervisor() {
	g.t.Helper()
	g.installDropIn()
	g.Shell("systemctl daemon-reload; systemctl restart ipsec")
	g.awaitRest()
}

// awaitTunnels waits until a stock pluto has the n tunnels of manyTunnels.
// In the rush of a thousand, 4.10 can give one up for good. Those are initiated again, once pluto has nothing under way.
func (g *gateway) awaitTunnels(n int) {
	g.t.Helper()
	had, lastCounts := -1, ""
	lab.Eventually(g.t, func() error {
		// A list of all tunnels would slow pluto down, so it is asked only for its counts while those move.
		counts := g.tryWhack("--briefstatus").Output
		if counts != lastCounts && !strings.Contains(counts, fmt.Sprintf("IPsec SAs: total(%d)", n)) {
			lastCounts = counts
			return fmt.Errorf("%s is still at work: %s", g.Name, counts)
		}
		traffic := g.tryWhack("--trafficstatus").Output
		var missing []string
		for i := range n {
			if name := fmt.Sprint("c", i); !strings.Contains(traffic, `"`+name+`"`) {
				missing = append(missing, name)
			}
		}
		if len(missing) == 0 {
			return nil
		}
		if len(missing) == had && had < n/10 && !strings.Contains(g.whack("--showstates"), "RETRANSMIT") {
			g.t.Logf("pluto has given up on %v", missing)
			for _, name := range missing {
				g.tryWhack("--name", name, "--initiate")
			}
		}
		had = len(missing)
		return fmt.Errorf("%s lacks %d of %d tunnels", g.Name, had, n)
	})
}

// killStock kills a pluto that has no supervisor, and waits until the next one carries the flow.
func (g *gateway) killStock(flow *lab.Flow) {
	g.t.Helper()
	lab.Must(g.t, syscall.Kill(g.pluto(), syscall.SIGKILL))
	lab.Eventually(g.t, func() error {
		if flow.Measure().Dark < darkLimit/10 {
			return errors.New("the old SAs still carry the flow")
		}
		return nil
	})
}

// rekey replaces the SAs of the only tunnel, and asks the supervisor nothing meanwhile.
func (g *gateway) rekey() {
	g.t.Helper()
	old := g.Kernel().SPIs()[0]
	g.whack("--name", "c", rekeyOption(g.System))
	g.awaitKernel("the old SAs gone", func(k lab.Kernel) bool { return k.Matching(old).Empty() })
}

// crashUnwatched kills a supervised pluto, and asks for no status until the handover of its only tunnel is over.
func (g *gateway) crashUnwatched() {
	g.t.Helper()
	g.strike(syscall.SIGKILL)
	g.whack("--briefstatus") // which the gate holds until pluto is ready
	time.Sleep(time.Second)
	g.awaitRest()
}

// A trial is one kind of fault, and what its rounds have cost a flow.
type trial struct {
	fault func(*lab.Flow)
	// plot names its curve, if it has one.
	plot  string
	dark  samples
	total lab.Loss
}

func (t *trial) add(loss lab.Loss) {
	t.dark.add(loss.Dark)
	t.total.Out, t.total.In, t.total.Cleartext = t.total.Out+loss.Out, t.total.In+loss.In, t.total.Cleartext+loss.Cleartext
}

// BenchmarkGuestOneTunnel compares a crash with a rekey and with the stock restarts. It also writes the data of the plot.
func BenchmarkGuestOneTunnel(b *testing.B) {
	const rate = 1000
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		setUp := func(b *testing.B) pair {
			p := newPair(b, v)
			p.a.useStockUpdown()
			p.configure("start", p.subnets(0)...).b.stock()
			return p
		}
		// measure deals the faults in turn, so that a change in the machine's speed hits all alike, each under a flow that
		// has been steady for a second. The first round is plotted.
		measure := func(b *testing.B, p pair, n int, trials ...*trial) {
			flow := p.Flow(p.a.Client(0), p.b.Client(0), rate)
			defer flow.Pause(true)
			for round := range n {
				for _, t := range trials {
					flow.Begin()
					time.Sleep(plotLead)
					began := time.Now()
					t.fault(flow)
					t.add(flow.Measure())
					if t.plot != "" && v == lab.V5 && round == 0 {
						writePlot(b, t.plot, flow, began)
					}
				}
			}
			for _, t := range trials {
				b.Logf("%d rounds together: lost %d out and %d in, %d cleartext", n, t.total.Out, t.total.In, t.total.Cleartext)
			}
		}

		var runit, unit, rekey, crash trial
		b.Run("runit", func(b *testing.B) {
			p := setUp(b)
			p.a.stubModprobe()
			p.a.Write("/etc/sv/pluto/run", "#!/bin/sh -e\n"+stockScript)
			p.a.StartContainer("runsv", "/etc/sv/pluto") // where 4.x's script doesn't take the peer's pluto for its own
			runit.fault = func(flow *lab.Flow) { p.a.killStock(flow) }
			measure(b, p, rounds, &runit)
		})
		b.Run("systemd", func(b *testing.B) {
			p := setUp(b)
			p.a.startStockUnit()
			unit.plot, unit.fault = "stock", func(flow *lab.Flow) { p.a.killStock(flow) }
			measure(b, p, rounds, &unit)
			p.a.switchToSupervisor()
			// These gaps are as short as the guest's own jitter. So they take more rounds, and nothing polls during them.
			rekey.fault = func(*lab.Flow) { p.a.rekey() }
			crash.plot, crash.fault = "supervised", func(*lab.Flow) { p.a.crashUnwatched() }
			if measure(b, p, 2*rounds+1, &crash, &rekey); crash.total.Out > 0 || crash.total.Cleartext > 0 {
				b.Errorf("supervised crashes lost %d datagrams outbound, and leaked %d", crash.total.Out, crash.total.Cleartext)
			}
		})
		const name = "dark time, 1 tunnel"
		figure{measure: name, unit: " ms", ours: crash.dark, against: "a rekey", baseline: rekey.dark, target: 1}.report(b, v.Name)
		figure{measure: name, unit: " ms", ours: crash.dark, against: "stock unit", baseline: unit.dark}.report(b, v.Name)
		figure{measure: name, unit: " ms", ours: crash.dark, against: "stock script under runit", baseline: runit.dark}.report(b, v.Name)
	})
}

const plotLead, plotSpan, plotStep = time.Second, 13 * time.Second, 50 * time.Millisecond

// writePlot writes the flow's timeline around a crash.
func writePlot(b *testing.B, name string, flow *lab.Flow, crash time.Time) {
	b.Helper()
	time.Sleep(time.Until(crash.Add(plotSpan)))
	text := "seconds,sent,delivered,cleartext\n"
	for i, tally := range flow.Timeline(crash.Add(-plotLead), plotStep, int(plotSpan/plotStep)) {
		text += fmt.Sprintf("%.2f,%d,%d,%d\n", (time.Duration(i)*plotStep - plotLead).Seconds(), tally.Sent, tally.Delivered, tally.Cleartext)
	}
	appendResult(b, "crash-"+name+".csv", text)
}

// BenchmarkGuestFrozenPluto times from SIGSTOP to the next pluto. The stock watchdog takes minutes, so each round has its own host and all wait together.
func BenchmarkGuestFrozenPluto(b *testing.B) {
	var left atomic.Int64
	freezeAll := func(start func(*gateway)) map[lab.System]samples {
		took := map[lab.System]samples{}
		for _, v := range lab.Versions {
			readings := make(samples, rounds)
			took[v] = readings
			for i := range readings {
				g := alone(b, v)
				start(g)
				pid, began := g.pluto(), time.Now()
				lab.Must(b, syscall.Kill(pid, syscall.SIGSTOP))
				left.Add(1)
				go func() {
					for b.Context().Err() == nil && (syscall.Kill(pid, 0) == nil || len(g.Pids("pluto")) == 0) {
						time.Sleep(100 * time.Millisecond)
					}
					readings[i] = time.Since(began).Seconds()
					left.Add(-1)
				}()
			}
		}
		return took
	}
	stock := freezeAll((*gateway).startStockUnit)
	ours := freezeAll(func(g *gateway) { g.supervise() })
	lab.Eventually(b, func() error {
		if n := left.Load(); n > 0 {
			return fmt.Errorf("%d frozen plutos have not been replaced", n)
		}
		return nil
	})
	for _, v := range lab.Versions {
		figure{measure: "frozen pluto to the next", unit: " s", ours: ours[v], against: "stock unit", baseline: stock[v], target: 0.07}.report(b, v.Name)
	}
}
