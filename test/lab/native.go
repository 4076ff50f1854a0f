package lab

import (
	_ "embed"
	"errors"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"

	"pluto-supervisor/internal/proc"
)

//go:embed guest/native.sh
var nativeScript string

var native = flag.Bool("native", false, "run the guest's programs on this machine's kernel, in namespaces of their own: fast, but perhaps without ESP, and without systemd")

// Native reports whether the tests run outside the guest. Hosts then have no cgroups.
func Native() bool { return *native }

// runNative stands in for boot and unpack.
func runNative(image, work, out string) (int, error) {
	if err := os.MkdirAll(out, 0o755); err != nil {
		return 0, err
	}
	err := asRoot("unshare", "--mount", "--net", "--pid", "--ipc", "--uts", "--fork", "--kill-child",
		"sh", "-c", nativeScript, "sh", filepath.Join(image, "root"), filepath.Join(work, "in"), out)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode(), nil
	}
	return 0, err
}

// pidsByRoot is Pids without a cgroup.
func (h *Host) pidsByRoot(name string) []int {
	var pids []int
	for _, p := range proc.All() {
		if (name == "" || p.Name == name) && proc.SameFile("/proc/"+strconv.Itoa(p.Pid)+"/root", h.Path("/")) {
			pids = append(pids, p.Pid)
		}
	}
	return pids
}

// killByRoot fails until the host has no process left.
func (h *Host) killByRoot() error {
	pids := h.pidsByRoot("")
	for _, pid := range pids {
		_ = syscall.Kill(pid, syscall.SIGKILL) // it may just have ended
	}
	if len(pids) > 0 {
		return errors.New(h.Name + " still has processes")
	}
	return nil
}
