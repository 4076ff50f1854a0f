package test

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

const (
	secretsChanged = "the secrets have changed"
	swapSecret     = "cd /etc/secret; ln -s $1 ..next; mv -T ..next ..data"
)

// mountSecret lays out two versions of a Secret as Kubernetes does, of which the wrong one is in use.
func (g *gateway) mountSecret() {
	g.t.Helper()
	g.Write("/etc/secret/..old/psk", `%any %any : PSK "the wrong key, which is long enough too"`+"\n")
	g.Write("/etc/secret/..new/psk", sharedKey)
	g.Shell("cd /etc/secret; ln -s ..old ..data; ln -s ..data/psk psk; ln -s secret '/etc/our keys'")
	g.Write(secretsPath, "INCLUDE '/etc/our keys/[!.]*'\n")
}

func (g *gateway) wantRereads(n int, period time.Duration) {
	g.t.Helper()
	lab.Throughout(g.t, period, func() error {
		if have := strings.Count(g.daemon.Output(), secretsChanged); have != n {
			return fmt.Errorf("pluto was told to reread its secrets %d times; want %d", have, n)
		}
		return nil
	})
}

func TestChangedSecrets(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.mountSecret()
		// Under emulation, making the link and renaming it can lie so far apart that each counts as a change.
		p.a.Shell("ln -s ..new /etc/secret/..next")
		p.start()
		p.a.Shell("mv -T /etc/secret/..next /etc/secret/..data")
		p.a.awaitLog(p.a.daemon, secretsChanged)
		p.connect(cable{}).Pause(true)

		writer, err := os.Create(p.a.Path(secretsPath))
		lab.Must(t, err)
		fmt.Fprint(writer, sharedKey[:30])
		p.a.wantRereads(1, 4*time.Second)
		fmt.Fprint(writer, sharedKey[30:]+"include /etc/ipsec.d/whole\n")
		p.a.Write("/etc/ipsec.d/whole", "")
		lab.Must(t, writer.Close())
		p.a.awaitLog(p.a.daemon, `loading secrets from "/etc/ipsec.d/whole"`)
		p.a.wantRereads(2, time.Second)

		p.a.Shell("mv /etc/ipsec.secrets /etc/aside")
		p.a.awaitLog(p.a.daemon, "pluto keeps the secrets that it has")
		p.a.wantRereads(2, time.Second)
		p.a.Shell("mv /etc/aside /etc/ipsec.secrets")

		p.a.daemon.Stop(syscall.SIGTERM)
		p.a.supervise("--no-watch-secrets")
		p.a.Shell("echo >>/etc/ipsec.secrets")
		p.a.wantRereads(0, 3*time.Second)
	})
}

func TestNoPlutoStartsOnAHalfWrittenConfig(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		config := section("c", "left=192.0.2.1", "right=192.0.2.2", "authby=secret", "auto=add")
		g.Write(configPath, config)
		writer, err := os.Create(g.Path(configPath))
		lab.Must(t, err)
		g.launch()
		g.await("live")
		lab.Throughout(t, 3*time.Second, func() error {
			if pid := g.status().Pluto.Pid; pid != 0 {
				return fmt.Errorf("pluto %d has started", pid)
			}
			return nil
		})
		fmt.Fprint(writer, config)
		lab.Must(t, writer.Close())
		g.await("ready")
		g.wantConnections(1)
	})
}

func TestRemovedFilesComeBack(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.supervise()
		g.addWithUpdown("c", 2, "#!/bin/sh\n")
		pid := g.pluto()
		for _, files := range []string{"pluto.ctl pluto.pid", "state/*", "*"} {
			g.Shell("cd /run/pluto; rm -r " + files)
			for _, file := range []string{"pluto.ctl", "pluto.pid", "supervisor.sock", "supervisor.lock", "state/ledger", "state/snapshot"} {
				g.awaitFile("/run/pluto/" + file)
			}
			g.whack("--name", "c", "--route")
			wantText(t, g.Read("/run/pluto/pluto.pid"), fmt.Sprintln(g.daemon.Pid()))
			wantFailure(t, g.Try("pluto-supervisor", "run"), "in use by pluto-supervisor")
		}
		g.wantSamePluto(pid)
		g.awaitStatus("no problem", func(s status.Status) bool { return s.Converged.OK && len(s.Problems) == 0 })

		g.daemon.Stop(syscall.SIGKILL)
		g.supervise()
		g.awaitState("c", status.Routed)
		g.Remove("/run/pluto")
		if wantFailure(t, g.daemon.Wait(), "has been removed"); g.Exists("/run/pluto") {
			t.Error("the run directory itself came back")
		}
	})
}

func TestWithoutInotify(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.mountSecret()
		g.daemon = g.StartWithoutInotify("pluto-supervisor", "run")
		g.await("ready")
		wantText(t, g.daemon.Output(), "fs.inotify.max_user_instances")
		g.Run("sh", "-ec", swapSecret, "sh", "..new")
		g.awaitLog(g.daemon, secretsChanged)
		g.Remove(gatePath)
		g.awaitFile(gatePath)
		wantText(t, g.whack("--briefstatus"), "IKE SAs:")
	})
}
