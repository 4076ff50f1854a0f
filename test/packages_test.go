//go:build deploy

package test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"pluto-supervisor/test/lab"
)

func init() {
	artifacts = append(artifacts, artifact{neededBy: []string{"TestDeployDebianPackage", "TestDeployPods"}, build: buildPackages})
}

// buildPackages builds the packages and the image from a clone of the last commit, as a user would.
func buildPackages(checkout, files string) error {
	const script = `clone=$(mktemp -d); trap 'rm -rf "$clone"' EXIT
		git clone -q "file://$1" "$clone/src"; cd "$clone/src"
		make -s install PREFIX=/opt/ps DESTDIR="$clone/stage"
		(cd /; "$clone/stage/opt/ps/bin/pluto-supervisor" version)
		grep -q '^ExecStart=/opt/ps/bin/' "$clone/stage/opt/ps/share/pluto-supervisor/0-pluto-supervisor.conf"
		grep -q '^ExecStart=/opt/ps/bin/' "$clone/stage/opt/ps/lib/systemd/system/pluto-supervisor-hold.service"
		grep -q '^ExecStart=/opt/ps/bin/' "$clone/stage/opt/ps/lib/systemd/system/pluto-supervisor-guard.service"
		make -s dist VERSION=1.0 >/dev/null; cp dist/SHA256SUMS "$clone/sums"; cp dist/*amd64.deb "$2/old.deb"
		sleep 1; find . -name .git -prune -o -type f -exec touch {} +
		make -s dist VERSION=1.0 >/dev/null; (cd dist; sha256sum -c "$clone/sums")
		make -s dist VERSION=1.1 >/dev/null; cp dist/*amd64.deb "$2/new.deb"
		make -s image IMAGE="$2/image.tar"`
	cmd := exec.Command("sh", "-ec", script, "sh", checkout, files)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}

func TestDeployDebianPackage(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Remove("/usr/local/bin/pluto-supervisor")
		p.configure("start", p.subnets(1, "encapsulation=yes")...).b.stock()
		// Both tunnels force NAT-T, since a 4.10 responder decides that by whichever connection it first matches.
		c := cable{natt: true}
		c.add(p.b, p.a)
		p.a.Boot()
		p.a.Run("systemctl", "start", "ipsec")
		flows := []*lab.Flow{p.flow(1)}
		c.declare(p.a, p.b)
		flows = append(flows, p.flow(0))
		for _, flow := range flows {
			flow.Begin()
		}
		wantText(t, p.a.Try(lab.Files+"/pluto-supervisor", "doctor").Output, "ipsec.service has the stock commands")

		before := withGuards(p.a.Kernel(), 2)
		p.a.Favour(true)
		wantText(t, p.a.Run("dpkg", "--install", lab.Files+"/old.deb"), "systemctl restart ipsec")
		p.a.awaitJournal("holding a NAT-T port")
		p.a.Run("systemctl", "restart", "ipsec")
		c.declare(p.a, p.b)
		p.a.handedOver(before)
		survived(t, flows...)
		wantText(t, p.a.Run("pluto-supervisor", "doctor"), "found nothing that flushes", "keeps NAT-T flowing")

		before = p.a.settled()
		p.a.Run("dpkg", "--install", lab.Files+"/new.deb")
		p.a.handedOver(before)
		survived(t, flows...)
		if version := p.a.status().Version; version != "1.1" {
			t.Errorf("after the upgrade, %s is running", version)
		}

		p.a.Run("dpkg", "--remove", "pluto-supervisor")
		wantText(t, p.a.Run("cat", "/proc/"+p.a.unit("MainPID")+"/cmdline"), plutoPath)
		flows[0].Begin()
		if left := p.a.Pids("pluto-superviso"); len(left) > 0 {
			t.Errorf("the processes %v are left", left)
		}
		wantEmpty(t, p.a.Kernel().Matching(guardPriority))
		if p.a.Exists(stateDir) || p.a.Exists("/usr/lib/systemd/system/"+guardUnit) {
			t.Error("the stored guards or their unit are left")
		}

		// An ipsec.service that has failed has no supervisor that could open what the early unit has closed.
		p.a.Run("dpkg", "--install", lab.Files+"/new.deb")
		p.a.Run("systemctl", "restart", "ipsec")
		p.a.awaitStored(`"c"`)
		p.a.Run("systemctl", "stop", "ipsec")
		p.a.amendUnit("Restart=no")
		p.a.breakConfig()
		wantFailure(t, p.a.Try("sh", "-c", "systemctl daemon-reload; systemctl start ipsec"))
		wantText(t, p.a.Kernel().String(), "action block")
		p.a.Run("dpkg", "--remove", "pluto-supervisor")
		wantEmpty(t, p.a.Kernel())
	})
}

func TestDeployPods(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.V5)
	config := p.section("c", p.subnets(1, "encapsulation=yes", "auto=start")...)
	p.b.Write(configPath, p.section("c", p.subnets(1, "encapsulation=yes")...))
	p.b.stock()
	p.a.Remove("/usr/local/bin/pluto-supervisor")
	p.a.Write("/etc/containers/containers.conf", "[engine]\ncgroup_manager = \"cgroupfs\"\nevents_logger = \"file\"\n[containers]\nlog_driver = \"k8s-file\"\ncgroups = \"disabled\"\n")
	p.a.Favour(true)
	p.a.Boot()
	p.a.Shell("mkdir -p /var/lib/containers; mount -t tmpfs tmpfs /var/lib/containers; podman load -q -i " + lab.Files + "/image.tar")
	play := func(name string, edit *strings.Replacer) {
		manifest, err := os.ReadFile(lab.Files + "/packaging/kubernetes/" + name)
		lab.Must(t, err)
		p.a.Write("/run/pod.yaml", fmt.Sprintf("apiVersion: v1\nkind: Secret\nmetadata: {name: ipsec}\nstringData: {lab.conf: %q, lab.secrets: %q}\n---\n%s",
			config, sharedKey, edit.Replace(string(manifest))))
		p.a.Run("podman", "kube", "play", "--replace", "/run/pod.yaml")
	}
	inside := func(container string, argv ...string) string {
		return p.a.Run(append([]string{"podman", "exec", container}, argv...)...)
	}
	converged := func(container string) {
		lab.Eventually(t, func() error {
			if r := p.a.Try("podman", "exec", container, "pluto-supervisor", "probe", "converged", "--wait", "1m"); r.Code != 0 {
				return fmt.Errorf("%s\n%s", r.Output, p.a.Try("podman", "logs", "--tail", "20", container).Output)
			}
			return nil
		})
	}
	// replaced waits for an end of the container, and for a handover.
	replaced := func(container string, end func(), flows ...*lab.Flow) {
		old := p.a.Kernel().SPIs()
		p.a.Favour(true)
		end()
		p.a.awaitKernel("only new SAs", func(k lab.Kernel) bool {
			return len(k.SAs) == len(old) && k.Matching(old[0]).Empty() && k.Matching(old[len(old)-1]).Empty()
		})
		converged(container)
		survived(t, flows...)
	}
	killFromOutside := func(container string) func() {
		return func() { p.a.Shell("kill -9 $(podman inspect --format '{{.State.Pid}}' " + container + ")") }
	}

	play("hold.yaml", strings.NewReplacer())
	play("gateway.yaml", strings.NewReplacer())
	const pod, sidecar = "gateway-pluto", "controller-pluto"
	converged(pod)
	flow := p.flow(1)
	wantText(t, inside(pod, "sh", "-c", "cat /proc/1/status; pluto-supervisor status --json; pluto-supervisor probe ready"),
		"Name:\tpluto-superviso", "CapBnd:\t0000000020003400", "Seccomp:\t2", `"preserve": "veto"`)
	p.a.Run("podman", "healthcheck", "run", pod)
	replaced(pod, func() { inside(pod, "sh", "-c", "kill -9 $(cat /run/pluto/child/pluto.pid)") }, flow)
	replaced(pod, killFromOutside(pod), flow)

	// Podman has no native sidecars, so there it is an ordinary container.
	replaced(sidecar, func() {
		p.a.Run("podman", "pod", "rm", "--force", "gateway")
		play("sidecar.yaml", strings.NewReplacer("  initContainers:\n", "  containers:\n", "  containers:\n", "", "      restartPolicy: Always\n", ""))
	}, flow)
	c := cable{natt: true}
	c.add(p.b, p.a)
	inside("controller-controller", append([]string{whackPath}, c.args(p.a, p.b)...)...)
	inside("controller-controller", whackPath, "--initiate", "--name", c.name())
	converged(sidecar)
	replaced(sidecar, killFromOutside(sidecar), flow.Begin(), p.flow(0))
}
