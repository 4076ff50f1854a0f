package test

import (
	"flag"
	"fmt"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/test/lab"
)

var zn = flag.Int("zn", 100, "")

func (p pair) zzwatch(limit time.Duration) {
	began := time.Now()
	for time.Since(began) < limit {
		time.Sleep(3 * time.Second)
		s, err := p.a.tryStatus()
		m := map[health.ConnectionState]int{}
		for _, c := range s.Connections {
			m[c.State]++
		}
		cpu := ""
		for _, x := range []struct{ g *gateway; n string }{{p.a, "pluto"}, {p.a, "pluto-superviso"}, {p.a, "systemd-journal"}, {p.b, "pluto"}} {
			for _, pid := range x.g.Pids(x.n) {
				cpu += fmt.Sprint(" ", x.n, "=", cpuTime(p.t, pid).Round(100*time.Millisecond))
				break
			}
		}
		fmt.Println(time.Since(began).Round(time.Second), err, s.State, s.Restarts, m, s.BridgedSAs, s.Converged, len(s.Unclaimed), s.Problems, cpu)
		if s.Converged.OK && s.BridgedSAs == 0 {
			return
		}
	}
	p.t.Fatal("no convergence")
}

func TestZZMany(t *testing.T) {
	for _, v := range lab.Versions {
		t.Run(v.Name, func(t *testing.T) {
			p := newPair(t, v)
			zzprof(t)
			p.manyTunnels(*zn)
			p.b.stock()
			p.a.launch()
			p.zzwatch(200 * time.Second)
			var flows []*lab.Flow
			for i := range 10 {
				at := (2*i+1)**zn/2/10 - i%2
				flows = append(flows, p.Flow(p.a.Client(at), p.b.Client(at), 20).Begin())
			}
			p.a.strike(syscall.SIGKILL)
			p.zzwatch(time.Duration(*zn/5+40) * time.Second)
			for _, f := range flows {
				fmt.Println(f.Measure())
			}
		})
	}
}
