// Package rundir owns a run directory: one lock, and files that are removed only when their owner is provably dead.
package rundir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/proc"
)

// Default is Libreswan's own run directory.
const Default = "/run/pluto"

// A Dir is the absolute path of a run directory.
type Dir string

func (d Dir) join(names ...string) string { return filepath.Join(string(d), filepath.Join(names...)) }

// Gate is the control socket that clients know as pluto's.
func (d Dir) Gate() string { return d.join("pluto.ctl") }

// PidFile holds the supervisor's pid, because callers use it to mean "stop this service".
func (d Dir) PidFile() string { return d.join("pluto.pid") }

// API is the supervisor's own socket.
func (d Dir) API() string { return d.join("supervisor.sock") }

// State is the directory of what outlives pluto.
func (d Dir) State() string { return d.join("state") }

// Private is pluto's own run directory, and holds our scratch files.
func (d Dir) Private() string { return d.join("child") }

// PlutoSocket is pluto's real control socket.
func (d Dir) PlutoSocket() string { return d.join("child", "pluto.ctl") }

// DirectSocket is a second name for PlutoSocket, while tunnels are being recovered.
func (d Dir) DirectSocket() string { return d.join("child", "real.ctl") }

// Recorder is where whack and addconn are made to send requests that no pluto is to see.
func (d Dir) Recorder() string { return d.join("child", "tape.ctl") }

func (d Dir) lockFile() string  { return d.join("supervisor.lock") }
func (d Dir) childFile() string { return d.join("child", "identity") }

// CheckLength reports a directory whose sockets' paths would not fit a socket address.
func (d Dir) CheckLength() error {
	const limit = len(unix.RawSockaddrUnix{}.Path) - 1
	if excess := max(len(d.API()), len(d.PlutoSocket())) - limit; excess > 0 {
		return fmt.Errorf("the run directory %s is %d bytes too long for the sockets in it: choose a shorter --rundir", d, excess)
	}
	return nil
}

// A BusyError means that the directory has a live owner.
type BusyError struct {
	Dir   Dir
	Owner string
	Pid   int // zero if the owner is in another PID namespace
}

func (e *BusyError) Error() string {
	pid := "in another PID namespace"
	if e.Pid > 0 {
		pid = fmt.Sprint("pid ", e.Pid)
	}
	return fmt.Sprintf("%s is in use by %s (%s): stop that first, or choose another --rundir", e.Dir, e.Owner, pid)
}

// A Lock is the sole right to a run directory. It lasts until Close, or until the process ends in any way.
type Lock struct {
	Dir
	file *os.File
}

// Acquire makes the directory if need be and locks it, unless a supervisor or a stock pluto lives there.
// It removes nothing. ownGate says that the caller has inherited the control socket, so that it is no sign of a pluto.
func Acquire(dir Dir, ownGate bool) (*Lock, error) {
	if err := dir.CheckLength(); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(string(dir), 0o755); err != nil {
		return nil, fmt.Errorf("making the run directory: %w: run as root, or choose a writable --rundir", err)
	}
	file, err := os.OpenFile(dir.lockFile(), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, fmt.Errorf("locking the run directory: %w: run as root, or choose a writable --rundir", err)
	}
	if err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		pid, alive := listener(dir.API())
		if !alive {
			pid = dir.namedPid()
		}
		err = &BusyError{dir, "pluto-supervisor", pid}
	} else if err == nil {
		err = dir.checkStock(ownGate)
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return &Lock{dir, file}, nil
}

func (d Dir) checkStock(ownGate bool) error {
	if !ownGate {
		if pid, alive := listener(d.Gate()); alive {
			return &BusyError{d, "pluto", pid}
		}
	}
	// Its socket may have been removed. But a pid from an earlier boot may name the pluto of another directory.
	pid := d.namedPid()
	stat, err := proc.ReadStat(pid)
	if err == nil && pid != os.Getpid() && stat.Name == "pluto" && stat.State != 'Z' &&
		!proc.SameFile(fmt.Sprintf("/proc/%d/exe", pid), "/proc/self/exe") &&
		proc.SameFile(fmt.Sprintf("/proc/%d/root/%s", pid, rundirOf(proc.Args(pid))), string(d)) {
		return &BusyError{d, "pluto", pid}
	}
	return nil
}

func rundirOf(args []string) string {
	dir := Default
	for i, arg := range args {
		if value, ok := strings.CutPrefix(arg, "--rundir="); ok {
			dir = value
		} else if arg == "--rundir" && i+1 < len(args) {
			dir = args[i+1]
		}
	}
	return dir
}

// namedPid is the number in the pid file, or zero.
func (d Dir) namedPid() int {
	if info, err := os.Lstat(d.PidFile()); err != nil || !info.Mode().IsRegular() || info.Size() > 32 {
		return 0
	}
	text, _ := os.ReadFile(d.PidFile())
	return parsePid(string(text))
}

func parsePid(text string) int {
	pid, err := strconv.ParseInt(strings.TrimSpace(text), 10, 32)
	if err != nil {
		return 0
	}
	return max(0, int(pid))
}

// listener reports whether a process listens on the socket, and which. It sends nothing.
func listener(path string) (pid int, alive bool) {
	for _, kind := range []int{unix.SOCK_STREAM, unix.SOCK_SEQPACKET} {
		fd, err := unix.Socket(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			continue
		}
		err = unix.Connect(fd, &unix.SockaddrUnix{Name: path})
		if cred, credErr := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); credErr == nil {
			pid = int(cred.Pid)
		}
		unix.Close(fd)
		if err == nil || errors.Is(err, unix.EAGAIN) { // a full backlog is a frozen owner
			return pid, true
		}
	}
	return 0, false
}

// EndLeftover kills the pluto of an earlier supervisor if it is provably that, and returns its pid, or zero.
func (l *Lock) EndLeftover() (int, error) {
	var id proc.Identity
	if text, err := os.ReadFile(l.childFile()); err == nil && json.Unmarshal(text, &id) == nil {
		if killed, err := id.Kill(); killed {
			return id.Pid, err
		}
	}
	if pid, alive := listener(l.PlutoSocket()); alive {
		return 0, &BusyError{l.Dir, "the pluto of an earlier supervisor", pid}
	}
	return 0, nil
}

// Occupy replaces the last owner's files with ours.
func (l *Lock) Occupy() error {
	return errors.Join(
		os.RemoveAll(l.API()), l.ClearPrivate(), os.MkdirAll(l.State(), 0o700), os.RemoveAll(l.PidFile()),
		WriteFile(l.PidFile(), fmt.Appendln(nil, os.Getpid()), 0o444))
}

// ClearPrivate makes an empty directory for a new pluto. The last one must have ended.
func (l *Lock) ClearPrivate() error {
	return errors.Join(os.RemoveAll(l.Private()), os.Mkdir(l.Private(), 0o700))
}

// NoteChild records pluto's identity for EndLeftover.
func (l *Lock) NoteChild(pid int) error {
	id, err := proc.Identify(pid)
	if err != nil {
		return err
	}
	text, err := json.Marshal(id)
	if err != nil {
		return err
	}
	return WriteFile(l.childFile(), text, 0o600)
}

// Gone reports whether the directory has been removed from under us. What is at its path now is somebody else's.
func (l *Lock) Gone() bool {
	ours, err := l.file.Stat()
	there, statErr := os.Stat(l.lockFile())
	return errors.Is(statErr, fs.ErrNotExist) || err == nil && statErr == nil && !os.SameFile(ours, there)
}

// Vacate removes the files of a running supervisor, the gate's only if withGate. The state stays, and so does
// the lock's file: a process that had opened it could otherwise lock a file that a third has replaced.
func (l *Lock) Vacate(withGate bool) error {
	if l.Gone() {
		return nil
	}
	err := errors.Join(os.RemoveAll(l.API()), os.RemoveAll(l.Private()), os.RemoveAll(l.PidFile()))
	if withGate {
		err = errors.Join(err, os.RemoveAll(l.Gate()))
	}
	return err
}

// Close gives up the lock.
func (l *Lock) Close() error { return l.file.Close() }

// WriteFile replaces a file in one step. It doesn't sync: nothing in a run directory is of use after a reboot.
func WriteFile(path string, content []byte, mode os.FileMode) error {
	temp := path + ".new"
	_ = os.Remove(temp)
	err := os.WriteFile(temp, content, mode)
	if err == nil {
		err = os.Rename(temp, path)
	}
	if err != nil {
		_ = os.Remove(temp)
	}
	return err
}
