package test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios edit a connection whose peer can't be called.

// A road warrior can't be called, and would stay on its old SAs until they end. It calls again at once, which may be while
// another tunnel of the same edit is handed over in silence.
func TestARoadWarriorIsToldOfAnEdit(t *testing.T) {
	longOnly(t)
	t.Parallel()
	for name, changed := range map[string][]string{"alone": {"c"}, "beside a handover": {"c", "site"}} {
		t.Run(name, func(t *testing.T) {
			eachVersion(t, func(t *testing.T, v lab.System) {
				p := newPair(t, v)
				leased := p.configureAddressPool()
				pool, site := p.a.Read(configPath), p.apart("site", 1)
				p.a.Write(configPath, pool+site)
				p.b.Write(configPath, p.b.Read(configPath)+site)
				p.a.supervise()
				p.b.stock()
				p.a.awaitState("c", status.Up)
				oldSPIs := p.a.Kernel().SPIs()
				p.a.whack("--name", "site", "--initiate")
				flow := p.flow(1)
				p.a.settled()
				old := p.a.childSAs("c")

				const longer = "\tsalifetime=2h\n"
				if slices.Contains(changed, "site") {
					site += longer
				}
				p.a.Write(configPath, pool+longer+site)
				p.a.reload(edit{Changed: changed})
				p.a.awaitCallAgain("c", old)
				p.a.awaitKernel("its new SAs alone, beside the site's", func(k lab.Kernel) bool {
					return len(k.SAs) == 4 && k.Matching(oldSPIs[0]).Empty()
				})
				p.Flow(p.a.Client(0), p.b.At(leased), rate).Begin()
				survived(t, flow)
			})
		})
	}
}

// Pluto takes calls until it is killed. One that reached the old definition would be cut off, or leave its caller with SAs that no pluto has.
func TestARoadWarriorIsToldOfAnEditThatRestartsPluto(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		leased := p.configureAddressPool()
		pool := p.a.Read(configPath)
		// These peers are told next, which gives the road warrior the time to call. They are absent, and pluto is calling them.
		var removed []string
		var sites strings.Builder
		for i := 100; i < 160; i++ {
			name := fmt.Sprint("site", i)
			removed = append(removed, name)
			sites.WriteString(p.apart(name, i, fmt.Sprint("right=192.0.2.", i), "ike=aes_gcm256-sha2;dh19", "auto=start"))
		}
		p.a.Write(configPath, pool+sites.String())
		p.a.supervise()
		p.b.stock()
		p.a.awaitState("c", status.Up)
		lab.Eventually(t, func() error {
			if calls := strings.Count(p.a.whack("--showstates"), "sent IKE_SA_INIT request"); calls < len(removed) {
				return fmt.Errorf("pluto calls %d peers", calls)
			}
			return nil
		})
		old := p.a.childSAs("c")

		p.a.Write(configPath, pool+"\tsalifetime=2h\n")
		p.a.setup("nhelpers=1")
		wantText(t, p.a.reload(edit{Changed: []string{"c"}, Removed: removed}).Restart, `"config setup" has changed`)
		p.a.awaitCallAgain("c", old)
		p.Flow(p.a.Client(0), p.b.At(leased), rate).Begin()
	})
}

// awaitCallAgain waits for new SAs for less than the minute that a peer takes to give up an exchange which was cut off.
func (g *gateway) awaitCallAgain(name string, old []string) {
	g.t.Helper()
	lab.Within(g.t, 45*time.Second, func() error {
		if now := g.childSAs(name); len(now) != 2 || slices.Contains(old, now[0]) {
			return fmt.Errorf("had the SAs %v, and have %v", old, now)
		}
		return nil
	})
}
