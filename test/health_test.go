package test

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

func lastRecovery(t testing.TB, s status.Status) status.Recovery {
	t.Helper()
	if len(s.Recoveries) == 0 {
		t.Fatal("the status has no recovery")
	}
	return s.Recoveries[len(s.Recoveries)-1]
}

func (g *gateway) wantNoRestart() {
	g.t.Helper()
	g.wantRestarts(0)
}

func (g *gateway) wantRestarts(want int) {
	g.t.Helper()
	if status := g.status(); status.Restarts != want {
		g.t.Errorf("pluto was restarted %d times, not %d: %+v", status.Restarts, want, status.Recoveries)
	}
}

func TestFrozenPlutoIsReplaced(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		const timeout = 6 * time.Second
		p := newPair(t, v).start("--probe-timeout", timeout.String())
		flow := p.connect(cable{})
		before := p.a.settled()

		lab.Must(t, syscall.Kill(p.a.pluto(), syscall.SIGSTOP))
		frozen := time.Now()
		client := p.a.Start(whackPath, "--trafficstatus")
		p.a.awaitStatus("a restart", func(s status.Status) bool { return s.Restarts == 1 })
		p.a.handedOver(before)
		survived(t, flow)
		if r := client.Wait(); r.Code != 0 {
			t.Errorf("a request to the frozen pluto was not repeated: %v", r)
		}

		r := lastRecovery(t, p.a.status())
		if took := r.Time.Sub(frozen); r.Cause != status.CauseHang || took < timeout-time.Second || took > timeout+4*time.Second {
			t.Errorf("replaced after %v, for %q", took, r.Cause)
		}
		if r.ReadySeconds <= 0 || r.ConvergedSeconds < r.ReadySeconds || r.Evidence.ProcessState != "T" || r.Evidence.Wchan == "" {
			t.Errorf("have %+v with %+v", r, r.Evidence)
		}
		wantText(t, strings.Join(r.Evidence.Requests, "\n"), `add "`+cable{}.name())
		wantText(t, strings.Join(r.Evidence.Log, "\n"), "established Child SA")
		wantText(t, p.a.metrics(), `pluto_supervisor_restarts_total{cause="hang"} 1`)
	})
}

func TestRoutesAnswerWhilePlutoIsFrozen(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const address = "127.0.0.1:9642"
		g := alone(t, v)
		g.supervise("--probe-timeout", "1h", "--listen", address)
		g.crash()
		lab.Must(t, syscall.Kill(g.pluto(), syscall.SIGSTOP))
		g.Start(whackPath, "--trafficstatus")
		g.awaitStatus("pluto not ready", func(s status.Status) bool { return strings.Contains(s.Ready.Reason, "has not answered") })
		for _, where := range []string{"", address} {
			for path, want := range map[string]int{"/livez": http.StatusOK, "/readyz": http.StatusServiceUnavailable, "/status": http.StatusOK, "/metrics": http.StatusOK} {
				// Kubernetes waits a second. A busy guest may overrun that once, but a route that waits for pluto would every time.
				lab.Eventually(t, func() error {
					began := time.Now()
					if code, body := g.request(where, http.MethodGet, path); code != want {
						t.Fatalf("%s%s: %d %s", where, path, code, body)
					}
					if took := time.Since(began); took > time.Second {
						return fmt.Errorf("%s%s took %v", where, path, took)
					}
					return nil
				})
			}
		}

		_, private := g.request("", http.MethodGet, "/status")
		wantText(t, private, "evidence")
		_, public := g.request(address, http.MethodGet, "/status")
		wantNoText(t, public, "evidence")
		if code, _ := g.request(address, http.MethodPost, "/restart"); code != http.StatusNotFound {
			t.Errorf("POST /restart on TCP gave %d", code)
		}
		wantText(t, g.Run("stat", "-c", "%a %n", gatePath, "/run/pluto/supervisor.sock"), "700 "+gatePath, "700 /run/pluto/supervisor.sock")
	})
}

// The stand-in is busy and never answers. A twentieth of a core is all that it needs for that.
func TestSpinningPlutoIsReplacedAtTheHardCap(t *testing.T) {
	longOnly(t)
	t.Parallel()
	g := alone(t, lab.V5)
	g.supervise(g.wrapPluto("if [ -e /run/spin ]; then rm /run/spin; renice 19 $$; while :; do :; done; fi")...)
	g.Write("/run/spin", "")
	began := g.strike(syscall.SIGKILL)
	// The limit comes only now: under it, the checks before a start take minutes of the time that is meant for the spinning.
	lab.Eventually(t, func() error {
		if g.Exists("/run/spin") {
			return errors.New("the stand-in has yet to start")
		}
		return nil
	})
	// The supervisor shares this twentieth, and doesn't count the time that it waits for the CPU against pluto. So it goes first, and is seldom asked.
	g.LimitCPU(5)
	var status status.Status
	lab.Within(t, 2*pluto.SilenceLimit, func() error {
		if status = g.status(); status.Restarts < 2 {
			time.Sleep(10 * time.Second)
			return fmt.Errorf("not replaced: %v", status.Ready)
		}
		return nil
	})
	g.LimitCPU(200)
	if r := lastRecovery(t, status); r.Time.Sub(began) < pluto.SilenceLimit-5*time.Second || !strings.Contains(r.Detail, "busy but answered nobody") {
		t.Errorf("replaced after %v: %s", r.Time.Sub(began), r.Detail)
	}
	g.await("ready")
}

func TestSlowPlutoIsNotRestarted(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start("--probe-timeout", "3s")
		flow := p.connect(cable{})
		p.a.addWithUpdown("slow", 101, "#!/bin/sh\ncase $PLUTO_VERB in route-*) sleep 15 ;; esac\n")
		began := time.Now()
		if p.a.whack("--name", "slow", "--route"); time.Since(began) < 15*time.Second {
			t.Fatal("the script did not run")
		}
		p.a.wantNoRestart()

		p.a.LimitCPU(10)
		p.a.Start("sh", "-c", "for i in 1 2 3 4 5 6; do while :; do :; done & done; wait")
		// The supervisor is as starved as pluto, so it gets longer to answer than a probe would give it.
		lab.Throughout(t, 12*time.Second, func() error {
			if code, body := p.a.request("", http.MethodGet, "/livez"); code != http.StatusOK {
				return fmt.Errorf("not live: %s", body)
			}
			return nil
		})
		p.a.wantNoRestart()
		survived(t, flow)
	})
}

// wedge provokes the initiate that never returns, of c2 on a, and returns its client.
func wedge(t *testing.T, p pair) *lab.Process {
	t.Helper()
	lift := p.b.dropIKE("")
	client := p.a.Start(whackPath, "--asynchronous", "--initiate", "--name", cable{subnet: 2}.name())
	p.a.awaitLog(p.a.daemon, "sent CREATE_CHILD_SA request")
	p.b.Start(whackPath, "--asynchronous", "--initiate", "--name", cable{subnet: 3}.name())
	p.a.awaitLog(p.a.daemon, fmt.Sprint("IPsec tunnel [", p.a.Subnet(3).Addr()))
	lift()
	return client
}

func TestWedgedInitiateIsReleasedAndCured(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.V4).start()
	c1, c2 := cable{subnet: 1, extra: []string{"--pfs"}}, cable{subnet: 2, extra: []string{"--pfs"}}
	for _, c := range []cable{c2, {subnet: 3, extra: c2.extra}} {
		c.add(p.a, p.b)
		c.add(p.b, p.a)
	}
	flow := p.connect(c1)
	p.a.settled()
	// The retransmissions to an absent peer must not pass for the timer of the wedged exchange.
	p.a.whack("--name", "absent", "--psk", "--encrypt", "--host", p.a.Addr.String(), "--to", "--host", "192.0.2.99")
	p.a.whack("--name", "absent", "--initiate", "--asynchronous")

	began := time.Now()
	if r := wedge(t, p).Wait(); r.Code != 0 || time.Since(began) > 10*time.Second {
		t.Errorf("after %v the client ended with %v", time.Since(began), r)
	}
	if c := p.a.awaitState(c2.name(), status.Stuck); c.Request != "initiate+asynchronous" || c.AgeSeconds < 3 {
		t.Errorf("have %+v", c)
	}
	wantText(t, p.a.whack("--showstates"), "RETRANSMIT")
	p.a.whack("--name", "absent", "--delete")
	wantText(t, p.a.Run("pluto-supervisor", "status"), "stuck", "initiate+asynchronous unanswered for")
	wantText(t, p.a.Run("pluto-supervisor", "doctor"), "nhelpers=0")
	lab.Within(t, time.Until(began.Add(2*time.Minute)), func() error { return p.a.probe("converged") })
	if shown := p.a.status(); shown.Restarts != 1 || lastRecovery(t, shown).Cause != status.CauseStuck {
		t.Errorf("have %v", shown.Recoveries)
	}
	p.flow(2)
	survived(t, flow)
}

// The initiate goes to an IKE SA that the peer no longer has. No traffic comes to spring the trap.
func TestInitiateOutlivesADeadIKESA(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start()
		first := cable{subnet: 0, extra: []string{"--retransmit-timeout", "8"}}
		second := cable{subnet: 1, extra: first.extra}
		p.connect(first).Pause(true)
		p.b.daemon.Stop(syscall.SIGKILL)
		p.b.stock()
		first.add(p.b, p.a)
		second.add(p.b, p.a)
		second.declare(p.a, p.b)
		p.a.awaitState(second.name(), status.Up)
		wantText(t, p.a.daemon.Output(), "timeout exceeded")
		p.a.await("converged")
		p.flow(1)
		p.a.wantNoRestart()
	})
}

func TestAbsentPeerCausesNoRestart(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		// Short timers put several rounds of giving up and trying again into the outage.
		p.configure("start", p.subnets(0, "dpddelay=2", "dpdaction=restart", "retransmit-timeout=4")...).start().a.await("converged")
		flow := p.flow(0)
		p.b.daemon.Stop(syscall.SIGKILL)
		p.b.Shell("ip xfrm state flush")
		p.a.awaitStatus("the tunnel down", func(s status.Status) bool { return connection(s, "c").State != status.Up })
		flow.Pause(true)
		lab.Throughout(t, sized(30*time.Second, 4*time.Minute), func() error {
			if s := p.a.status(); !s.Live.OK || !s.Ready.OK || s.Converged.OK || s.Restarts > 0 || connection(s, "c").State == status.Stuck {
				return fmt.Errorf("have %+v", s)
			}
			return nil
		})
		p.b.stock()
		lab.Within(t, 6*time.Minute, func() error { return p.a.probe("converged") })
		flow.Pause(false)
		flow.Begin()
		p.a.wantNoRestart()
	})
}

func TestPoisonousConnectionIsSetAside(t *testing.T) {
	longOnly(t)
	const pluto = `p=$PPID; until [ "$(cat /proc/$p/comm)" = pluto ]; do p=$(cut -d' ' -f4 /proc/$p/stat); done`
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		for name, poison := range map[string]struct{ verb, signal string }{
			"kills when routed": {"route", "KILL"}, "hangs when routed": {"route", "STOP"}, "crashes when up": {"up", "SEGV"},
		} {
			t.Run(name, func(t *testing.T) {
				p := newPair(t, v).start("--probe-timeout", "2s")
				p.a.Write("/etc/poison", fmt.Sprintf("#!/bin/sh\ncase $PLUTO_VERB in %s-*) if [ -e /run/armed ]; then %s; kill -%s $p; fi ;; esac\n", poison.verb, pluto, poison.signal))
				bad := cable{subnet: 0, extra: []string{"--updown", "/etc/poison"}}
				cable{}.add(p.b, p.a)
				bad.declare(p.a, p.b)
				flow := p.connect(cable{subnet: 1})

				p.a.Write("/run/armed", "")
				p.a.strike(syscall.SIGKILL)
				p.a.awaitStatus("the one set aside and the other up", func(s status.Status) bool {
					return strings.Contains(connection(s, bad.name()).Detail, "set aside") && connection(s, cable{subnet: 1}.name()).State == status.Up
				})
				sealed(t, flow)
				flow.Begin()

				p.a.Remove("/run/armed")
				p.a.Run("pluto-supervisor", "restart")
				p.a.awaitState(bad.name(), status.Up)
			})
		}
	})
}

func TestDriftAndMetrics(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start("--no-repair")
		p.connect(cable{})
		p.a.crash()
		p.a.awaitRest() // ip fails if an old SA goes between its listing and its delete
		p.a.Run("ip", "xfrm", "state", "deleteall", "dst", p.a.Addr.String())
		p.a.Run("ip", "xfrm", "policy", "flush")
		shown := p.a.awaitStatus("two drifts", func(s status.Status) bool { return len(s.Drift) == 2 })
		if c := connection(shown, cable{}.name()); shown.Converged.OK || c.State == status.Fenced || c.InBytes == 0 || c.OutBytes == 0 {
			t.Errorf("have %+v", shown)
		}
		wantText(t, p.a.Run("pluto-supervisor", "status"), "the kernel lacks esp.", "the kernel lacks the outbound policy")
		wantFailure(t, p.a.Try("pluto-supervisor", "probe", "converged", "--wait", "200ms"), "not converged")
		metrics := p.a.metrics()
		wantText(t, metrics, `drift{kind="sa"} 1`, `drift{kind="policy"} 1`, `state{state="running"} 1`, `restarts_total{cause="crash"} 1`,
			`request_duration_seconds_count{operation="add"} 1`, `recovery_duration_seconds_count{until="converged"} 1`)
		for _, counting := range []string{`xfrm_errors_total\{reason="XfrmInNoStates"\}`, `connection_bytes_total\{.*direction="in"\}`, `probe_duration_seconds_count`} {
			if !regexp.MustCompile(counting + " [1-9]").MatchString(metrics) {
				t.Errorf("%s counts nothing", counting)
			}
		}
		if v == lab.V5 {
			p.a.Write("/run/metrics", metrics)
			p.a.Shell("promtool check metrics </run/metrics")
		}

		// A flush is no fence: the next pluto brings it back.
		p.a.crash()
		p.a.await("converged")
		p.flow(0)
	})
}

func TestAlertRules(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	// Only this system has promtool.
	alone(t, lab.Debian5).Shell("cd " + lab.Files + "/packaging/prometheus; promtool test rules alerts_test.yml")
}

func TestDoctor(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.setup("nhelpers=0")
		healthy := g.Run("pluto-supervisor", "doctor")
		wantText(t, healthy, "version "+v.Name, "accepts ESP", "found nothing that flushes")
		wantNoText(t, healthy, "remedy")
		wantEmpty(t, g.Kernel())

		g.stock()
		g.breakConfig()
		wantFailure(t, g.Try("sh", "-c", "ulimit -n 200; exec setpriv --bounding-set -net_admin pluto-supervisor doctor --rundir /"+strings.Repeat("x", 100)),
			"missing NET_ADMIN", "nonsense", "too long", "limit of 200 descriptors", "remedy: raise it")
		wantText(t, g.Try("pluto-supervisor", "doctor").Output, fmt.Sprintf("pluto (pid %d) is an IKE daemon without a supervisor", g.daemon.Pid()))
	})
}
