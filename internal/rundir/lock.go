package rundir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/proc"
)

const stockPluto = "pluto"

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
	remedy := "stop that first"
	if e.Owner == stockPluto {
		remedy = `"pluto-supervisor doctor" says how to switch without losing its tunnels`
	}
	return fmt.Sprintf("%s is in use by %s (%s): %s; or choose another --rundir", e.Dir, e.Owner, pid, remedy)
}

// A Lock is the sole right to a run directory. It lasts until Close, or until the process ends in any way.
type Lock struct {
	Dir
	// directory bears the lock itself, so that removing files in it lets no second owner in.
	directory *os.File

	mu sync.Mutex
	// file is locked too, since that is all that earlier releases look at.
	file *os.File
	// child is the identity of the last pluto.
	child []byte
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
	directory, err := os.Open(string(dir))
	if err != nil {
		return nil, fmt.Errorf("locking the run directory: %w: run as root, or choose a writable --rundir", err)
	}
	l := &Lock{Dir: dir, directory: directory}
	// Some network file systems can't lock a directory, and the file must do.
	if err = flock(directory); !errors.Is(err, unix.EWOULDBLOCK) {
		err = l.lockTheFile()
	}
	if errors.Is(err, unix.EWOULDBLOCK) {
		pid, alive := listener(dir.API())
		if !alive {
			pid = dir.namedPid()
		}
		err = &BusyError{dir, "pluto-supervisor", pid}
	} else if err == nil {
		err = dir.checkStock(ownGate)
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

func flock(file *os.File) error { return unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB) }

func (l *Lock) lockTheFile() error {
	file, err := bounded.Open(l.lockFile(), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if _, refused := errors.AsType[*bounded.Refusal](err); refused {
		return fmt.Errorf("locking the run directory: %w", err)
	}
	if err != nil {
		return fmt.Errorf("locking the run directory: %w: run as root, or choose a writable --rundir", err)
	}
	if err := flock(file); err != nil {
		file.Close()
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.file.Close()
	l.file = file
	return nil
}

func (d Dir) checkStock(ownGate bool) error {
	if !ownGate {
		if pid, alive := listener(d.Gate()); alive {
			return &BusyError{d, stockPluto, pid}
		}
	}
	// Its socket may have been removed. But a pid from an earlier boot may name the pluto of another directory.
	pid := d.namedPid()
	stat, err := proc.ReadStat(pid)
	if err == nil && pid != os.Getpid() && stat.Name == "pluto" && stat.State != 'Z' &&
		!proc.SameFile(fmt.Sprintf("/proc/%d/exe", pid), "/proc/self/exe") &&
		proc.SameFile(fmt.Sprintf("/proc/%d/root/%s", pid, rundirOf(proc.Args(pid))), string(d)) {
		return &BusyError{d, stockPluto, pid}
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
	text, _ := bounded.Note.Read(d.PidFile()) // what can't be read names no process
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
	if text, err := bounded.Note.Read(l.childFile()); err == nil && json.Unmarshal(text, &id) == nil {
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
		os.RemoveAll(l.API()), l.ClearPrivate(), os.MkdirAll(l.State(), 0o700), os.RemoveAll(l.PidFile()), l.writePidFile())
}

func (l *Lock) writePidFile() error {
	return WriteFile(l.PidFile(), fmt.Appendln(nil, os.Getpid()), 0o444)
}

// OwnFiles lists what Restore brings back.
func (l *Lock) OwnFiles() []string {
	return []string{l.lockFile(), l.PidFile(), l.State(), l.Private()}
}

// Restore makes those of our files anew that another process has removed. What stands in their place stays.
func (l *Lock) Restore() error {
	var errs []error
	if Missing(l.lockFile()) {
		errs = append(errs, l.lockTheFile())
	}
	if Missing(l.PidFile()) {
		errs = append(errs, l.writePidFile())
	}
	if Missing(l.State()) {
		errs = append(errs, os.Mkdir(l.State(), 0o700))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if Missing(l.Private()) {
		errs = append(errs, os.Mkdir(l.Private(), 0o700), WriteFile(l.childFile(), l.child, 0o600))
	}
	return errors.Join(errs...)
}

// Missing reports whether there is nothing at a path.
func Missing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// ClearPrivate makes an empty directory for a new pluto. The last one must have ended.
func (l *Lock) ClearPrivate() error {
	l.mu.Lock()
	defer l.mu.Unlock()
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
	l.mu.Lock()
	defer l.mu.Unlock()
	l.child = text
	return WriteFile(l.childFile(), text, 0o600)
}

// Gone reports whether the directory has been removed from under us. What is at its path now is somebody else's.
func (l *Lock) Gone() bool {
	ours, err := l.directory.Stat()
	there, statErr := os.Stat(string(l.Dir))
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
func (l *Lock) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.file.Close()
	return l.directory.Close()
}
