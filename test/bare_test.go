package test

import (
	"fmt"
	"strings"
	"testing"

	"pluto-supervisor/test/lab"
)

// A runner starts a gateway's pluto: bare, or under the supervisor.
type runner struct{ supervised bool }

// besideBare runs the same steps, with the same expectations, on bare and on supervised pluto. The first shows what is right.
func besideBare(t *testing.T, scenario func(t *testing.T, r runner)) {
	t.Helper()
	for name, r := range map[string]runner{"bare": {}, "supervised": {supervised: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			scenario(t, r)
		})
	}
}

// start returns once the config is loaded. The flags are the supervisor's.
func (r runner) start(g *gateway, flags ...string) {
	g.t.Helper()
	if r.supervised {
		g.supervise(flags...)
		return
	}
	g.stock()
	lab.Eventually(g.t, func() error {
		if strings.Contains(g.whack("--processstatus"), "addconn") {
			return fmt.Errorf("%s: addconn is still loading", g.Name)
		}
		return nil
	})
}

// wantSamePluto checks that the pluto with that pid is still the gateway's.
func (g *gateway) wantSamePluto(pid int) {
	g.t.Helper()
	if now := g.pluto(); now != pid {
		g.t.Errorf("pluto %d was replaced by %d", pid, now)
	}
}
