package lab

import (
	"flag"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

var logLines = flag.Int("log-lines", 40, "how much of each background process's output a failed test shows")

// A Process runs on a Host until it ends or the test does.
type Process struct {
	host *Host
	argv []string
	cmd  *exec.Cmd
	log  string
	done chan struct{}
}

const addrNoRandomize = 0x0040000

var noise = regexp.MustCompile(`FIPS|IKEv[12]:|adding (UDP )?interface|secrets from|proposal|:(IKE|ESP)=|helper|RFC|Camellia|block|string$|Encrypting|testing|CAVP|support`)

// A Result is how a command ended. Output has standard output and error together.
type Result struct {
	Output string
	Code   int
}

// Start runs a command in the background. If the test fails, the end of its output is shown.
func (h *Host) Start(argv ...string) *Process {
	h.t.Helper()
	return h.spawn(argv, 0).showOnFailure()
}

// StartContainer is Start in PID and mount namespaces of its own, where the command is PID 1.
func (h *Host) StartContainer(argv ...string) *Process {
	h.t.Helper()
	argv = append([]string{"sh", "-c", `mount -t proc proc /proc && exec "$@"`, "sh"}, argv...)
	return h.spawn(argv, syscall.CLONE_NEWPID|syscall.CLONE_NEWNS).showOnFailure()
}

// StartWithoutSeccompListener is Start under a filter that refuses new seccomp filters, as a strict runtime's may.
func (h *Host) StartWithoutSeccompListener(argv ...string) *Process {
	h.t.Helper()
	return h.startRefusing(unix.SYS_SECCOMP, unix.EPERM, argv)
}

// StartWithoutInotify is Start as on a host whose inotify instances are all taken.
func (h *Host) StartWithoutInotify(argv ...string) *Process {
	h.t.Helper()
	return h.startRefusing(unix.SYS_INOTIFY_INIT1, unix.EMFILE, argv)
}

func (h *Host) startRefusing(call uint32, with unix.Errno, argv []string) *Process {
	h.t.Helper()
	h.beforeFork = func() error {
		filter := []unix.SockFilter{
			{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
			{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
			{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(with)},
			{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
		}
		program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(program))); errno != 0 {
			return errno
		}
		return nil
	}
	defer func() { h.beforeFork = nil }()
	return h.Start(argv...)
}

// Try runs a command to its end.
func (h *Host) Try(argv ...string) Result {
	h.t.Helper()
	p := h.spawn(argv, 0)
	defer os.Remove(p.log)
	return p.Wait()
}

// Run is Try for a command that must succeed.
func (h *Host) Run(argv ...string) string {
	h.t.Helper()
	r := h.Try(argv...)
	if r.Code != 0 {
		h.t.Fatalf("%s: %q exited with %d:\n%s", h.Name, argv, r.Code, r.Output)
	}
	return r.Output
}

// Shell runs a script whose every command must succeed.
func (h *Host) Shell(script string) string {
	h.t.Helper()
	return h.Run("sh", "-ec", script)
}

func (h *Host) spawn(argv []string, namespaces uintptr) *Process {
	h.t.Helper()
	if h.systemd != nil {
		enter := append([]string{"--all", "--target", strconv.Itoa(h.systemd.Pid())}, argv...)
		Must(h.t, os.MkdirAll(h.cgroup+"/system/lab", 0o755)) // systemd removes it whenever it is empty
		return h.launch(argv, exec.Command("nsenter", enter...), "system/lab", &syscall.SysProcAttr{})
	}
	cmd := &exec.Cmd{Path: h.lookPath(argv[0]), Args: argv, Dir: "/"}
	return h.launch(argv, cmd, "main", &syscall.SysProcAttr{Chroot: h.Path("/"), Cloneflags: namespaces})
}

func (h *Host) lookPath(name string) string {
	for _, dir := range []string{"/usr/local/bin/", "/usr/sbin/", "/usr/bin/"} {
		if !strings.Contains(name, "/") && h.Exists(dir+name) {
			return dir + name
		}
	}
	return name
}

func (h *Host) launch(argv []string, cmd *exec.Cmd, cgroup string, attr *syscall.SysProcAttr) *Process {
	h.t.Helper()
	log, err := os.CreateTemp(h.dir, "log")
	Must(h.t, err)
	defer log.Close()
	if attr.Setsid = true; !Native() {
		group, err := os.Open(h.cgroup + "/" + cgroup)
		Must(h.t, err)
		defer group.Close()
		attr.UseCgroupFD, attr.CgroupFD = true, int(group.Fd())
	}
	cmd.SysProcAttr, cmd.Stdout, cmd.Stderr = attr, log, log
	Must(h.t, h.ns.do(func() error {
		// QEMU translates code anew for each address that it is loaded at.
		if !h.Randomize && !Native() {
			_, _, _ = syscall.RawSyscall(syscall.SYS_PERSONALITY, addrNoRandomize, 0, 0)
		}
		if h.beforeFork != nil {
			if err := h.beforeFork(); err != nil {
				return err
			}
		}
		return cmd.Start()
	}))
	p := &Process{host: h, argv: argv, cmd: cmd, log: log.Name(), done: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // the exit code is in cmd.ProcessState
		close(p.done)
	}()
	return p
}

func (p *Process) showOnFailure() *Process {
	p.host.t.Cleanup(func() {
		if p.host.t.Failed() {
			var lines []string
			for line := range strings.Lines(p.Output()) {
				if !noise.MatchString(line) {
					lines = append(lines, line)
				}
			}
			p.host.t.Logf("%s: %.80s:\n%s", p.host.Name, strings.Join(p.argv, " "), strings.Join(lines[max(0, len(lines)-*logLines):], ""))
		}
	})
	return p
}

// Pid is the process's number in the guest.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Output is all that the process has printed so far.
func (p *Process) Output() string {
	out, _ := os.ReadFile(p.log)
	return string(out)
}

// Running reports whether the process has yet to end.
func (p *Process) Running() bool {
	select {
	case <-p.done:
		return false
	default:
		return true
	}
}

// Signal sends sig to the process.
func (p *Process) Signal(sig syscall.Signal) {
	p.host.t.Helper()
	Must(p.host.t, p.cmd.Process.Signal(sig))
}

// Stop sends sig and waits for the end.
func (p *Process) Stop(sig syscall.Signal) Result {
	p.host.t.Helper()
	p.Signal(sig)
	return p.Wait()
}

// Wait returns once the process has ended, and ends the test if it doesn't.
func (p *Process) Wait() Result {
	p.host.t.Helper()
	select {
	case <-p.done:
	case <-time.After(3 * *patience):
		p.host.t.Fatalf("%s: %q did not end; it said:\n%s", p.host.Name, p.argv, p.Output())
	}
	return Result{Output: p.Output(), Code: p.cmd.ProcessState.ExitCode()}
}
