// Package proc starts, identifies and reaps processes.
//
// A process has one Reaper, and it alone waits for children, which is what PID 1 must do.
// So nothing else in the product may use os/exec.
package proc

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Reaper starts children, and collects them and every orphan below them.
type Reaper struct {
	mu       sync.Mutex // held from fork to registration, so that no exit goes unclaimed
	children map[int]*Child
}

// NewReaper starts reaping, for the rest of the process's life.
func NewReaper() (*Reaper, error) {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return nil, fmt.Errorf("becoming a subreaper: %w", err)
	}
	r := &Reaper{children: map[int]*Child{}}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, unix.SIGCHLD)
	go func() {
		for {
			for r.reapOne() {
			}
			<-exits
		}
	}()
	return r, nil
}

func (r *Reaper) reapOne() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	var status unix.WaitStatus
	pid, err := unix.Wait4(-1, &status, unix.WNOHANG, nil)
	if pid <= 0 {
		return errors.Is(err, unix.EINTR)
	}
	if child, ok := r.children[pid]; ok {
		delete(r.children, pid)
		child.stat.Close()
		// An orphaned addconn would feed the next pluto. The group's number stays reserved while it has members.
		if !child.detached {
			_ = unix.Kill(-pid, unix.SIGKILL)
		}
		child.exit = Exit{Code: status.ExitStatus()}
		if status.Signaled() {
			child.exit.Signal = status.Signal()
		}
		close(child.done)
	}
	return true
}

// A Spec describes a child.
type Spec struct {
	Path string
	Args []string // with the program's name first
	Env  []string
	// Files are its descriptors from 1 up. Its input is empty.
	Files []*os.File
	// Prepare, if set, runs on the thread that forks the child, and that thread is used for nothing else.
	Prepare func() error
	// Detach gives the child a session of its own and lets it outlive us. Otherwise it dies when we do.
	Detach bool
}

// A Child leads a process group, which is killed when the child ends.
type Child struct {
	Pid int

	reaper   *Reaper
	detached bool
	done     chan struct{}
	exit     Exit
	// stat stays open for Running, under the reaper's lock.
	stat *os.File
}

// Start runs a child.
func (r *Reaper) Start(spec Spec) (*Child, error) {
	child := &Child{reaper: r, detached: spec.Detach, done: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The parent-death signal follows the thread, not the process, so the thread has to stay.
		runtime.LockOSThread()
		var err error
		if spec.Prepare == nil {
			defer runtime.UnlockOSThread()
		} else {
			err = spec.Prepare()
		}
		if err == nil {
			err = r.fork(spec, child)
		}
		started <- err
		if err == nil {
			<-child.done
		}
	}()
	if err := <-started; err != nil {
		return nil, fmt.Errorf("starting %s: %w", spec.Path, err)
	}
	return child, nil
}

func (r *Reaper) fork(spec Spec, child *Child) error {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	defer null.Close()
	attr := &syscall.ProcAttr{Env: spec.Env, Files: []uintptr{null.Fd()}, Sys: &syscall.SysProcAttr{Setpgid: true, Pdeathsig: unix.SIGKILL}}
	if spec.Detach {
		attr.Sys = &syscall.SysProcAttr{Setsid: true}
	}
	for _, file := range spec.Files {
		attr.Files = append(attr.Files, file.Fd())
	}
	defer runtime.KeepAlive(spec.Files)
	r.mu.Lock()
	defer r.mu.Unlock()
	if child.Pid, err = syscall.ForkExec(spec.Path, spec.Args, attr); err == nil {
		r.children[child.Pid] = child
		child.stat, _ = os.Open(statPath(child.Pid)) // if this fails, Running tries again
	}
	return err
}

// Done is closed once the child has ended.
func (c *Child) Done() <-chan struct{} { return c.done }

// Running reports whether the child has yet to begin its exit. If so, a socket that it has closed was not closed by its death.
func (c *Child) Running() bool {
	c.reaper.mu.Lock()
	defer c.reaper.mu.Unlock()
	if c.reaper.children[c.Pid] != c {
		return false
	}
	if c.stat == nil {
		c.stat, _ = os.Open(statPath(c.Pid)) // a nil file fails the read
	}
	var text [1024]byte
	n, _ := c.stat.ReadAt(text[:], 0)
	stat, err := parseStat(c.Pid, string(text[:n]))
	// With the /proc of another PID namespace, the number would be a stranger's.
	return err == nil && !stat.Exiting && stat.Parent == os.Getpid()
}

// Wait returns how the child ended.
func (c *Child) Wait() Exit {
	<-c.done
	return c.exit
}

// Kill sends SIGKILL to the child's group, unless the child has been reaped and its number may be another's.
func (c *Child) Kill() {
	c.reaper.mu.Lock()
	defer c.reaper.mu.Unlock()
	if c.reaper.children[c.Pid] == c {
		_ = unix.Kill(-c.Pid, unix.SIGKILL)
		_ = unix.Kill(c.Pid, unix.SIGKILL) // in case it has left the group
	}
}

// Exit is how a process ended: by Signal, or if that is zero, with Code.
type Exit struct {
	Code   int
	Signal syscall.Signal
}

func (e Exit) String() string {
	if e.Signal != 0 {
		return "was killed by " + unix.SignalName(e.Signal)
	}
	return fmt.Sprint("exited with status ", e.Code)
}
