package test

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// leaveDeadSocket makes a socket file on which nobody listens.
func (g *gateway) leaveDeadSocket(path string) {
	g.t.Helper()
	g.Remove(path)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: g.Path(path)})
	lab.Must(g.t, err)
	listener.SetUnlinkOnClose(false)
	listener.Close()
}

func TestStartsOverStaleFiles(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		bystander, dead := g.Start("sleep", "600"), g.Start("true")
		dead.Wait()
		// The first round has no run directory at all.
		for round, pidFile := range []string{"", "", "\x00garbage", fmt.Sprintln(dead.Pid()), fmt.Sprintln(bystander.Pid())} {
			if round > 0 {
				g.Write("/run/pluto/pluto.pid", pidFile)
				g.leaveDeadSocket(gatePath)
			}
			g.supervise()
			wantText(t, g.whack("--briefstatus"), "IKE SAs:")
			if have, want := g.Read("/run/pluto/pluto.pid"), fmt.Sprintln(g.daemon.Pid()); have != want {
				t.Errorf("over %q, the pid file says %q; want %q", pidFile, have, want)
			}
			g.daemon.Stop(syscall.SIGKILL)
		}
		if !bystander.Running() {
			t.Error("the process that the pid file named was killed")
		}
	})
}

func TestRefusesALiveOwner(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.supervise()
		wantFailure(t, g.Try("pluto-supervisor", "run"), fmt.Sprintf("in use by pluto-supervisor (pid %d)", g.daemon.Pid()))
		wantFailure(t, g.Try("pluto-supervisor", "cleanup"), "in use by pluto-supervisor")
		wantText(t, g.whack("--briefstatus"), "IKE SAs:")
		g.daemon.Stop(syscall.SIGTERM)

		g.stock()
		owner := fmt.Sprintf("in use by pluto (pid %d)", g.daemon.Pid())
		wantFailure(t, g.Try("pluto-supervisor", "run"), owner)
		wantText(t, g.whack("--briefstatus"), "IKE SAs:")
		g.Remove(gatePath)
		wantFailure(t, g.Try("pluto-supervisor", "run"), owner)
	})
}

func TestKillsOnlyAProvenLeftover(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	g := alone(t, lab.V5)
	for _, proven := range []bool{false, true} {
		leftover := g.Start("sleep", "600")
		id, err := proc.Identify(leftover.Pid())
		lab.Must(t, err)
		if !proven {
			id.Start--
		}
		text, err := json.Marshal(id)
		lab.Must(t, err)
		g.Write("/run/pluto/child/identity", string(text))
		g.supervise()
		if leftover.Running() == proven {
			t.Errorf("proven: %v, and running: %v", proven, leftover.Running())
		}
		g.daemon.Stop(syscall.SIGTERM)
	}
}

func TestPreflightAndPlutosArguments(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.Write("/srv/ipsec.conf", "config setup\n\tnflog-all=50\n\txfrmlifetime=77\n"+section("mine", "left=192.0.2.1", "right=192.0.2.2", "authby=secret", "auto=add"))
		g.setup("nflog-all=50") // Libreswan's checknflog reads no other file
		g.rundir = "/run/elsewhere"
		args := []string{"--log-format", "json", "--", "--config", "/srv/ipsec.conf", "--rundir", g.rundir, "--nssdir", "/srv/nss", "--vendorid", "lab vendor"}
		g.supervise(args...)
		wantText(t, g.whack("--rundir", g.rundir, "--status"), `"mine"`, "nssdir=/srv/nss", "lab vendor")
		wantText(t, g.Run("pluto-supervisor", "status", "--rundir", g.rundir), "mine", "loaded", "Libreswan "+v.Name)
		wantText(t, g.Run("cat", "/proc/sys/net/core/xfrm_acq_expires"), "77")
		wantText(t, g.Run("nft", "list", "ruleset"), "all-ipsec")

		heardPluto := false
		for line := range strings.Lines(g.daemon.Output()) {
			var entry struct {
				Module  string `json:"@module"`
				Message string `json:"@message"`
			}
			lab.Must(t, json.Unmarshal([]byte(line), &entry))
			heardPluto = heardPluto || entry.Module == "pluto" && strings.HasPrefix(entry.Message, `"mine": added `)
		}
		if !heardPluto {
			t.Error("pluto's log did not reach ours")
		}

		created, err := os.Stat(g.Path("/srv/nss/key4.db"))
		lab.Must(t, err)
		g.whack("--rundir", g.rundir, "--shutdown")
		if v != lab.V4 { // whose own script misspells iptables
			wantNoText(t, g.Run("nft", "list", "ruleset"), "all-ipsec")
		}
		g.supervise(args...)
		if now, err := os.Stat(g.Path("/srv/nss/key4.db")); err != nil || !os.SameFile(created, now) || !now.ModTime().Equal(created.ModTime()) {
			t.Errorf("the NSS database was made again (%v)", err)
		}
		g.daemon.Stop(syscall.SIGTERM)

		// A database that is damaged is reported, and not replaced.
		g.Write("/srv/nss/cert9.db", "not a database")
		g.launch(args...)
		wantText(t, g.awaitStatus("an error", func(s status.Status) bool { return s.Pluto.Error != "" }).Pluto.Error, "FATAL ERROR: NSS")
		wantText(t, g.Read("/srv/nss/cert9.db"), "not a database")
	})
}

func TestAsPID1(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.Write("/etc/orphans", "#!/bin/sh\nfor i in 1 2 3; do setsid sh -c 'sleep 0.2; echo >>/run/orphans' >/dev/null 2>&1 & done\n")
		g.superviseInContainer()
		g.whack("--name", "c", "--psk", "--encrypt", "--host", "192.0.2.1", "--updown", "/etc/orphans", "--to", "--host", "192.0.2.2")
		g.whack("--name", "c", "--route")
		g.daemon.Signal(syscall.SIGHUP)
		g.crash()
		lab.Eventually(t, func() error {
			// Zombies are in no cgroup, so this goes by parentage.
			children := strings.Fields(g.Shell(fmt.Sprintf("cat /proc/%d/task/*/children", g.daemon.Pid())))
			if !g.Exists("/run/orphans") || len(children) != 1 {
				return fmt.Errorf("want the orphans gone and reaped, and only pluto left; have %v", children)
			}
			return nil
		})
		if r := g.daemon.Stop(syscall.SIGINT); r.Code != 0 {
			t.Errorf("SIGINT gave exit code %d", r.Code)
		}
	})
}

func TestStopKeepsOrTearsDown(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start()
		flow := p.connect(cable{})
		ended := func() {
			t.Helper()
			if r := p.a.daemon.Wait(); r.Code != 0 || len(p.a.Pids("pluto")) > 0 || p.a.Exists(gatePath) || p.a.Exists("/run/pluto/pluto.pid") {
				t.Errorf("exit code %d; or pluto, its socket or its pid file is left", r.Code)
			}
		}
		for _, keep := range []func(){
			func() { p.a.daemon.Signal(syscall.SIGTERM) },
			func() { p.a.daemon.Signal(syscall.SIGUSR1) },
			func() { p.a.whack("--shutdown", "--leave-state") },
		} {
			before := p.a.settled()
			keep()
			ended()
			wantText(t, p.a.Run("ip", "-s", "xfrm", "state"), "hard 288") // eight hours, and the SA's age
			survived(t, flow)
			p.a.supervise("--on-stop", "teardown")
			p.a.handedOver(before)
			survived(t, flow)
			flow.Begin()
		}
		for _, tearDown := range []func(){func() { p.a.daemon.Signal(syscall.SIGTERM) }, func() { p.a.whack("--shutdown") }} {
			spis := p.a.settled().SPIs()
			tearDown()
			ended()
			wantEmpty(t, p.a.Kernel())
			wantNoText(t, p.a.Run("ip", "xfrm", "policy"), "ipv6-icmp")
			p.b.awaitKernel("the peer told", func(k lab.Kernel) bool { return k.Matching(spis[0]).Empty() })
			p.a.supervise()
			if connections := p.a.status().Connections; len(connections) > 0 {
				t.Errorf("after a teardown, %v came back", connections)
			}
			cable{}.declare(p.a, p.b)
		}
	})
}
