package test

import (
	"fmt"
	"net/http"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/test/lab"
)

func (g *gateway) awaitTraffic(name string, traffic status.Traffic, leaking bool) {
	g.t.Helper()
	g.awaitStatus(fmt.Sprintf("%q %s, leaking: %v", name, traffic, leaking), func(s status.Status) bool {
		return connection(s, name).Traffic == traffic && connection(s, name).Leaking == leaking
	})
}

func TestTrafficIsWhatThePoliciesDo(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const address = "127.0.0.1:9642"
		p := newPair(t, v)
		shunt := func(name string, i int, kind string) string {
			return p.section(name, p.subnets(i, "type="+kind, "authby=never", "leftid=", "rightid=", "auto=route")...)
		}
		p.a.Write(configPath, p.section("loaded", p.subnets(0)...)+p.section("trapped", p.subnets(1, "auto=route")...)+shunt("passed", 2, "passthrough")+shunt("dropped", 3, "drop"))
		p.a.supervise("--listen", address)
		for range 2 {
			p.a.awaitTraffic("loaded", status.Cleartext, false)
			p.a.awaitTraffic("trapped", status.Blocked, false)
			p.a.awaitTraffic("passed", status.Passthrough, false)
			p.a.awaitTraffic("dropped", status.Blocked, false)
			p.a.crash()
		}
		p.a.await("converged")
		c := connection(p.a.status(), "trapped")
		if c.Peers != "192.0.2.2" || c.Local != "192.0.2.1" || string(c.Selectors) != fmt.Sprint(p.a.Subnet(1), " to ", p.b.Subnet(1)) {
			t.Errorf("have %+v", c)
		}
		_, public := p.a.request(address, http.MethodGet, "/status")
		wantNoText(t, public, "192.0.2.")

		p.a.Run("ip", "xfrm", "policy", "add", "src", "10.0.0.0/8", "dst", "10.0.0.0/8", "dir", "out", "priority", "5", "action", "allow")
		p.a.awaitTraffic("trapped", status.Passthrough, true)
		wantText(t, p.a.metrics(), `connection_leaking{connection="trapped"} 1`, `connection_leaking{connection="passed"} 0`)
		_, rows, _ := strings.Cut(p.a.Run("pluto-supervisor", "status"), "DETAIL\n")
		if first, _, _ := strings.Cut(rows, "\n"); !strings.HasPrefix(first, "trapped") || !strings.Contains(first, "PASSTHROUGH") {
			t.Errorf("the first row is %q", first)
		}
		wantFailure(t, p.a.Try("pluto-supervisor", "status", "none"), `there is no connection "none"`)
	})
}

func TestATunnelsStory(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("start", p.subnets(0)...).start()
		flow := p.flow(0)
		p.a.awaitTraffic("c", status.Protected, false)
		p.survivesCrash(flow)
		p.a.awaitLog(p.a.daemon, "tunnel handed over to new SAs: connection=c peer=192.0.2.2")
		wantText(t, p.a.daemon.Output(), "tunnel up: connection=c", "tunnel bridged", "converged: all that should be up is up")
		wantNoText(t, p.a.daemon.Output(), "tunnel down", "testing AES")
		up := connection(p.a.status(), "c")

		// The old SAs work, and no new ones can be had.
		wrongKey(p)
		p.b.whack("--rereadsecrets")
		p.a.crash()
		crashed := time.Now()
		p.a.awaitReason("c", whack.Authentication)
		c := connection(p.a.awaitStatus("a packet on the bridge", func(s status.Status) bool { return connection(s, "c").LastReceived.After(crashed) }), "c")
		if c.State != status.Bridged || c.Traffic != status.Protected || !c.Up || !c.UpChanged.Equal(up.UpChanged) || !c.StateSince.After(up.StateSince) {
			t.Errorf("have %+v; before, %+v", c, up)
		}
		t.Log(p.a.Run("grep", "-v", " pluto: ", "/run/pluto/state/log") + p.a.Run("pluto-supervisor", "status") + p.a.Run("pluto-supervisor", "status", "c"))

		p.b.Run("ip", "xfrm", "state", "flush")
		p.a.awaitLog(p.a.daemon, "[WARN]  bridged tunnel sends and hears nothing: connection=c")
		wantText(t, p.a.Run("pluto-supervisor", "status"), "sends, and has heard nothing for", "authentication failed")
		wantText(t, p.a.metrics(), `connection_up{connection="c"} 0`, `connection_wanted{connection="c"} 1`)
		flow.Pause(true)
		p.a.whack("--name", "c", "--terminate")
		p.a.awaitLog(p.a.daemon, "tunnel down: connection=c")
	})
}

func TestEvidenceOutlivesTheSupervisor(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.supervise()
		cable{}.add(g, p.b)
		g.whack("--trafficstatus")
		g.await("converged")
		g.strike(syscall.SIGSEGV)
		g.awaitFile("/run/pluto/state/recoveries")
		for _, sig := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
			g.daemon.Stop(sig)
			g.supervise()
			crash := g.status().Recoveries[0]
			requests := strings.Join(crash.Evidence.Requests, "\n")
			if crash.Cause != status.CauseCrash || strings.Count(requests, "status") != 1 || strings.Contains(requests, "showstates") {
				t.Fatalf("have %+v with %+v", crash, crash.Evidence)
			}
			wantText(t, requests, `add "`+cable{}.name(), "trafficstatus")
			wantText(t, strings.Join(crash.Evidence.Log, "\n"), "added ")
		}
	})
}

func TestDebuggingIsLoggedOnlyIfAskedFor(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const debugging = "[DEBUG] pluto: |"
		p := newPair(t, v)
		p.configure("start", p.subnets(0)...).a.supervise()
		g := p.a
		g.awaitLog(g.daemon, "sent IKE_SA_INIT request")
		if log := g.daemon.Output(); strings.Count(log, "\n") > 40 || strings.Contains(log, debugging) {
			t.Errorf("a start has logged\n%s", log)
		}
		g.whack("--debug", "base")
		g.awaitLog(g.daemon, debugging)
		g.whack("--shutdown")
		g.daemon.Wait()
		g.setup("plutodebug=base")
		g.supervise()
		g.awaitLog(g.daemon, debugging)
		g.whack("--shutdown")
		wantNoText(t, g.Read("/run/pluto/state/log"), "DEBUG")
	})
}

func TestALeakShowsWithoutAPlutoAndItsRemedyWorks(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.section("c", p.subnets(0)...))
		p.a.supervise()
		p.a.whack("--name", "c", "--initiate", "--asynchronous")
		p.a.awaitTraffic("c", status.Cleartext, true)

		mend := p.a.keepPlutoFromStarting()
		p.a.strike(syscall.SIGKILL)
		p.a.awaitStatus("no pluto", func(s status.Status) bool { return s.State == status.Backoff })
		p.a.awaitTraffic("c", status.Cleartext, true)
		mend()
		p.a.await("ready")

		wantText(t, p.a.Run("pluto-supervisor", "status", "c"), "give it auto=ondemand or auto=start")
		p.a.Write(configPath, p.section("c", p.subnets(0, "auto=start")...))
		p.a.reload(edit{Changed: []string{"c"}})
		p.a.awaitTraffic("c", status.Blocked, false)
	})
}

// Pluto looks the name up again by itself, once a minute. Here it is told to, behind the gate.
func TestAPeerShowsOnceItsNameResolves(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.section("c", p.subnets(0, "auto=start", "right=branch.example.test")...))
		p.a.supervise()
		p.a.awaitReason("c", "name_not_resolved")
		p.a.Shell("echo 192.0.2.98 branch.example.test >>/etc/hosts")
		p.a.whack("--ctlsocket", "/run/pluto/child/pluto.ctl", "--ddns")
		p.a.awaitStatus("the peer's address", func(s status.Status) bool {
			return connection(s, "c").Peers == "192.0.2.98" && connection(s, "c").Wanted
		})
	})
}

func TestAnUnreadableSecretIsAProblemUntilItIsMended(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.supervise()
		g.Write(secretsPath, "@c @d : PSK unquoted\n")
		shown := g.awaitStatus("a problem", func(s status.Status) bool { return len(s.Problems) > 0 })
		if have := shown.Problems[0]; have.Code != status.ProblemSecrets || !strings.Contains(have.Message, secretsPath+":1") || strings.Contains(have.Message, "unquoted") {
			t.Errorf("have %+v", have)
		}
		g.Write(secretsPath, sharedKey)
		g.awaitStatus("no problem", func(s status.Status) bool { return len(s.Problems) == 0 })
	})
}
