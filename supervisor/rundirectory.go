package supervisor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/whack"
)

// This file keeps the supervisor's sockets and files in the run directory, from which clean-up scripts remove them.

// gateName is the gate's name in systemd's descriptor store. The others there are held NAT-T sockets.
const gateName = "gate"

// sockets are the two that listen in the run directory.
type sockets struct {
	mu            sync.Mutex
	inheritedGate net.Listener
	// gate is nil until the first build of Libreswan has been measured, since its type depends on that.
	gate       *net.UnixListener
	protocol   *whack.Protocol
	gateStored bool

	api     net.Listener
	stopAPI func()
}

// openGate makes sure that the gate listens, for clients of that protocol.
func (s *supervisor) openGate(protocol *whack.Protocol) error {
	s.sockets.mu.Lock()
	defer s.sockets.mu.Unlock()
	s.sockets.protocol = protocol
	return s.listenAtGate()
}

// listenAtGate is for a caller that has the lock of the sockets.
func (s *supervisor) listenAtGate() error {
	socket, err := s.gate.Listen(s.Dir.Gate(), s.sockets.protocol, s.sockets.inheritedGate)
	if err == nil && socket != s.sockets.gate {
		s.sockets.gate, s.sockets.inheritedGate = socket, nil
		s.sockets.gateStored = s.systemd.Store(gateName, socket)
	}
	return err
}

func (s *supervisor) gateIsStored() bool {
	s.sockets.mu.Lock()
	defer s.sockets.mu.Unlock()
	return s.sockets.gateStored
}

// openAPI serves the routes on a new socket. Requests that came by an earlier one are still answered.
func (s *supervisor) openAPI() error {
	listener, err := gate.ListenPrivate("unix", s.Dir.API())
	if err != nil {
		return err
	}
	if s.sockets.api != nil {
		s.sockets.api.Close()
	}
	s.sockets.api = listener
	s.sockets.stopAPI = health.Serve(listener, health.Handler(s.board, s.restart), s.shares.http, s.Log)
	return nil
}

func (s *supervisor) closeAPI() { s.sockets.stopAPI() }

// ownFiles is the run directory as a watcher sees it. Its stamp names what is missing, and is empty while all is there.
type ownFiles struct{ s *supervisor }

func (f ownFiles) Paths() []string { return []string{string(f.s.Dir)} }

func (f ownFiles) Stamp() string {
	paths := append(f.s.lock.OwnFiles(), f.s.Dir.API())
	f.s.sockets.mu.Lock()
	defer f.s.sockets.mu.Unlock()
	if f.s.sockets.gate != nil {
		paths = append(paths, f.s.Dir.Gate())
	}
	return strings.Join(slices.DeleteFunc(paths, func(path string) bool { return !rundir.Missing(path) }), ", ")
}

// keepRunDirectory brings back the files that another process removes. It waits until the removing is over: if the whole
// directory is on its way out, a new file in it would make that fail, and the directory's end is our cue to stop.
func (s *supervisor) keepRunDirectory(ctx context.Context) {
	follower := s.watcher.Follow(ownFiles{s})
	defer follower.Close()
	for {
		missing, ok := follower.Await(ctx, "")
		if !ok || s.lock.Gone() {
			return
		}
		if err := s.restoreOwnFiles(); err != nil {
			s.problem(health.ProblemRunDirectory, fmt.Errorf("%s went missing, and can't be made again: %w: make %s writable", missing, err, s.Dir))
			sleep(ctx, time.Second)
			continue
		}
		s.problem(health.ProblemRunDirectory, nil)
		s.Log.Warn("another process removed files of the supervisor; they are back", "files", missing)
	}
}

func (s *supervisor) restoreOwnFiles() error {
	errs := []error{s.lock.Restore()}
	if rundir.Missing(s.Dir.API()) {
		errs = append(errs, s.openAPI())
	}
	s.sockets.mu.Lock()
	defer s.sockets.mu.Unlock()
	if s.sockets.gate != nil {
		errs = append(errs, s.listenAtGate())
	}
	return errors.Join(errs...)
}

// keepStateStored writes the ledger and the snapshot again whenever their files are out of date, or have been removed or cut.
func (s *supervisor) keepStateStored(ctx context.Context) {
	for sleep(ctx, untilPulse(time.Second)) {
		if rundir.Missing(s.Dir.State()) {
			continue // keepRunDirectory sees to that first
		}
		err := errors.Join(s.ledger.EnsureStored(), s.keeper.EnsureStored())
		if err != nil {
			err = fmt.Errorf("connections will outlive pluto but not the supervisor, because its state can't be written: %w: make room in %s", err, s.Dir.State())
		}
		s.problem(health.ProblemUnwritable, err)
	}
}
