package lab

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
)

// A Host is a network namespace, a writable copy of a System, and a cgroup for all that runs on it.
type Host struct {
	Name   string
	System System
	// Addr and Addr6 are the gateway's own. Public is Addr as others see it.
	Addr, Addr6, Public netip.Addr
	// Randomize gives its programs random addresses, as on a real machine. It makes them start much more slowly.
	Randomize bool

	t       testing.TB
	number  int
	net     *Net
	ns, lan *netns
	dir     string
	cgroup  string
	systemd *Process
	// beforeFork, if set, runs on the thread that starts a process.
	beforeFork func() error
}

var hostCount atomic.Int64

// NewHost makes a host that is connected to nothing.
func NewHost(t testing.TB, name string, system System) *Host {
	t.Helper()
	id := fmt.Sprint(name, "-", hostCount.Add(1))
	h := &Host{Name: name, System: system, t: t, ns: newNetns(t), dir: "/lab/hosts/" + id, cgroup: "/sys/fs/cgroup/" + id}
	h.ns.forward()
	h.ns.ip("link set lo up")
	if !Native() {
		Must(t, os.MkdirAll(h.cgroup+"/main", 0o755))
	}
	_, err := mountOverlay(system.root, h.dir)
	Must(t, err)
	t.Cleanup(h.destroy)
	Must(t, unix.Mount("tmpfs", h.Path("/run"), "tmpfs", 0, "mode=755"))
	for _, dir := range []string{"/proc", "/sys", "/dev", "/usr/lib/modules", Files} {
		h.Bind(dir, dir)
	}
	Must(t, os.Symlink(Files+"/pluto-supervisor", h.Path("/usr/local/bin/pluto-supervisor")))
	return h
}

func (h *Host) destroy() {
	Eventually(h.t, h.killAll)
	if !Native() {
		h.reportCost()
		Eventually(h.t, func() error { return removeCgroup(h.cgroup) })
	}
	h.reportRaces()
	Must(h.t, unix.Unmount(h.Path("/"), unix.MNT_DETACH))
	Must(h.t, os.RemoveAll(h.dir))
}

// killAll fails until the host has no process left.
func (h *Host) killAll() error {
	pids := h.Pids("")
	for _, pid := range pids {
		_ = unix.Kill(pid, unix.SIGKILL) // it may just have ended
	}
	if len(pids) > 0 {
		return errors.New(h.Name + " still has processes")
	}
	return nil
}

var costs = flag.Bool("costs", false, "log the CPU time of each host in the guest, which unlike a scenario's duration depends little on what runs beside it")

func (h *Host) reportCost() {
	if !*costs {
		return
	}
	stat, err := os.ReadFile(h.cgroup + "/cpu.stat")
	Must(h.t, err)
	var microseconds float64
	_, err = fmt.Sscanf(string(stat), "usage_usec %f", &microseconds)
	Must(h.t, err)
	h.t.Logf("%s, host %s: %.1f s of CPU", h.t.Name(), h.Name, microseconds/1e6)
}

func removeCgroup(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			err = errors.Join(err, removeCgroup(filepath.Join(dir, entry.Name())))
		}
	}
	return errors.Join(err, os.Remove(dir))
}

// Path is where the test sees the host's file.
func (h *Host) Path(name string) string { return filepath.Join(h.dir, "root", name) }

// Bind mounts the guest's file or directory from over the host's to.
func (h *Host) Bind(from, to string) {
	h.t.Helper()
	if _, err := os.Stat(h.Path(to)); errors.Is(err, fs.ErrNotExist) {
		Must(h.t, os.MkdirAll(h.Path(to), 0o755))
	}
	Must(h.t, unix.Mount(from, h.Path(to), "", unix.MS_BIND, ""))
}

// Write replaces a file of the host in one step. One that starts with #! is executable.
func (h *Host) Write(name, content string) {
	h.t.Helper()
	mode := os.FileMode(0o644)
	if strings.HasPrefix(content, "#!") {
		mode = 0o755
	}
	path := h.Path(name)
	Must(h.t, os.MkdirAll(filepath.Dir(path), 0o755))
	Must(h.t, os.WriteFile(path+"~", []byte(content), mode))
	Must(h.t, os.Rename(path+"~", path))
}

// Read returns a file of the host.
func (h *Host) Read(name string) string {
	h.t.Helper()
	content, err := os.ReadFile(h.Path(name))
	Must(h.t, err)
	return string(content)
}

// Exists reports whether the host has that file.
func (h *Host) Exists(name string) bool {
	_, err := os.Lstat(h.Path(name))
	return err == nil
}

// Remove deletes a file or tree of the host.
func (h *Host) Remove(name string) {
	h.t.Helper()
	Must(h.t, os.RemoveAll(h.Path(name)))
}

// Upgrade swaps the host's /usr for that of system, as a distribution upgrade does. Running programs run on.
func (h *Host) Upgrade(system System) {
	h.t.Helper()
	for _, dir := range []string{"/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/bin", "/usr/sbin", "/usr/share"} {
		h.Bind(filepath.Join(system.root, dir), dir)
	}
	h.System = system
}

// Do runs f in the host's network namespace.
func (h *Host) Do(f func() error) error { return h.ns.do(f) }

// Pids lists the host's live processes with that name, or all for "", by the guest's numbering.
func (h *Host) Pids(name string) []int {
	if Native() {
		return h.pidsByRoot(name)
	}
	var pids []int
	_ = filepath.WalkDir(h.cgroup, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Name() != "cgroup.procs" {
			return nil //nolint:nilerr // systemd removes cgroups as we walk
		}
		list, _ := os.ReadFile(path)
		for field := range strings.FieldsSeq(string(list)) {
			comm, err := os.ReadFile("/proc/" + field + "/comm")
			if pid, _ := strconv.Atoi(field); err == nil && (name == "" || strings.TrimSpace(string(comm)) == name) {
				pids = append(pids, pid)
			}
		}
		return nil
	})
	return pids
}

// LimitCPU gives everything on the host that many hundredths of a core.
func (h *Host) LimitCPU(percent int) {
	h.t.Helper()
	NeedGuest(h.t, "limits a cgroup")
	Must(h.t, os.WriteFile(h.cgroup+"/cpu.max", fmt.Appendf(nil, "%d 100000", percent*1000), 0))
}

// SetGuestSysctl changes a setting of the whole kernel until the test ends. That must never be the machine's own kernel.
func SetGuestSysctl(t testing.TB, name, value string) {
	t.Helper()
	NeedGuest(t, "sets "+name)
	path := "/proc/sys/" + name
	before, err := os.ReadFile(path)
	Must(t, err)
	Must(t, os.WriteFile(path, []byte(value), 0))
	t.Cleanup(func() { Must(t, os.WriteFile(path, before, 0)) })
}
