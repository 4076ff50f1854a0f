package proc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

var reaper = sync.OnceValue(func() *Reaper {
	r, err := NewReaper()
	if err != nil {
		panic(err)
	}
	return r
})

func TestNoExitIsLost(t *testing.T) {
	var all sync.WaitGroup
	for code := 1; code <= 50; code++ {
		all.Go(func() {
			_, err := reaper().Run(t.Context(), "/bin/sh", "-c", fmt.Sprint("echo why >&2; exit ", code))
			if failure, ok := errors.AsType[*Failure](err); !ok || failure.Exit.Code != code || failure.Output != "why\n" {
				t.Errorf("exit %d gives %v", code, err)
			}
		})
	}
	all.Wait()
}

func TestAChildsGroupEndsWithItAndIsReaped(t *testing.T) {
	out, err := reaper().Run(t.Context(), "/bin/sh", "-c", "sleep 600 & echo $!")
	pid, _ := strconv.Atoi(strings.TrimSpace(out))
	if err != nil || pid == 0 {
		t.Fatal(out, err)
	}
	for deadline := time.Now().Add(time.Minute); syscall.Kill(pid, 0) == nil; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the orphan is still there")
		}
	}
}

func TestRunEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if _, err := reaper().Run(ctx, "/bin/sleep", "600"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("have %v", err)
	}
}

func TestChildrenNeverSeeSystemd(t *testing.T) {
	t.Setenv("NOTIFY_SOCKET", "/x")
	t.Setenv("WATCHDOG_USEC", "1")
	t.Setenv("KEPT", "yes")
	if out, err := reaper().Run(t.Context(), "/bin/sh", "-c", "echo $NOTIFY_SOCKET$WATCHDOG_USEC$KEPT"); err != nil || out != "yes\n" {
		t.Errorf("have %q, %v", out, err)
	}
}

func TestAWaitWithATimeoutIsToldFromOneWithout(t *testing.T) {
	fifo := t.TempDir() + "/fifo"
	if err := syscall.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	for script, ends := range map[string]bool{"exec sleep 600": true, "exec cat >/dev/null " + fifo: false} {
		child, err := reaper().Start(Spec{Path: "/bin/sh", Args: []string{"sh", "-c", script}, Env: Environ()})
		if err != nil {
			t.Fatal(err)
		}
		defer child.Kill()
		for deadline := time.Now().Add(time.Minute); ; time.Sleep(time.Millisecond) {
			a, err := Observe(child.Pid)
			if err == nil && a.Stat.Name != "sh" && a.Stat.State == 'S' && a.WaitEnds == ends {
				break
			}
			if time.Now().After(deadline) {
				t.Fatalf("%s: have %+v, %v", script, a, err)
			}
		}
	}
	for call, want := range map[string]bool{
		fmt.Sprint(syscall.SYS_FUTEX, " 0x1 0x80 0x2 0x0 0x0 0x0 0x7 0x8"):                     false,
		fmt.Sprint(syscall.SYS_PPOLL, " 0x1 0x1 0x7ffe0000 0x0 0x0 0x0 0x7 0x8"):               true,
		fmt.Sprint(syscall.SYS_EPOLL_PWAIT, " 0x1 0x1 0x1 0x1388 0x0 0x0 0x7 0x8"):             true,
		fmt.Sprint(syscall.SYS_EPOLL_PWAIT, " 0x1 0x1 0x1 0xffffffffffffffff 0x0 0x0 0x7 0x8"): false,
	} {
		if hasTimeout(call) != want {
			t.Errorf("%s: want %v", call, want)
		}
	}
}

func FuzzStat(f *testing.F) {
	own, _ := os.ReadFile("/proc/self/stat")
	f.Add(string(own))
	f.Add("1 (a) S (b) R 2" + strings.Repeat(" 3", 30))
	f.Fuzz(func(t *testing.T, text string) {
		if stat, err := parseStat(1, text); err == nil && !strings.Contains(text, "("+stat.Name+")") {
			t.Errorf("%q gives %+v", text, stat)
		}
	})
}

// The gate takes the end of a reply for whole if pluto is running afterwards.
func TestAChildWhoseDeathClosedAFileIsNotRunning(t *testing.T) {
	for range 100 {
		reader, writer, err := os.Pipe()
		if err != nil {
			t.Fatal(err)
		}
		child, err := reaper().Start(Spec{Path: "/bin/sleep", Args: []string{"sleep", "600"}, Files: []*os.File{writer}})
		if writer.Close(); err != nil || !child.Running() {
			t.Fatalf("a sleeping child is not running: %v", err)
		}
		child.Kill()
		if _, _ = reader.Read(make([]byte, 1)); child.Running() {
			t.Fatal("a child is running after its death has closed its pipe")
		}
		reader.Close()
	}
}
