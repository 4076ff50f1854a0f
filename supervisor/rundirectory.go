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

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// This file keeps the supervisor's sockets and files in the run directory, from which clean-up scripts remove them.

// gateName is the gate's name in systemd's descriptor store. The others there are held NAT-T sockets.
const gateName = "gate"

// A directory is the real run directory.
type directory struct {
	dir     rundir.Dir
	lock    *rundir.Lock
	log     hclog.Logger
	systemd *health.Systemd
	watcher *watch.Watcher
	store   state.Store
	gate    *gate.Gate
	problem func(status.ProblemCode, error)
	// serve answers the API's requests on a socket, until the function that it returns is called.
	serve func(net.Listener) (stop func())
	// saveEvidence comes one last time while the directory is still ours.
	saveEvidence func()

	// mu covers the gate's socket, which is nil until the first build of Libreswan has been measured, since its type depends on that.
	mu            sync.Mutex
	socket        *net.UnixListener
	protocol      *whack.Protocol
	inheritedGate net.Listener
	// stored is set if systemd has the socket too.
	stored bool

	api     net.Listener
	stopAPI func()
}

func (d *directory) OpenGate(protocol *whack.Protocol) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.protocol = protocol
	return d.listenAtGate()
}

// listenAtGate is for a caller that has mu.
func (d *directory) listenAtGate() error {
	socket, err := d.gate.Listen(d.dir.Gate(), d.protocol, d.inheritedGate)
	if err == nil && socket != d.socket {
		d.socket, d.inheritedGate = socket, nil
		d.stored = d.systemd.Store(gateName, socket)
	}
	return err
}

func (d *directory) Gone() bool { return d.lock.Gone() }

func (d *directory) Vacate(keep bool) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	defer d.lock.Close()
	d.saveEvidence()
	// In systemd's store the gate goes on listening, and the next supervisor answers those who called meanwhile.
	return d.lock.Vacate(!keep || !d.stored)
}

// openAPI serves the routes on a new socket. Requests that came by an earlier one are still answered.
func (d *directory) openAPI() error {
	listener, err := gate.ListenPrivate("unix", d.dir.API())
	if err != nil {
		return err
	}
	if d.api != nil {
		d.api.Close()
	}
	d.api = listener
	d.stopAPI = d.serve(listener)
	return nil
}

func (d *directory) closeAPI() { d.stopAPI() }

// ownFiles is the run directory as a watcher sees it. Its stamp names what is missing, and is empty while all is there.
type ownFiles struct{ d *directory }

func (f ownFiles) Paths() []string { return []string{string(f.d.dir)} }

func (f ownFiles) Stamp() string {
	paths := append(f.d.lock.OwnFiles(), f.d.dir.API())
	f.d.mu.Lock()
	defer f.d.mu.Unlock()
	if f.d.socket != nil {
		paths = append(paths, f.d.dir.Gate())
	}
	return strings.Join(slices.DeleteFunc(paths, func(path string) bool { return !rundir.Missing(path) }), ", ")
}

// keepFiles brings back the files that another process removes. It waits until the removing is over: if the whole
// directory is on its way out, a new file in it would make that fail, and the directory's end is our cue to stop.
func (d *directory) keepFiles(ctx context.Context) {
	follower := d.watcher.Follow(ownFiles{d})
	defer follower.Close()
	for {
		missing, ok := follower.Await(ctx, "")
		if !ok || d.lock.Gone() {
			return
		}
		if err := d.restoreOwnFiles(); err != nil {
			d.problem(status.ProblemRunDirectory, fmt.Errorf("%s went missing, and can't be made again: %w: make %s writable", missing, err, d.dir))
			wait.Sleep(ctx, time.Second)
			continue
		}
		d.problem(status.ProblemRunDirectory, nil)
		d.log.Warn("another process removed files of the supervisor; they are back", "files", missing)
	}
}

func (d *directory) restoreOwnFiles() error {
	errs := []error{d.lock.Restore()}
	if rundir.Missing(d.dir.API()) {
		errs = append(errs, d.openAPI())
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.socket != nil {
		errs = append(errs, d.listenAtGate())
	}
	return errors.Join(errs...)
}

// keepStateStored writes the ledger, the snapshot and the applied config again whenever their files are out of date, or have been removed or cut.
func (d *directory) keepStateStored(ctx context.Context) {
	for wait.Sleep(ctx, wait.UntilPulse(time.Second)) {
		if rundir.Missing(d.dir.State()) {
			continue // keepFiles sees to that first
		}
		err := errors.Join(d.store.Ledger.EnsureStored(), d.store.Keeper.EnsureStored(), d.store.Applied.EnsureStored())
		if err != nil {
			err = fmt.Errorf("connections will outlive pluto but not the supervisor, because its state can't be written: %w: make room in %s", err, d.dir.State())
		}
		d.problem(status.ProblemUnwritable, err)
	}
}
