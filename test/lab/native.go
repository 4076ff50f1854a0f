package lab

import (
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"pluto-supervisor/internal/proc"
)

//go:embed guest/native.sh
var nativeScript string

var native = flag.Bool("native", false, "run the guest's programs on this machine's kernel, in namespaces of their own: fast, but perhaps without ESP, and without systemd")

// Native reports whether the tests run outside the guest. Hosts then have no cgroups.
func Native() bool { return *native }

// NeedGuest ends a native test before it does something that only the guest's kernel can do, or may have done to it.
func NeedGuest(t testing.TB, action string) {
	t.Helper()
	if Native() {
		t.Fatalf("this scenario %s, so it needs the guest: run it without -native, and don't declare it %s", action, declaration)
	}
}

func (r runner) natively(flags ...string) (int, error) {
	cmd, err := r.nativeCommand(flags...)
	if err != nil {
		return 0, err
	}
	fmt.Println("lab: running natively")
	err = loud(cmd).Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode(), nil
	}
	return 0, err
}

func (r runner) nativeCommand(flags ...string) (*exec.Cmd, error) {
	if err := errors.Join(os.MkdirAll(r.out, 0o755), r.writeRunScript(append(flags, "-native"))); err != nil {
		return nil, err
	}
	return asRoot("unshare", "--mount", "--net", "--pid", "--ipc", "--uts", "--fork", "--kill-child",
		"sh", "-c", nativeScript, "sh", filepath.Join(r.image, "root"), filepath.Join(r.work, "in"), r.out), nil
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
