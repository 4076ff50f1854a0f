package health

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/coreos/go-systemd/v22/dbus"
	"golang.org/x/sys/unix"
)

// Systemd speaks sd_notify. Without a service manager it does nothing.
type Systemd struct {
	mu       sync.Mutex
	extended time.Time
	status   string
}

// A message that systemd misses has no remedy here, and shows in the unit's state.
func notify(message string) { _, _ = daemon.SdNotify(false, message) }

// Present reports whether there is a service manager.
func (*Systemd) Present() bool { return os.Getenv("NOTIFY_SOCKET") != "" }

// Ready ends the unit's start.
func (*Systemd) Ready() { notify(daemon.SdNotifyReady) }

// Stopping announces the unit's end.
func (*Systemd) Stopping() { notify(daemon.SdNotifyStopping) }

// Watchdog says that the supervisor's loop has come round.
func (*Systemd) Watchdog() { notify(daemon.SdNotifyWatchdog) }

// WatchdogInterval is how often Watchdog is due, or zero for never.
func (*Systemd) WatchdogInterval() time.Duration {
	limit, _ := daemon.SdWatchdogEnabled(false)
	return limit / 3
}

// Status sets the line that systemctl shows.
func (s *Systemd) Status(text string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if text = strings.Join(strings.Fields(text), " "); text != s.status {
		s.status = text
		notify("STATUS=" + strings.ToValidUTF8(text, "?"))
	}
}

// Extend asks for more time to start or stop, because the work is getting on.
func (s *Systemd) Extend() {
	const more = 30 * time.Second
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.extended) > time.Second {
		s.extended = time.Now()
		notify(fmt.Sprint("EXTEND_TIMEOUT_USEC=", more.Microseconds()))
	}
}

// StopIsOrdered reports whether a signal to stop, which has just come, is an operator's order or the host's shutdown.
// Systemd sends the same signal for a restart, and when it gives the unit up, as after a start that took too long.
func (s *Systemd) StopIsOrdered(ctx context.Context) (bool, error) {
	if !s.Present() {
		return true, nil
	}
	conn, name, err := ownUnit(ctx)
	if err != nil {
		return false, err
	}
	defer conn.Close()
	units, err := conn.ListUnitsByNamesContext(ctx, []string{name})
	if err != nil || len(units) != 1 {
		return false, cmp.Or(err, fmt.Errorf("systemd knows no unit %s", name))
	}
	signalledBySystemd := units[0].ActiveState == "deactivating"
	return units[0].JobType == "stop" || !signalledBySystemd, nil
}

// StartIsOrdered reports whether this is the first try of a start or a restart of the unit, and not one that systemd has made by itself
// after a failure. It is false where systemd doesn't say.
func (s *Systemd) StartIsOrdered(ctx context.Context) bool {
	if !s.Present() {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	conn, name, err := ownUnit(ctx)
	if err != nil {
		return false
	}
	defer conn.Close()
	restarts, err := conn.GetServicePropertyContext(ctx, name, "NRestarts")
	return err == nil && restarts.Value.Value() == uint32(0)
}

// ownUnit uses systemd's private socket, which also works without a message bus, and late in a shutdown. The caller closes it.
func ownUnit(ctx context.Context) (conn *dbus.Conn, name string, err error) {
	if conn, err = dbus.NewSystemdConnectionContext(ctx); err != nil {
		return nil, "", err
	}
	if name, err = conn.GetUnitNameByPID(ctx, uint32(os.Getpid())); err != nil {
		conn.Close()
	}
	return conn, name, err
}

// HostIsShuttingDown asks systemd. It is false where there is none, or none that answers.
// The system's state would not do: older releases call it "starting" in a shutdown that interrupts the boot.
func HostIsShuttingDown(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	conn, err := dbus.NewSystemdConnectionContext(ctx)
	if err != nil {
		return false
	}
	defer conn.Close()
	jobs, _ := conn.ListJobsContext(ctx)
	return slices.ContainsFunc(jobs, func(job dbus.JobStatus) bool { return job.Unit == "shutdown.target" && job.JobType == "start" })
}

// Store hands a socket to the unit's descriptor store, in place of any of that name,
// and reports whether there is a store. The socket then outlives us, until the unit stops.
func (*Systemd) Store(name string, socket syscall.Conn) bool {
	path := os.Getenv("NOTIFY_SOCKET")
	raw, err := socket.SyscallConn()
	if path == "" || err != nil {
		return false
	}
	// go-systemd can't send descriptors.
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	notify("FDSTOREREMOVE=1\nFDNAME=" + name)
	var sendErr error
	err = raw.Control(func(stored uintptr) {
		sendErr = unix.Sendmsg(fd, []byte("FDSTORE=1\nFDPOLL=0\nFDNAME="+name), unix.UnixRights(int(stored)), &unix.SockaddrUnix{Name: path}, 0)
	})
	return err == nil && sendErr == nil
}
