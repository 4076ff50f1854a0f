package lab

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// A netns is a network namespace that lives as long as its test.
type netns struct {
	t    testing.TB
	file *os.File
}

func newNetns(t testing.TB) *netns {
	t.Helper()
	ns := &netns{t: t}
	Must(t, onSpareThread(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
			ns.file, err = os.Open("/proc/thread-self/ns/net")
		}
		return err
	}))
	t.Cleanup(func() { ns.file.Close() })
	return ns
}

// path names the namespace for other programs.
func (ns *netns) path() string {
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.file.Fd())
}

// do runs f inside the namespace. Sockets and processes that it makes stay there.
func (ns *netns) do(f func() error) error {
	return onSpareThread(func() error {
		if err := unix.Setns(int(ns.file.Fd()), unix.CLONE_NEWNET); err != nil {
			return err
		}
		return f()
	})
}

// feed runs a program of the guest's own root in the namespace, with script as its input.
func (ns *netns) feed(script string, argv ...string) {
	ns.t.Helper()
	Must(ns.t, ns.do(func() error {
		cmd := exec.Command(argv[0], argv[1:]...)
		cmd.Stdin = strings.NewReader(script)
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w: %s\n%s", argv[0], err, out, script)
		}
		return nil
	}))
}

// ip runs one ip(8) command for each line.
func (ns *netns) ip(lines ...string) {
	ns.t.Helper()
	ns.feed(strings.Join(lines, "\n")+"\n", "ip", "-batch", "-")
}

func (ns *netns) sysctl(name, value string) {
	ns.t.Helper()
	Must(ns.t, ns.do(func() error { return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) }))
}

// forward makes the namespace a router whose IPv6 addresses are usable at once.
func (ns *netns) forward() {
	ns.t.Helper()
	ns.sysctl("ipv4/ip_forward", "1")
	ns.sysctl("ipv6/conf/all/forwarding", "1")
	ns.sysctl("ipv6/conf/default/accept_dad", "0")
}

// onSpareThread runs f on a thread that ends with it.
func onSpareThread(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		done <- f()
	}()
	return <-done
}

// The main thread never ends, so it must not be taken as a spare one.
func init() { runtime.LockOSThread() }

// pinUDPEncap keeps one ESP-in-UDP socket of each family open for ever. When the last one closes,
// the kernel patches its own receive path, and under emulation that has raced with traffic and panicked.
func pinUDPEncap() error {
	for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
		fd, err := unix.Socket(family, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		if err := unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_ENCAP, unix.UDP_ENCAP_ESPINUDP); err != nil {
			return err
		}
	}
	return nil
}
