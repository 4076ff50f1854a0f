package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// Boot starts systemd as the host's PID 1. From then on, the host's commands run inside that system.
func (h *Host) Boot() {
	h.t.Helper()
	NeedGuest(h.t, "boots systemd")
	h.Write("/etc/systemd/system/lab.target", "[Unit]\nRequires=basic.target\nAfter=basic.target\n")
	h.Write("/etc/systemd/system.conf.d/lab.conf", "[Manager]\nDefaultEnvironment=\"GORACE="+raceOptions+"\"\n")
	h.Write("/etc/machine-id", "0123456789abcdef0123456789abcdef\n")
	for _, unit := range []string{
		"systemd-sysctl.service", "systemd-modules-load.service", "systemd-binfmt.service", "ldconfig.service",
		"systemd-sysusers.service", "systemd-journal-catalog-update.service", "systemd-hwdb-update.service",
		"systemd-tmpfiles-setup-dev.service", "systemd-tmpfiles-setup-dev-early.service", "timers.target",
		"systemd-udevd.service", "systemd-udev-trigger.service", "systemd-udevd-control.socket", "systemd-udevd-kernel.socket",
	} {
		Must(h.t, os.Symlink("/dev/null", h.Path("/etc/systemd/system/"+unit)))
	}
	h.t.Cleanup(func() {
		if h.t.Failed() && h.systemd != nil {
			h.t.Logf("%s: journal:\n%s", h.Name, h.Try("journalctl", "--no-pager", "-n", "120").Output)
		}
	})
	h.PowerOn()
}

// PowerOn starts systemd again after PowerOff.
func (h *Host) PowerOn() {
	h.t.Helper()
	const script = `cd "$1"; mount -t proc proc proc; mount -t cgroup2 cgroup sys/fs/cgroup
		mount -t tmpfs dev dev; for node in null zero full random urandom tty; do cp -a /dev/$node dev/; done
		pivot_root . mnt; umount -l /mnt; container=lab exec /lib/systemd/systemd --unit=lab.target`
	Must(h.t, os.MkdirAll(h.cgroup+"/system", 0o755))
	h.systemd = h.launch([]string{"systemd"}, exec.Command("/bin/sh", "-ec", script, "sh", h.Path("/")), "system", &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNS | syscall.CLONE_NEWCGROUP | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC,
	}).showOnFailure()
	Eventually(h.t, func() error {
		if !h.Exists("/run/systemd/private") {
			return fmt.Errorf("%s: systemd has not started", h.Name)
		}
		if r := h.Try("systemctl", "is-active", "lab.target"); r.Code != 0 {
			return fmt.Errorf("%s: lab.target is %s", h.Name, r.Output)
		}
		return nil
	})
}

// Shutdown has systemd stop all units as for a reboot, and returns when it has ended. The host's part of the kernel stays as that left it.
func (h *Host) Shutdown() {
	h.t.Helper()
	h.Try("systemctl", "--no-block", "reboot") // which may end the command itself
	h.systemd.Wait()
	h.systemd = nil
}

// PowerOff takes from the host what no reboot keeps: its processes, its link to the switch, its SAs and policies, and /run.
// The guest's kernel runs on. Without a Shutdown before it, this is a loss of power, but for the page cache.
func (h *Host) PowerOff() {
	h.t.Helper()
	h.ns.ip("link set eth0 down")
	Eventually(h.t, h.killAll)
	if h.systemd != nil {
		h.systemd.Wait()
		h.systemd = nil
	}
	if _, err := os.Stat(h.cgroup + "/system"); err == nil {
		Eventually(h.t, func() error { return removeCgroup(h.cgroup + "/system") })
	}
	h.ns.ip("xfrm state flush", "xfrm policy flush")
	files, err := os.ReadDir(h.Path("/run"))
	Must(h.t, err)
	for _, file := range files {
		h.Remove(filepath.Join("/run", file.Name()))
	}
}

// LinkScript is RestoreLink as input for "ip -batch".
func (h *Host) LinkScript() string { return strings.Join(linkCommands(h.number), "\n") + "\n" }
