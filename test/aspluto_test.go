package test

import (
	"strings"
	"syscall"
	"testing"

	"pluto-supervisor/test/lab"
)

// standInForPluto follows the docs' recipe.
func (g *gateway) standInForPluto() {
	g.t.Helper()
	g.Shell("dpkg-divert --local --rename " + plutoPath + "; ln -s " + lab.Files + "/pluto-supervisor " + plutoPath)
}

func TestInPlaceOfPluto(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		passed := []string{"--version", "--help", "--selftest", "--perpeerlog"}
		stock := map[string]lab.Result{}
		for _, option := range passed {
			stock[option] = g.Try(plutoPath, option)
		}
		g.standInForPluto()
		for _, option := range passed {
			have, want := g.Try(plutoPath, option), stock[option]
			if first, _, _ := strings.Cut(strings.TrimPrefix(want.Output, plutoPath), "\n"); have.Code != want.Code || !strings.Contains(have.Output, first) {
				t.Errorf("%s: have %v, want %v", option, have, want)
			}
		}

		// The pipe has to reach its end while the daemon lives on.
		if out := g.Run("bash", "-o", "pipefail", "-c", plutoPath+" --config /etc/ipsec.conf 2>&1 7>&1 | cat"); out != "" {
			t.Errorf("the start printed %q", out)
		}
		lab.Must(t, g.probe("ready"))
		g.Shell("kill $(cat /run/pluto/pluto.pid); while [ -e /run/pluto/pluto.pid ]; do sleep 0.1; done")

		g.daemon = g.Start(plutoPath, "--nofork", "--stderrlog")
		g.await("ready")
		if r := g.daemon.Stop(syscall.SIGTERM); r.Code != 0 || !strings.Contains(r.Output, "keep_tunnels=false") {
			t.Errorf("SIGTERM gave %d", r.Code)
		}
		g.breakConfig()
		wantFailure(t, g.Try(plutoPath, "--config", "/etc/ipsec.conf"), "nonsense")
	})
}
