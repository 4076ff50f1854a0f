package supervisor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/nss"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
	"pluto-supervisor/state/chronicle"
	"pluto-supervisor/state/guard"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/state/kernel"
	"pluto-supervisor/state/natt"
	"pluto-supervisor/supervisor/reload"
	"pluto-supervisor/supervisor/report"
	"pluto-supervisor/supervisor/session"
)

// A host is all that the supervisor touches outside itself. Run has the real one, and the simulation has a model.
type host struct {
	installation pluto.Installation
	store        state.Store
	// lasting is nil without a state directory.
	lasting      *intent.Lasting
	history      *chronicle.Chronicle
	runDirectory runDirectory
	systemd      *health.Systemd
	// kernelAnswers counts the kernel's answers, which shows that long work is getting on.
	kernelAnswers func() uint64
	// addresses maps the host's addresses to their devices.
	addresses     func() (map[netip.Addr]string, error)
	defaultSource func(ipv6 bool) netip.Addr
	// addedRoutes, which may be nil, lists the destinations of the routes that programs have added.
	addedRoutes func() ([]netip.Prefix, error)
	// certificates, which may be nil, reads an NSS database.
	certificates func(ctx context.Context, dir string) ([]nss.Item, error)
	// recovered, which may be nil, hears when there is new evidence to store.
	recovered wait.Nudge
	// shuttingDown, which may be nil, reports whether the whole host is on its way down.
	shuttingDown func(context.Context) bool
}

// A runDirectory is where the supervisor has its lock and its sockets.
type runDirectory interface {
	// OpenGate makes sure that the gate listens, for clients of that protocol.
	OpenGate(*whack.Protocol) error
	// Gone reports whether the directory has been removed.
	Gone() bool
	// Vacate removes our files, and gives up the lock. With keep, another supervisor is likely to follow.
	Vacate(keep bool) error
}

// A supervisor is the parts that outlive each pluto, wired to each other.
type supervisor struct {
	config Config
	host   host
	shared session.Config
	gate   *gate.Gate
	orders *orders

	reloader    *reload.Reloader
	maintenance *maintenance
	// guardsHit hears when another process may have removed a guard.
	guardsHit wait.Nudge
}

func newSupervisor(config Config, host host, board *health.Board, orders *orders, gateDescriptors int) *supervisor {
	g := gate.New(gate.Config{
		Owner: orders, Log: config.Log.Named("gate"), RequestTimeout: config.RequestTimeout, QueueTimeout: config.QueueTimeout, Descriptors: gateDescriptors,
	})
	shared := session.Config{
		Log: config.Log, Store: host.store, Board: board, Installation: host.installation, Inbox: session.NewInbox(), Exclusive: g.Exclusive,
		Report: report.New(report.Config{Log: config.Log, Board: board, Systemd: host.systemd, Store: host.store, Unanswered: g.Unanswered, History: host.history}),
		Progress: func() {
			g.Progress()
			host.systemd.Extend()
		},
		Repair: config.Repair, WatchSecrets: config.WatchSecrets, RequestTimeout: config.RequestTimeout,
	}
	shared.DefaultSource, shared.AddedRoutes, shared.Certificates = host.defaultSource, host.addedRoutes, host.certificates
	if config.WatchAddresses {
		shared.Addresses = host.addresses
	}
	reloader := reload.New(reload.Config{Config: shared, Watch: config.WatchConfig, AwaitReady: orders.awaitReady, Stored: orders.Stored})
	orders.shared, orders.reloader = shared, reloader
	if config.OpenOnRemove {
		host.store.Ledger.OpenOnRemove()
	}
	return &supervisor{
		config: config, host: host, shared: shared, gate: g, orders: orders, reloader: reloader,
		maintenance: &maintenance{orders: orders, host: host}, guardsHit: wait.NewNudge(),
	}
}

// run supervises pluto until a signal or a client ends it. The chores run beside the loop, and have ended before the stop.
func (s *supervisor) run(ctx context.Context, chores ...func(context.Context)) error {
	l := &loop{config: s.config, host: s.host, shared: s.shared, gate: s.gate, orders: s.orders, reloader: s.reloader}
	s.shared.Report.Note("", status.EventStarted, s.config.Version)
	delay := l.bridge()
	if kept := len(s.host.store.Keeper.Kept()); kept > 0 {
		detail := fmt.Sprintf("the supervisor started over %d kept tunnels, traps and shunts", kept)
		s.shared.Board.Recover(status.Recovery{Time: time.Now(), Cause: status.CauseTakeover, Detail: detail})
	}
	var working sync.WaitGroup
	choresCtx, stopChores := context.WithCancel(ctx)
	for _, chore := range append(chores, s.keepClosed, s.retire, s.reloader.Follow, s.shared.Report.KeepFresh) {
		working.Go(func() { chore(choresCtx) })
	}
	time.Sleep(delay)
	why := l.run(ctx)
	stopChores()
	working.Wait()
	return errors.Join(why.err, l.stop(ctx, why))
}

// kernelEvent takes in a change of SAs or policies. It never waits.
func (s *supervisor) kernelEvent(event xfrm.Event) {
	switch event.Kind {
	case xfrm.PoliciesFlushed:
		s.host.store.Keeper.NoteFlush()
		s.guardsHit.Send()
	case xfrm.Lost:
		s.host.store.Keeper.NoteLostEvents()
		s.guardsHit.Send()
	case xfrm.PolicyDeleted:
		if event.Selector.User == guard.User {
			s.guardsHit.Send()
		}
	case xfrm.SAAdded:
		s.shared.Inbox.SAAdded(event.Dst)
	case xfrm.Changed, xfrm.SAsFlushed:
	}
	s.shared.Inbox.KernelChanged(event.Selector)
}

// restPerTunnel lengthens the rests of retire among very many tunnels, when pluto needs the CPU to replace them.
const restPerTunnel = 8 * time.Millisecond

// retire removes what was kept and has been replaced, on its own goroutine: neither a busy pluto nor a missing one may hold that up.
func (s *supervisor) retire(ctx context.Context) {
	keeper, inbox := s.host.store.Keeper, s.shared.Inbox
	for idle := time.Duration(0); ; {
		var again <-chan time.Time
		if keeper.Busy() {
			again = time.After(idle)
		}
		select {
		case <-ctx.Done():
			return
		case <-inbox.Retire:
			idle = 0
		case <-again:
		}
		began := time.Now()
		inbox.Calm.Clear()
		ignored, changed, err := keeper.Retire()
		s.shared.Report.KernelError(err)
		if changed || len(ignored) > 0 {
			inbox.Ignored(ignored)
		}
		if changed {
			s.shared.Report.Publish()
		}
		// However long a look has taken on a busy host, the next must come in time for the keepalives.
		took, kept := time.Since(began), keeper.Kept()
		longest := max(natt.SupervisorsPause, restPerTunnel*time.Duration(len(kept)))
		// The rest leaves pluto the CPU. But a bridge that INITIAL_CONTACT has ended at the peer loses all that it takes until the next look.
		rest := min(3*took, longest)
		if slices.ContainsFunc(kept, func(k state.Kept) bool { return k.Bridged && k.Contact == kernel.ContactMade }) {
			rest = 0
		}
		// Only counters show that a packet has come: look often after a change, then less and less.
		idle = max(min(2*idle+10*time.Millisecond, 500*time.Millisecond), min(idle+took, 20*took))
		idle = min(idle, longest-rest)
		select {
		case <-ctx.Done():
		case <-inbox.Calm:
		case <-time.After(rest):
		}
	}
}
