package test

import (
	"fmt"
	"os/exec"
	"testing"

	"pluto-supervisor/internal/nss/nsstest"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios tell an operator's restart from the other occasions on which the supervisor replaces pluto.

// awaitReplacement waits until a pluto is ready that has replaced another for that cause, which has been counted once.
func (g *gateway) awaitReplacement(restarts int, cause status.Cause) {
	g.t.Helper()
	status := g.awaitStatus("a new pluto", func(s status.Status) bool { return s.Restarts == restarts && s.Ready.OK })
	if last := lastRecovery(g.t, status); last.Cause != cause {
		g.t.Errorf("want the cause %s, have %s: %s", cause, last.Cause, last.Detail)
	}
	wantText(g.t, g.metrics(), fmt.Sprintf(`restarts_total{cause=%q} 1`, cause))
}

// borrowOpenSSL gives the host the lab's own, with its libraries. The guest has none beside Libreswan 4.
func (g *gateway) borrowOpenSSL() {
	g.t.Helper()
	const script = `mkdir -p "$1"; cp -L /usr/bin/openssl $(ldd /usr/bin/openssl | grep -o '/[^ ]*') "$1"`
	if said, err := exec.CommandContext(g.t.Context(), "sh", "-ec", script, "sh", g.Path("/opt/openssl")).CombinedOutput(); err != nil {
		g.t.Fatalf("%v: %s", err, said)
	}
	g.Write("/usr/local/bin/openssl", "#!/bin/sh\nexec /opt/openssl/ld-linux*.so.2 --library-path /opt/openssl /opt/openssl/openssl \"$@\"\n")
}

func TestOnlyAnOperatorsRestartUndoesDeletesAndFences(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.borrowOpenSSL()
		ca := nsstest.Issue(t, nsstest.Request{Name: "ca", CA: true})
		renew := func() {
			own := nsstest.Issue(t, nsstest.Request{Name: "a", Issuer: ca})
			p.a.Write("/etc/tls/tls.key", own.Key)
			p.a.Write("/etc/tls/tls.crt", own.Cert)
		}
		p.a.Write("/etc/tls/ca.crt", ca.Cert)
		renew()
		p.a.Write(configPath, p.section("c", p.subnets(0, "auto=ondemand")...))
		p.a.supervise("--cert-dir", "/etc/tls")
		demoted := cable{subnet: 1}
		demoted.add(p.a, p.b)
		p.a.whack("--route", "--name", demoted.name())
		p.a.whack("--delete", "--name", "c")
		p.a.await("converged")
		p.a.Run("ip", "xfrm", "policy", "deleteall")
		p.a.awaitState(demoted.name(), status.Fenced)
		wantBothToStand := func() {
			t.Helper()
			p.a.await("converged")
			wantNoText(t, p.a.whack("--status"), `"c":`)
			if state := connection(p.a.status(), demoted.name()).State; state != status.Fenced {
				t.Fatalf("the fenced connection is %s", state)
			}
		}

		renew()
		p.a.awaitReplacement(1, "certificate")
		wantBothToStand()

		p.a.setup("uniqueids=no")
		p.a.reload(edit{})
		p.a.awaitReplacement(2, "reload")
		wantBothToStand()

		p.a.Run("pluto-supervisor", "restart")
		p.a.awaitReplacement(3, status.CauseOperator)
		p.a.awaitState("c", status.Routed)
		p.a.awaitState(demoted.name(), status.Routed)
	})
}

func TestAReloadOnTheBasicTierIsNoOperatorsRestart(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.supervise(p.a.spoilCalibration()...)
		p.a.Write(configPath, p.section("c", p.subnets(0)...))
		p.a.reload(edit{})
		p.a.awaitReplacement(1, "reload")
		p.a.awaitState("c", status.Loaded)
	})
}
