package test

import (
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// The netlink groups, as /proc/net/netlink shows them, by which our watchers' sockets are known.
const xfrmWatcher, addressWatcher = "0000000e", "00000551"

// failWatcher makes the next read of a watcher's socket return an error.
func (g *gateway) failWatcher(family int, groups string) {
	g.t.Helper()
	var port uint64
	lab.Eventually(g.t, func() (err error) {
		for line := range strings.Lines(g.Run("cat", "/proc/net/netlink")) {
			if f := strings.Fields(line); f[1] == fmt.Sprint(family) && f[3] == groups {
				port, err = strconv.ParseUint(f[2], 10, 32)
				return err
			}
		}
		return fmt.Errorf("no socket has the groups %s", groups)
	})
	errno := -int32(unix.EIO)
	body := append(binary.NativeEndian.AppendUint32(nil, uint32(errno)), make([]byte, unix.SizeofNlMsghdr)...)
	message, err := netlink.Message{Header: netlink.Header{Length: uint32(unix.SizeofNlMsghdr + len(body)), Type: netlink.Error}, Data: body}.MarshalBinary()
	lab.Must(g.t, err)
	lab.Must(g.t, g.Do(func() error {
		fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, family)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		return unix.Sendto(fd, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Pid: uint32(port)})
	}))
}

func TestAWatcherThatEndsShowsAndIsRestarted(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.supervise()
		cable{}.add(p.a, p.b)
		p.a.whack("--name", cable{}.name(), "--route")
		p.a.await("converged")
		down := func(s status.Status) bool { return hasProblem(s, status.ProblemWatcher) }
		up := func(s status.Status) bool { return !down(s) }

		p.a.failWatcher(unix.NETLINK_XFRM, xfrmWatcher)
		p.a.awaitStatus("the problem", down)
		p.a.Run("ip", "xfrm", "policy", "flush")
		p.a.awaitStatus("no such problem", up)
		p.a.awaitKernel("the trap", func(k lab.Kernel) bool { return !k.Matching("tmpl").Empty() })
		wantNoText(t, p.a.daemon.Output(), "fenced")
		wantText(t, p.a.Run("cat", "/proc/net/netlink"), xfrmWatcher)
	})
}

func TestTheAddressWatcherIsRestarted(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	g := alone(t, lab.V5)
	// Pluto's own watcher of addresses would look just like ours, so this one never gets to open it.
	g.launch(g.wrapPluto("sleep 600")...)
	g.awaitStatus("anything", func(status.Status) bool { return true })
	g.failWatcher(unix.NETLINK_ROUTE, addressWatcher)
	g.awaitStatus("the problem", func(s status.Status) bool { return hasProblem(s, status.ProblemWatcher) })
	g.awaitStatus("no such problem", func(s status.Status) bool { return !hasProblem(s, status.ProblemWatcher) })
	wantText(t, g.Run("cat", "/proc/net/netlink"), addressWatcher)
}

func TestTheHoldsWatcherIsRestarted(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	g := alone(t, lab.V5)
	g.stock() // without a pluto the hold looks each second anyway, with a new socket
	hold := g.Start("pluto-supervisor", "hold")
	g.failWatcher(unix.NETLINK_XFRM, xfrmWatcher)
	g.awaitLog(hold, "input/output error")
	g.awaitLog(hold, "are heard again")
}

const tcpOnly = "listen-udp=no\n\tlisten-tcp=yes"

func TestCleanupSeesAPlutoWithoutUDP(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.setup(tcpOnly)
		g.stock()
		cleanup := []string{"pluto-supervisor", "cleanup", "--dry-run", "--rundir", "/run/elsewhere"}
		wantFailure(t, g.Try(cleanup...), "an IKE daemon")

		// A monitor hears the same broadcasts as pluto, and is no IKE daemon.
		g.daemon.Stop(syscall.SIGKILL)
		g.Start("ip", "xfrm", "monitor")
		lab.Throughout(t, time.Second, func() error {
			g.Run(cleanup...)
			return nil
		})
	})
}

// The tunnel is made by hand, behind the connection's guard, so that the kernel needs no ESP in TCP.
func TestTheHoldSeesAPlutoWithoutUDP(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		lines := p.subnets(0)
		if v == lab.V4 { // it finds its own end only by a port that it listens on
			lines = append(lines, "enable-tcp=yes", "leftikeport=4500")
		}
		p.configure("ondemand", lines...)
		p.a.setup(tcpOnly)
		p.a.superviseInContainer()
		p.a.await("converged")
		p.a.Shell(plantSA + "\n" + fmt.Sprintf(`ip xfrm state add src 192.0.2.2 dst 192.0.2.1 proto esp spi 0x7702 reqid 7 mode tunnel %s
			ip xfrm policy update src %v dst %v dir out priority 9 tmpl src 192.0.2.1 dst 192.0.2.2 proto esp reqid 7 mode tunnel
			ip xfrm policy update src %[3]v dst %[2]v dir in priority 9 tmpl src 192.0.2.2 dst 192.0.2.1 proto esp reqid 7 mode tunnel`,
			plantedKey, p.a.Subnet(0), p.b.Subnet(0)))
		hold := p.a.Start("pluto-supervisor", "hold")
		p.a.awaitLog(hold, "holding")
		lab.Throughout(t, 3*time.Second, func() error {
			if strings.Contains(hold.Output(), "pluto has gone") {
				return fmt.Errorf("the hold says: %s", hold.Output())
			}
			return nil
		})
		p.a.killContainer()
		p.a.awaitLog(hold, "pluto has gone")
	})
}
