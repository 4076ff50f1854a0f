package proc

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// An Activity is what a process's main thread is doing.
type Activity struct {
	Stat     Stat
	Children []Stat
	// DumpingCore is set while the kernel writes the core dump of a process that has crashed.
	DumpingCore bool
	// WaitEnds is set if it sleeps in a system call that has a timeout, as a name lookup does, or if the kernel won't say in which.
	WaitEnds bool
	// Awaited differs from one wait to the next: each script is a new child, and each lookup has a new socket.
	Awaited Awaited
}

// Awaited tells a process's children and sockets from those that it had at another time.
type Awaited struct {
	children, sockets uint64
}

// Observe looks at a process. After an error nothing is known of it.
func Observe(pid int) (Activity, error) {
	stat, statErr := ReadStat(pid)
	status, statusErr := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	children, childrenErr := Children(pid)
	a := Activity{Stat: stat, Children: children, DumpingCore: strings.Contains(string(status), "\nCoreDumping:\t1")}
	for _, child := range children {
		a.Awaited.children += uint64(child.Pid)
	}
	if stat.State == 'S' {
		call, err := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", pid))
		a.WaitEnds = err != nil || hasTimeout(string(call))
	}
	if a.WaitEnds {
		a.Awaited.sockets = sumOfSockets(pid)
	}
	return a, errors.Join(statErr, statusErr, childrenErr)
}

// Children lists the live children of a process's main thread.
func Children(pid int) ([]Stat, error) {
	list, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", pid))
	if errors.Is(err, fs.ErrNotExist) { // not every kernel has that file
		return slices.DeleteFunc(All(), func(s Stat) bool { return s.Parent != pid }), nil
	}
	return live(strings.Fields(string(list))), err
}

// sumOfSockets adds up the sockets' inode numbers, of which the kernel deals a new one to each.
func sumOfSockets(pid int) (sum uint64) {
	dir := fmt.Sprintf("/proc/%d/fd/", pid)
	entries, _ := os.ReadDir(dir) // with none, one wait looks like the next
	for _, entry := range entries {
		target, _ := os.Readlink(dir + entry.Name())
		if number, ok := strings.CutPrefix(target, "socket:["); ok {
			inode, _ := strconv.ParseUint(strings.TrimSuffix(number, "]"), 10, 64)
			sum += inode
		}
	}
	return sum
}

// A timeout says which argument of a system call limits its wait, and which value of it means for ever.
type timeout struct {
	argument int
	never    uint64
}

// The kinds of timeout: a pointer to a time, a number of milliseconds, or none needed because the call always ends.
func pointerAt(argument int) timeout      { return timeout{argument, 0} }
func millisecondsAt(argument int) timeout { return timeout{argument, math.MaxUint32} }

var alwaysEnds = timeout{argument: -1}

var timeouts = map[int]timeout{
	unix.SYS_PPOLL: pointerAt(2), unix.SYS_PSELECT6: pointerAt(4), unix.SYS_FUTEX: pointerAt(3), unix.SYS_EPOLL_PWAIT: millisecondsAt(3),
	unix.SYS_NANOSLEEP: alwaysEnds, unix.SYS_CLOCK_NANOSLEEP: alwaysEnds, unix.SYS_CONNECT: alwaysEnds, unix.SYS_RESTART_SYSCALL: alwaysEnds,
}

// hasTimeout reads /proc/PID/syscall: "running", or the call's number and then its arguments in hex.
func hasTimeout(call string) bool {
	fields := strings.Fields(call)
	if len(fields) < 7 {
		return len(fields) > 0 && fields[0] == "running"
	}
	number, _ := strconv.Atoi(fields[0])
	t, known := timeouts[number]
	if !known {
		t, known = olderTimeouts[number]
	}
	if !known || t == alwaysEnds {
		return known
	}
	value, _ := strconv.ParseUint(fields[1+t.argument], 0, 64)
	if t.never != 0 {
		value = uint64(uint32(value)) // an int, whose upper half in the register means nothing
	}
	return value != t.never
}
