package test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// timeEdit changes the last connection of manyConnections, and returns how long the verb takes to apply that.
func (g *gateway) timeEdit(verb string, n int) time.Duration {
	g.t.Helper()
	const path, setting = "/etc/ipsec.d/many.conf", "\tsalifetime="
	config, _, _ := strings.Cut(g.Read(path), setting)
	seconds := 3600 + time.Now().UnixMilli()%10000
	g.await("converged")
	g.Write(path, fmt.Sprint(config, setting, seconds, "\n"))
	took := g.timed("pluto-supervisor " + verb)
	wantText(g.t, g.whack("--status"), fmt.Sprintf(`"c%d":   ike_life: 28800s; ipsec_life: %ds`, n-1, seconds))
	return took
}

func BenchmarkNativeReload(b *testing.B) {
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		loaded := func(n int) *gateway {
			g := alone(b, v)
			g.manyConnections("c", n)
			g.supervise()
			return g
		}
		small, large := loaded(growthFrom), loaded(growthTo)
		one := figure{measure: "`reload` of one connection in 1,000", unit: " ms", against: "`restart`", target: 0.5}
		grown := growth("`reload` of one connection", " ms")
		parser := growth("`addconn --checkconfig` alone", " ms")
		parser.target = 0
		for range rounds {
			const check = addconnPath + " --config /etc/ipsec.conf --checkconfig"
			parser.baseline.add(small.timed(check))
			parser.ours.add(large.timed(check))
			one.baseline.add(small.timeEdit("restart", growthFrom))
			one.ours.add(small.timeEdit("reload", growthFrom))
			grown.ours.add(large.timeEdit("reload", growthTo))
		}
		grown.baseline = one.ours
		large.wantNoRestart()
		one.report(b, v.Name)
		grown.report(b, v.Name)
		parser.report(b, v.Name)
	})
}

// BenchmarkGuestReload compares what a changed tunnel loses with a rekey, in turn, under the flow of BenchmarkGuestOneTunnel.
func BenchmarkGuestReload(b *testing.B) {
	const rate = 1000
	// Either gap varies fivefold from round to round, so fewer rounds can't tell which is the longer.
	const rounds = 31
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		p := newPair(b, v)
		p.a.useStockUpdown()
		p.configure("start", p.subnets(0)...).start().a.awaitRest()
		config, flow := p.a.Read(configPath), p.Flow(p.a.Client(0), p.b.Client(0), rate)
		var reload, rekey trial
		for round := range rounds {
			flow.Begin()
			p.a.Write(configPath, fmt.Sprintf("%s\tsalifetime=%d\n", config, 20000+round))
			result, err := p.a.api().Reload(b.Context(), status.ReloadOptions{})
			if err != nil || len(result.Changed) != 1 {
				b.Fatalf("have %+v, %v", result, err)
			}
			time.Sleep(2 * time.Second) // the handover, during which nothing is to poll
			p.a.awaitRest()
			reload.add(flow.Measure())

			flow.Begin()
			p.a.rekey()
			rekey.add(flow.Measure())
		}
		b.Logf("the reloads together: %+v; the rekeys: %+v", reload.total, rekey.total)
		if reload.total.Cleartext > 0 {
			b.Errorf("%d datagrams leaked", reload.total.Cleartext)
		}
		figure{measure: "dark time, a reload that changes the tunnel", unit: " ms", ours: reload.dark, against: "a rekey", baseline: rekey.dark, target: 1}.report(b, v.Name)
	})
}
