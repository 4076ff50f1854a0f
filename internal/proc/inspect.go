package proc

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Stat is the part of /proc/PID/stat that we use.
type Stat struct {
	Pid, Parent int
	Name        string
	// State is the kernel's letter: R runnable, S sleeping, D in the kernel, T or t stopped, Z dead.
	State byte
	// CPU and Start are in clock ticks, Start since boot.
	CPU, Start uint64
	// Exiting is set from before the kernel closes the files of a process that ends.
	Exiting bool
}

// Stopped reports whether a signal or a debugger holds the process.
func (s Stat) Stopped() bool { return s.State == 'T' || s.State == 't' }

// ReadStat describes the main thread of a process.
func ReadStat(pid int) (Stat, error) {
	text, err := os.ReadFile(statPath(pid))
	if err != nil {
		return Stat{}, err
	}
	return parseStat(pid, string(text))
}

func statPath(pid int) string { return fmt.Sprintf("/proc/%d/task/%[1]d/stat", pid) }

func parseStat(pid int, text string) (Stat, error) {
	// The name may itself contain spaces and parentheses.
	open, end := strings.IndexByte(text, '('), strings.LastIndexByte(text, ')')
	fields := strings.Fields(text[end+1:])
	if open < 0 || end < open || len(fields) < 20 {
		return Stat{}, fmt.Errorf("unreadable stat of process %d", pid)
	}
	number := func(i int) uint64 {
		n, _ := strconv.ParseUint(fields[i], 10, 64)
		return n
	}
	const exitingFlag = 0x4
	return Stat{
		Pid: pid, Name: text[open+1 : end], State: fields[0][0], Parent: int(number(1)),
		CPU: number(11) + number(12), Start: number(19), Exiting: number(6)&exitingFlag != 0,
	}, nil
}

// All lists the live processes that we can see.
func All() []Stat {
	dir, err := os.Open("/proc")
	if err != nil {
		return nil
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(0)
	return live(names)
}

func live(pids []string) []Stat {
	var all []Stat
	for _, name := range pids {
		if pid, err := strconv.Atoi(name); err == nil {
			if stat, err := ReadStat(pid); err == nil && stat.State != 'Z' {
				all = append(all, stat)
			}
		}
	}
	return all
}

// Args returns a process's command line, or nil if it is hidden from us.
func Args(pid int) []string {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	if err != nil || len(text) == 0 {
		return nil
	}
	return strings.Split(strings.TrimSuffix(string(text), "\x00"), "\x00")
}

// Wchan names the kernel function in which a process sleeps.
func Wchan(pid int) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/wchan", pid))
	return string(text)
}

// SameFile reports whether two paths lead to one file. Below /proc/PID, that compares namespaces and programs.
func SameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// SeesOurFiles reports whether every absolute path leads a process to the file that it leads us to.
func SeesOurFiles(pid int) bool {
	dir := "/proc/" + strconv.Itoa(pid)
	return SameFile(dir+"/ns/mnt", "/proc/self/ns/mnt") && SameFile(dir+"/root", "/")
}

// BootID differs from one boot to the next.
func BootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id)), err
}

// An Identity names one process for all time, which a pid doesn't.
type Identity struct {
	Pid   int    `json:"pid"`
	Start uint64 `json:"start"`
	Boot  string `json:"boot"`
}

// Identify returns the identity of a live process.
func Identify(pid int) (Identity, error) {
	stat, statErr := ReadStat(pid)
	boot, bootErr := BootID()
	return Identity{Pid: pid, Start: stat.Start, Boot: boot}, errors.Join(statErr, bootErr)
}

// Kill ends that very process and its group, if it still lives, and reports whether it did.
func (id Identity) Kill() (bool, error) {
	alive := func() bool {
		now, err := Identify(id.Pid)
		stat, _ := ReadStat(id.Pid)
		return err == nil && now == id && stat.State != 'Z'
	}
	if id.Pid <= 1 || !alive() {
		return false, nil
	}
	_ = unix.Kill(-id.Pid, unix.SIGKILL)
	_ = unix.Kill(id.Pid, unix.SIGKILL)
	for deadline := time.Now().Add(10 * time.Second); alive(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			return true, fmt.Errorf("process %d survives SIGKILL", id.Pid)
		}
	}
	return true, nil
}
