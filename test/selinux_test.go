//go:build selinux

package test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pluto-supervisor/test/lab"
)

func init() {
	lab.SecurityModules = append(lab.SecurityModules, "selinux")
	artifacts = append(artifacts, artifact{neededBy: []string{"TestSELinuxConfinesPluto"}, build: buildSELinuxDisk})
}

func buildSELinuxDisk(checkout, files string) error {
	dist := filepath.Join(checkout, "build", "selinux")
	cmd := exec.Command("make", "-s", "-C", checkout, "dist", "DIST="+dist, "ARCHES=amd64", "VERSION=1.0")
	cmd.Stderr = os.Stderr
	if err := cmd.Run(); err != nil {
		return err
	}
	return lab.PackSELinux(filepath.Join(dist, "pluto-supervisor-1.0-1.x86_64.rpm"), files)
}

// denials lists what the policy has refused the domains of IPsec, or has refused others of them.
func (g *gateway) denials() (denials []string) {
	g.t.Helper()
	for line := range strings.Lines(g.Run("dmesg")) {
		_, denial, found := strings.Cut(line, "avc:  denied")
		if found && strings.Contains(denial, ":ipsec_") && !strings.Contains(denial, "scontext=system_u:system_r:kernel_t") {
			denials = append(denials, strings.TrimSpace(denial))
		}
	}
	return denials
}

func (g *gateway) wantDomain(pid int, domain string) {
	g.t.Helper()
	wantText(g.t, g.Run("cat", fmt.Sprintf("/proc/%d/attr/current", pid)), ":"+domain+":")
}

// A policy can't be unloaded, so this has a guest to itself.
func TestSELinuxConfinesPluto(t *testing.T) {
	lab.SetGuestSysctl(t, "kernel/printk_ratelimit", "0")
	n := lab.NewNet(t)
	p := pair{n, t, newGateway(t, n.Host("a", lab.LoadSELinux(t))), newGateway(t, n.Host("b", lab.V5))}
	g := p.a
	g.useStockUpdown()
	g.Remove("/usr/local/bin/pluto-supervisor")
	g.Bind("/sys/fs/selinux", "/sys/fs/selinux")
	// Both tunnels force NAT-T, since a responder decides that by whichever connection it first matches.
	p.configure("start", p.subnets(1, "encapsulation=yes")...).b.stock()
	// Systemd starts that script in ipsec_mgmt_t.
	g.Write("/etc/systemd/system/client.service", "[Service]\nType=oneshot\nExecStart=/usr/sbin/ipsec trafficstatus\n")
	g.Shell("restorecon /; restorecon -R /run /etc/ipsec.d")
	g.Boot()
	g.Shell("restorecon -R /run /dev /etc/ipsec.d /etc/systemd; dmesg --clear")
	t.Cleanup(func() {
		if denials := g.denials(); len(denials) > 0 {
			slices.Sort(denials)
			denials = slices.Compact(denials)
			t.Errorf("the policy has denied:\n%s", strings.Join(denials, "\n"))
		}
	})
	g.Run("setenforce", "1")

	g.Run("systemctl", "start", "ipsec")
	flows := []*lab.Flow{p.flow(1), p.connect(cable{natt: true})}
	status := g.status()
	g.wantDomain(status.Pluto.Pid, "ipsec_t")
	if status.Preserve != "veto" || len(status.Problems) > 0 {
		t.Errorf("have %+v", status)
	}
	wantText(t, g.Run("pluto-supervisor", "doctor"), "pluto runs in ipsec_t")
	wantText(t, g.Try(lab.Files+"/pluto-supervisor", "doctor").Output, "pluto would run unconfined")
	g.Run("systemctl", "start", "client")

	p.survivesCrash(flows...)
	g.wantDomain(g.status().Pluto.Pid, "ipsec_t")

	before := g.settled()
	g.Write(configPath, g.Read(configPath)+"\tsalifetime=2h\n")
	g.Run("systemctl", "reload", "ipsec")
	g.awaitRest()
	survived(t, flows...)

	g.Run("systemctl", "restart", "ipsec")
	g.handedOver(before)
	survived(t, flows...)
	g.Run("systemctl", "stop", "ipsec")
	wantEmpty(t, g.Kernel())

	g.awaitStored(`"c"`)
	g.Run("systemctl", "start", guardUnit)
	wantText(t, g.Kernel().String(), "action block")
}
