package test

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios are about the config in force: every pluto starts from it, whatever the disk has.

// superviseWithoutNamespaces is for a supervisor that can't rehearse, as in the chart's pod.
func (g *gateway) superviseWithoutNamespaces(flags ...string) {
	g.t.Helper()
	g.daemon = g.Start(append([]string{"setpriv", "--bounding-set", "-sys_admin", "pluto-supervisor", "run"}, flags...)...)
	g.await("ready")
}

func TestARecoveryNeverReadsTheFiles(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		first, second := p.apart("first", 0, "auto=ondemand"), p.apart("second", 1, "auto=ondemand")
		g.Write(configPath, first+second)
		g.supervise("--claim-timeout", "1s")
		before, listed := g.settled(), g.listing()

		for draft, pending := range map[string]string{first + second + "\tlefft=1\n": "lefft", first + "\tsalifetime=2h\n": "changed: first; removed: second"} {
			g.Write(configPath, draft)
			for _, end := range []func(){g.crash, func() { g.daemon.Stop(syscall.SIGKILL); g.supervise("--claim-timeout", "1s") }} {
				end()
				g.await("converged")
				g.awaitPending(pending)
				if diff := cmp.Diff(listed, g.listing()); diff != "" || len(g.Kernel().Policies) != len(before.Policies) {
					t.Fatalf("over %q, pluto is not back as it was:\n%s\n%v", draft, diff, g.Kernel())
				}
			}
		}

		// An orderly stop and a start do take the files.
		g.Write(configPath, first)
		g.daemon.Stop(syscall.SIGTERM)
		g.supervise()
		g.wantConnections(1)
	})
}

func TestAStartOnFilesThatDoNotPassRunsTheAppliedConfig(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		good := p.apart("c", 0, "auto=ondemand")
		flags := []string{"--state-dir", stateDir, "--watch-config"}
		g.Write(configPath, good)
		g.superviseInContainer(flags...)
		g.awaitFile(stateDir + "/config")
		wantNoText(t, g.Read(stateDir+"/config")+g.Shell("cat $(find /run/pluto -type f)"), "a key for the lab")

		for draft, message := range map[string]string{good + "\tlefft=1\n": "lefft", good + "\tesp=nonsense\n": configPath + ":1: conn c: "} {
			g.Write(configPath, draft)
			wantFailure(t, g.Try("pluto-supervisor", "restart"), "not restarting", message)
			g.killContainer()
			g.superviseInContainer(flags...)
			g.awaitTrap("c", p.b.Subnet(0))
			g.awaitPending(message)
			wantFailure(t, g.Try("pluto-supervisor", "probe", "converged"), "not converged")
		}
		g.Write(configPath, good+p.apart("d", 1))
		g.awaitState("d", status.Loaded)
		g.await("converged")
	})
}

func TestATypoFailsSystemctlAndAPlutoRunsAllTheSame(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		f := newForwarder(t, v)
		before := f.a.status().Pluto.Pid
		mend := f.a.breakConfig()
		wantFailure(t, f.a.Try("systemctl", "restart", "ipsec"))
		f.a.awaitStatus("the next pluto's tunnel", func(s status.Status) bool {
			return s.Pluto.Pid != before && connection(s, "c").State == status.Up && s.BridgedSAs == 0
		})
		f.a.awaitPending("broken.conf:2", "nonsense")
		survived(t, f.tunnelled)

		if *long {
			f.a.reboot()
			f.wantBack()
			f.a.awaitPending("nonsense")
		}
		mend()
		f.a.awaitNoProblem()
	})
}

// Such a pluto ignores "config setup", so it can't be told of the copy.
func TestAPlutoThatIsGivenNoConfigRecoversFromTheAppliedOneToo(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.Write(configPath, p.apart("c", 0, "auto=ondemand"))
		g.Shell("mkdir /opt/bin; ln -s $(command -v pluto-supervisor) /opt/bin/pluto")
		g.daemon = g.Start("/opt/bin/pluto", "--nofork", "--stderrlog")
		g.await("converged")
		listed := g.listing()
		for _, draft := range []string{"typo\n", p.apart("d", 1, "auto=ondemand")} {
			g.Write(configPath, draft)
			before := g.status()
			lab.Must(t, syscall.Kill(before.Pluto.Pid, syscall.SIGKILL)) // the supervisor has the same name here
			g.awaitStatus("the next pluto", func(s status.Status) bool { return s.Restarts > before.Restarts && s.Converged.OK })
			if diff := cmp.Diff(listed, g.listing()); diff != "" {
				t.Errorf("over %q:\n%s", draft, diff)
			}
		}
	})
}

// Open vSwitch's monitor edits the file, and applies each part by a request.
func TestWhatAControllerHasAppliedIsBackAsItGaveIt(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.Write(configPath, p.apart("changed", 0)+p.apart("removed", 1, "auto=ondemand"))
		g.supervise()
		g.Write(configPath, p.apart("changed", 2)+p.apart("added", 3, "auto=ondemand"))
		g.ipsec("delete", "removed")
		g.ipsec("add", "changed")
		g.ipsec("add", "added")
		g.whack("--name", "added", "--route")
		g.settled()
		listed := g.listing()

		g.Write(configPath, p.apart("changed", 4))
		g.crash()
		g.await("converged")
		if diff := cmp.Diff(listed, g.listing()); diff != "" {
			t.Error(diff)
		}
	})
}

func TestNetworkManagersConnectionOutlastsACrash(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		const uuid = "6f1c2f0e-5b1d-4c57-9d5e-0a1b2c3d4e5f"
		p := newPair(t, v)
		p.b.Write(configPath, p.apart("c", 0))
		p.start()
		p.a.Write("/run/stdin", p.apart(uuid, 0))
		replace, up := "ipsec replace", "ipsec up"
		if !libreswan.Version(v.Name).AtLeast(5, 0) {
			replace, up = "ipsec auto --replace", "ipsec auto --up"
		}
		p.a.Shell(fmt.Sprintf("cat /run/stdin | %s --config - %s; rm /run/stdin; %s %[2]s", replace, uuid, up))
		flow := p.flow(0)
		p.survivesCrash(flow)
		wantText(t, p.a.loaded()[uuid], p.b.Subnet(0).String())

		if *long {
			before := p.a.settled()
			p.a.Run("pluto-supervisor", "restart")
			p.a.handedOver(before)
			survived(t, flow)
		}
		p.a.ipsec("delete", uuid)
		wantEmpty(t, p.a.Kernel())
	})
}

func TestWithoutARehearsalWhatPlutoRejectsIsPutBack(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.Write(configPath, p.apart("c", 0, "auto=ondemand")+p.apart("old-name", 1, "auto=ondemand"))
		g.superviseWithoutNamespaces()
		g.settled()
		flows := []*lab.Flow{p.outbound(0), p.outbound(1)}

		g.Write(configPath, "conn %default\n\tsalifetime=2h\n"+p.apart("c", 2, "auto=ondemand", "esp=nonsense")+
			p.apart("new-name", 1, "auto=ondemand", "esp=nonsense")+p.apart("good", 3, "auto=ondemand", "right=peer.invalid"))
		wantText(t, g.Run("pluto-supervisor", "reload", "--dry-run"), "Not checked: ", "CAP_SYS_ADMIN")
		result, code := g.tryReload()
		if diff := cmp.Diff(edit{Added: []string{"good"}}, editOf(result), cmpopts.EquateEmpty()); diff != "" || code != 1 || len(result.Refused) != 3 {
			t.Fatalf("have exit code %d and %+v", code, result)
		}
		wantText(t, fmt.Sprint(result.Refused), configPath+":3: conn c: ", "nonsense", `conn old-name: it is not removed, since "new-name"`)
		wantPutBack := func() {
			g.awaitTrap("c", p.b.Subnet(0))
			g.awaitPending("nonsense")
			wantText(t, g.whack("--status"), `"c":   ike_life: 28800s; ipsec_life: 28800s`, `"good":   ike_life: 28800s; ipsec_life: 7200s`)
		}
		for _, then := range []func(){func() {}, g.crash} {
			then()
			wantPutBack()
			g.awaitTrap("old-name", p.b.Subnet(1))
			g.wantConnections(3)
		}

		// So it is when a start takes the same files, as in a new pod.
		wantFailure(t, g.Try("pluto-supervisor", "restart"), "last definitions", "nonsense")
		wantPutBack()
		g.daemon.Stop(syscall.SIGTERM)
		g.superviseWithoutNamespaces()
		wantPutBack()
		sealed(t, flows...)
	})
}
