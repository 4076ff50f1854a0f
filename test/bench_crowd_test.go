package test

import (
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/test/lab"
)

// BenchmarkNativeSlowReaders has clients ask for the status of 10,000 connections, and take none of it.
func BenchmarkNativeSlowReaders(b *testing.B) {
	const readers, stall = 60, 3 * time.Second
	g := alone(b, lab.V5)
	g.renew()
	g.timed(declarations(growthTo))
	g.await("converged")
	pid := g.daemon.Pid()
	peak := func(n int) float64 {
		g.restingUsage()
		time.Sleep(time.Second) // for the freed pages to go
		resetPeak(b, pid)
		for range n {
			conn, err := net.Dial("unix", g.api().Dir.API())
			lab.Must(b, err)
			defer conn.Close()
			fmt.Fprint(conn, "GET /status HTTP/1.0\r\n\r\n")
			_, err = conn.Read(make([]byte, 1))
			lab.Must(b, err)
		}
		time.Sleep(stall)
		return megabytes(b, pid, "VmHWM")
	}
	f := figure{measure: "peak RSS with 60 slow readers of `/status`, 10,000 connections", unit: " MB", against: "with none", target: 1.2}
	for range rounds {
		f.baseline, f.ours = append(f.baseline, peak(0)), append(f.ours, peak(readers))
	}
	f.report(b, lab.V5.Name)
}

// foreignPolicy is the rest of an "ip xfrm policy" command for the nth policy of some network plug-in's.
func foreignPolicy(n int) string {
	return fmt.Sprintf("src 172.20.%d.%d/32 dst 172.21.%[1]d.%[2]d/32 dir out", n>>8, n&255)
}

// churn has a process delete and add foreign policies, 100 changes a second, until stop is called.
func (g *gateway) churn() (stop func()) {
	g.Shell("rm -f /run/churn; mkfifo /run/churn")
	ip := g.Start("ip", "-batch", "/run/churn")
	commands, err := os.OpenFile(g.Path("/run/churn"), os.O_WRONLY, 0)
	lab.Must(g.t, err)
	done := make(chan struct{})
	go func() {
		defer commands.Close()
		for n, tick := 0, time.Tick(20*time.Millisecond); ; n++ {
			select {
			case <-done:
				return
			case <-tick:
				fmt.Fprintf(commands, "xfrm policy delete %s\nxfrm policy add %[1]s action block\n", foreignPolicy(n%1000))
			}
		}
	}()
	return func() {
		close(done)
		if r := ip.Wait(); r.Code != 0 {
			g.t.Fatalf("the churn has failed: %v", r)
		}
	}
}

// BenchmarkNativeForeignChurn times a guard from the route of its connection. A trap gets it as a tunnel does, and needs no ESP.
func BenchmarkNativeForeignChurn(b *testing.B) {
	// The watch takes in one of the supervisor's readings of the kernel, at least.
	const foreign, watch = 50_000, 51 * time.Second
	crowded, empty := alone(b, lab.V5), alone(b, lab.V5)
	var script strings.Builder
	for n := range foreign {
		fmt.Fprintf(&script, "xfrm policy add %s action block\n", foreignPolicy(n))
	}
	crowded.Write("/run/policies", script.String())
	crowded.Run("ip", "-batch", "/run/policies")
	crowded.renew()
	empty.renew()
	timeGuard := func(g *gateway, round int) time.Duration {
		monitor := g.Start("ip", "xfrm", "monitor", "policy")
		defer monitor.Stop(syscall.SIGKILL)
		name, subnet := fmt.Sprint("c", round), fmt.Sprintf("10.2.%d.0/24", round)
		time.Sleep(time.Second) // for the monitor to listen
		g.whack("--name", name, "--psk", "--encrypt", "--host", "192.0.2.1", "--client", "10.1.0.0/24", "--to", "--host", "192.0.2.2", "--client", subnet)
		g.whack("--name", name, "--route")
		began := time.Now()
		for !strings.Contains(monitor.Output(), guardPriority) {
			if time.Sleep(5 * time.Millisecond); time.Since(began) > time.Minute {
				b.Fatal("no guard has come")
			}
		}
		return time.Since(began)
	}
	share := func(g *gateway) func() float64 {
		before, began := cpuTime(b, g.daemon.Pid()), time.Now()
		return func() float64 {
			return 100 * (cpuTime(b, g.daemon.Pid()) - before).Seconds() / time.Since(began).Seconds()
		}
	}
	guard := figure{measure: "a new guard beside 50,000 foreign policies that churn", unit: " ms", against: "without them", target: 1000, absolute: true}
	cpu := figure{measure: "CPU beside those policies", unit: "%", against: "without them", target: 2, absolute: true}
	defer crowded.churn()()
	for round := range rounds {
		guard.ours.add(timeGuard(crowded, round))
		guard.baseline.add(timeGuard(empty, round))
	}
	time.Sleep(10 * time.Second) // until what those have caused is over
	for range longRounds {
		ours, baseline := share(crowded), share(empty)
		time.Sleep(watch)
		cpu.ours, cpu.baseline = append(cpu.ours, ours()), append(cpu.baseline, baseline())
	}
	guard.report(b, lab.V5.Name)
	cpu.report(b, lab.V5.Name)
}
