package test

import (
	"fmt"
	"strings"
	"testing"
	"time"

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
