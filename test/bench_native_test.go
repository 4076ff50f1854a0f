package test

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// timed runs a script on the host, and returns how long that took. One shell forks all its commands, as a client would.
func (g *gateway) timed(script string) time.Duration {
	g.t.Helper()
	g.Write("/run/script", "exec >/dev/null\n"+script)
	began := time.Now()
	g.Run("sh", "-e", "/run/script")
	return time.Since(began)
}

// declarations is a script that loads n connections with Submariner's arguments, two to a peer.
func declarations(n int) string {
	var script strings.Builder
	for i := range n {
		peer := fmt.Sprintf("198.18.%d.%d", i/2/250, 1+i/2%250)
		fmt.Fprintf(&script, "%s --psk --encrypt --name submariner-cable-%d --id 192.0.2.1 --host 192.0.2.1 --client 10.1.0.0/16 "+
			"--to --id %s --host %[3]s --client 100.64.%d.%d/30 --dpdaction=hold\n", whackPath, i, peer, i/64, i%64*4)
	}
	return script.String()
}

// startBare starts pluto by itself, and returns how long it took to load its config, after which it listens and reads its secrets.
func (g *gateway) startBare() time.Duration {
	g.t.Helper()
	if g.daemon != nil {
		g.daemon.Stop(syscall.SIGKILL)
		g.Remove(g.rundir)
	}
	began := time.Now()
	g.daemon = g.Start(plutoPath, "--config", "/etc/ipsec.conf", "--nofork", "--stderrlog")
	for !strings.Contains(g.daemon.Output(), secretsPath) {
		if time.Sleep(500 * time.Microsecond); time.Since(began) > time.Minute {
			g.t.Fatal("pluto did not start")
		}
	}
	return time.Since(began)
}

// renew replaces the supervisor by one that has seen no crash, and so won't delay a restart.
func (g *gateway) renew() {
	g.t.Helper()
	if g.daemon != nil && g.daemon.Running() {
		g.daemon.Stop(syscall.SIGKILL)
	}
	g.supervise()
	g.await("converged")
}

// timeCrash returns the time from the kill to ready.
func (g *gateway) timeCrash() time.Duration {
	g.t.Helper()
	pid, began := g.pluto(), time.Now()
	lab.Must(g.t, syscall.Kill(pid, syscall.SIGKILL))
	// The gate holds this until pluto is ready, so nothing polls meanwhile.
	time.Sleep(50 * time.Millisecond)
	g.whack("--briefstatus")
	r := lastRecovery(g.t, g.awaitStatus("a recovery", func(s status.Status) bool { return s.Restarts == 1 && s.Converged.OK }))
	return r.Time.Add(time.Duration(r.ReadySeconds * float64(time.Second))).Sub(began)
}

func (g *gateway) wantConnections(n int) {
	g.t.Helper()
	if have := len(g.loaded()); have != n {
		g.t.Fatalf("%s has %d connections; want %d", g.Name, have, n)
	}
}

func BenchmarkNativeRecoveryOfOneConnection(b *testing.B) {
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		bare, supervised := alone(b, v), alone(b, v)
		bare.manyConnections("c", 1)
		supervised.manyConnections("c", 1)
		f := figure{measure: "crash to ready, 1 connection", unit: " ms", against: "bare pluto's start"}
		for range 3 * rounds {
			f.baseline.add(bare.startBare())
			supervised.renew()
			f.ours.add(supervised.timeCrash())
		}
		supervised.wantConnections(1)
		f.report(b, v.Name)
	})
}

// BenchmarkNativeThousandConnections times their declaration, their listing and their recovery.
func BenchmarkNativeThousandConnections(b *testing.B) {
	const n, few = 1000, 10
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		call := func(measure string) *figure {
			return &figure{measure: measure, unit: " ms", against: "bare pluto"}
		}
		add, short, long := call("`whack` add, mean of 1,000"), call("`whack --status`, 10 connections"), call("`whack --status`, 1,000 connections")
		recovery := &figure{measure: "crash to ready, 1,000 connections", unit: " ms", against: "declaring them again"}
		calls := func(g *gateway, readings func(*figure) *samples) time.Duration {
			status := func(times int) time.Duration {
				time.Sleep(time.Second) // for the poll that follows a change
				return g.timed(strings.Repeat(whackPath+" --status\n", times)) / time.Duration(times)
			}
			took := g.timed(declarations(few))
			readings(short).add(status(100))
			took += g.timed(strings.TrimPrefix(declarations(n), declarations(few)))
			readings(add).add(took / n)
			readings(long).add(status(5))
			g.wantConnections(n)
			return took
		}
		for round := range rounds {
			b.Run(fmt.Sprint(round), func(b *testing.B) {
				bare, supervised := alone(b, v), alone(b, v)
				bare.startBare()
				recovery.baseline.add(calls(bare, func(f *figure) *samples { return &f.baseline }))
				supervised.renew()
				calls(supervised, func(f *figure) *samples { return &f.ours })
				recovery.ours.add(supervised.timeCrash())
				supervised.wantConnections(n)
			})
		}
		for _, f := range []*figure{recovery, add, short, long} {
			f.report(b, v.Name)
		}
	})
}

// megabytes reads a figure of a process's memory: Pss, or a line of its status such as VmHWM.
func megabytes(t testing.TB, pid int, field string) (mb float64) {
	t.Helper()
	file := "status"
	if field == "Pss" {
		file = "smaps_rollup"
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	lab.Must(t, err)
	_, after, _ := strings.Cut(string(status), "\n"+field+":")
	_, err = fmt.Sscan(after, &mb)
	lab.Must(t, err)
	return mb * 1024 / 1e6
}

// resetPeak has a process's VmHWM begin again from its present RSS.
func resetPeak(t testing.TB, pid int) {
	t.Helper()
	lab.Must(t, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", pid), []byte("5"), 0))
}

// BenchmarkNativeIdle has a supervisor for each round, 20 in all, and watches them all at once.
func BenchmarkNativeIdle(b *testing.B) {
	// The watch is a multiple of the supervisor's own slowest rhythm.
	const settle, watch = 20 * time.Second, time.Minute
	type group struct {
		version lab.System
		n       int
		label   string
		limit   float64
		hosts   []*gateway
	}
	var groups []group
	for _, v := range lab.Versions {
		for _, size := range []group{{version: v, n: 10, label: "10", limit: 6}, {version: v, n: 1000, label: "1,000"}} {
			for range rounds {
				g := alone(b, v)
				g.renew()
				g.timed(declarations(size.n))
				g.wantConnections(size.n)
				size.hosts = append(size.hosts, g)
			}
			groups = append(groups, size)
		}
	}
	time.Sleep(settle)
	before := map[int]time.Duration{}
	for _, group := range groups {
		for _, g := range group.hosts {
			before[g.daemon.Pid()], before[g.pluto()] = cpuTime(b, g.daemon.Pid()), cpuTime(b, g.pluto())
		}
	}
	time.Sleep(watch)
	for _, group := range groups {
		size := fmt.Sprintf(", %s connections", group.label)
		memory := figure{measure: "idle PSS" + size, unit: " MB", against: "pluto's own", target: group.limit, absolute: true}
		cpu := figure{measure: "idle CPU" + size, unit: "%", against: "pluto's own", target: 0.2, absolute: true}
		share := func(pid int) float64 { return 100 * (cpuTime(b, pid) - before[pid]).Seconds() / watch.Seconds() }
		for _, g := range group.hosts {
			memory.ours, memory.baseline = append(memory.ours, megabytes(b, g.daemon.Pid(), "Pss")), append(memory.baseline, megabytes(b, g.pluto(), "Pss"))
			cpu.ours, cpu.baseline = append(cpu.ours, share(g.daemon.Pid())), append(cpu.baseline, share(g.pluto()))
			g.wantNoRestart()
		}
		memory.report(b, group.version.Name)
		cpu.report(b, group.version.Name)
	}
}

// BenchmarkNativeReplayGrowth follows a recovery of real pluto, from the kill until it has converged.
func BenchmarkNativeReplayGrowth(b *testing.B) {
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		loaded := func(n int) *gateway {
			g := alone(b, v)
			g.renew()
			g.timed(declarations(n))
			g.daemon.Stop(syscall.SIGKILL)
			return g
		}
		measure := func(g *gateway, n int, ready, cpu, peak *samples) {
			g.renew()
			pid := g.daemon.Pid()
			resetPeak(b, pid)
			before := cpuTime(b, pid)
			ready.add(g.timeCrash())
			cpu.add(cpuTime(b, pid) - before)
			*peak = append(*peak, megabytes(b, pid, "VmHWM"))
			g.wantConnections(n)
			g.daemon.Stop(syscall.SIGKILL) // or its polls would run beside the other's recovery
		}
		ready, cpu, peak := growth("replay: time to ready", " ms"), growth("replay: the supervisor's CPU time", " ms"), growth("replay: the supervisor's peak RSS", " MB")
		ready.target = 0 // nearly all of it is pluto's own CPU time
		small, large := loaded(growthFrom), loaded(growthTo)
		// In turn, so that a change in the machine's speed hits both alike.
		for range rounds {
			measure(small, growthFrom, &ready.baseline, &cpu.baseline, &peak.baseline)
			measure(large, growthTo, &ready.ours, &cpu.ours, &peak.ours)
		}
		for _, f := range []figure{ready, cpu, peak} {
			f.report(b, v.Name)
		}
	})
}

// BenchmarkNativeChangedFiles times the watches, beside the command by which an operator would do the same.
func BenchmarkNativeChangedFiles(b *testing.B) {
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		g := alone(b, v)
		g.mountSecret()
		g.renew()
		until := func(change string, done func() bool) time.Duration {
			began := time.Now()
			for g.Shell(change); !done(); time.Sleep(time.Millisecond) {
				if time.Since(began) > time.Minute {
					b.Fatalf("nothing came of %q", change)
				}
			}
			return time.Since(began)
		}
		// Pluto's lines come a little late, so the load of the last restart could pass for a reread. Only one after our own line counts.
		hasReread := func(round int) bool {
			parts := strings.Split(g.daemon.Output(), secretsChanged)
			return len(parts) > round+1 && strings.Contains(parts[round+1], `loading secrets from "/etc/our keys/psk"`)
		}
		secret := figure{measure: "a swapped Secret reaches pluto", unit: " ms", against: "`whack --rereadsecrets`", target: 500, absolute: true}
		socket := figure{measure: "a removed `pluto.ctl` is back", unit: " ms", against: "`restart`", target: 1000, absolute: true}
		for round := range 3 * rounds {
			secret.ours.add(until("set "+[]string{"..new", "..old"}[round%2]+"; "+swapSecret, func() bool { return hasReread(round) }))
			secret.baseline.add(g.timed(whackPath + " --rereadsecrets"))
			socket.ours.add(until("rm "+gatePath, func() bool { return g.Exists(gatePath) }))
			socket.baseline.add(g.timed("pluto-supervisor restart"))
			g.await("converged")
		}
		secret.report(b, v.Name)
		socket.report(b, v.Name)
	})
}

// routedSections is a gateway whose config has that many sections with auto=route.
func routedSections(b *testing.B, v lab.System, n int) *gateway {
	p := newPair(b, v)
	var config strings.Builder
	for i := range n {
		remote := netip.AddrFrom4([4]byte{10, 2 + byte(i>>12), byte(i >> 4), byte(i << 4)})
		config.WriteString(p.section(fmt.Sprint("c", i), p.subnets(i%1000, fmt.Sprintf("rightsubnet=%v/28", remote), "auto=route", "leftupdown=%disabled")...))
	}
	p.a.Write(configPath, config.String())
	return p.a
}

// BenchmarkNativeRoutedGrowth follows a recovery whose connections all have traps and guards in the kernel.
func BenchmarkNativeRoutedGrowth(b *testing.B) {
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		small, large := routedSections(b, v, 1000), routedSections(b, v, 5000)
		var smallCPU, smallPlutos, largeCPU, largePlutos samples
		measure := func(g *gateway, ours, plutos *samples) {
			g.supervise()
			g.awaitRest()
			g.crashCountingCPU(ours, plutos)
			g.daemon.Stop(syscall.SIGKILL) // or its polls would run beside the other's recovery
		}
		for range rounds {
			measure(small, &smallCPU, &smallPlutos)
			measure(large, &largeCPU, &largePlutos)
		}
		const of = "CPU for a crash, "
		figure{measure: of + "1,000 routed sections", unit: " ms", ours: smallCPU, against: "its pluto's", baseline: smallPlutos, target: 1.0 / 3}.report(b, v.Name)
		figure{measure: of + "5,000 routed sections", unit: " ms", ours: largeCPU, against: "at 1,000", baseline: smallCPU, target: 6}.report(b, v.Name)
	})
}
