package xfrm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/wait"
)

// An Event says that it is time for a new Dump. Nobody keeps state by events, so losing some costs only time.
type Event struct {
	Kind EventKind
	// Dst is that of an SA that was added.
	Dst netip.Addr
	// Selector is that of a policy that has changed, and the zero one for any other event.
	Selector Selector
}

// An EventKind tells apart the few changes that someone waits for.
type EventKind int

// The kinds of event. Pluto adds only a tunnel's outbound SA: the inbound one is an update of the larval SA that holds its SPI.
const (
	Changed EventKind = iota
	PoliciesFlushed
	SAsFlushed
	SAAdded
	PolicyDeleted
	// Lost says that the socket has overflowed or failed, so that any of the others may have been missed.
	Lost
)

// The kernel's broadcast groups.
const groupAcquires, groupExpiries, groupSAs, groupPolicies = 1 << 0, 1 << 1, 1 << 2, 1 << 3

var events = map[netlink.HeaderType]EventKind{MsgFlushPolicy: PoliciesFlushed, MsgFlushSA: SAsFlushed, msgNewSA: SAAdded, msgDelPolicy: PolicyDeleted}

// Watch calls handle, on one goroutine, for every change to SAs and policies from its return until ctx ends.
// If its socket fails, it tells report why and opens another. Report gets nil whenever one has been opened.
func Watch(ctx context.Context, handle func(Event), report func(error)) {
	watcher{
		subject: "SAs and policies",
		open:    func() (*netlink.Conn, error) { return dial(groupExpiries | groupSAs | groupPolicies) },
		handle:  func(message netlink.Message) { handle(parseEvent(message)) },
		lost:    func() { handle(Event{Kind: Lost}) },
		report:  report,
	}.start(ctx)
}

func parseEvent(message netlink.Message) Event {
	event := Event{Kind: events[message.Header.Type]}
	if event.Kind == SAAdded {
		if sa, _, err := decode[wireSA](message.Data); err == nil {
			event.Dst = sa.ID.Dst.addr(sa.Family)
		}
	}
	if event.Kind == PolicyDeleted {
		if policy, err := parseDeleted(message.Data); err == nil {
			event.Selector = policy.Selector
		}
	}
	// Each of these messages begins with the selector.
	if kind := message.Header.Type; kind == msgNewPolicy || kind == msgUpdPolicy {
		if policy, _, err := decode[wirePolicyID](message.Data); err == nil {
			event.Selector = policy.Selector.selector()
		}
	}
	return event
}

// reopenPause is the time between two tries at a watcher's socket.
const reopenPause = time.Second

// A watcher follows the kernel's broadcasts, through any failure of its socket.
type watcher struct {
	subject string
	open    func() (*netlink.Conn, error)
	// handle gets each broadcast before that is wiped.
	handle func(netlink.Message)
	// lost says that broadcasts may have been missed. While there is no socket it comes after each try, so that its owner polls.
	lost   func()
	report func(error)
}

// start returns after the first try at a socket, so that its caller misses nothing that it does next.
func (w watcher) start(ctx context.Context) {
	conn, err := w.open()
	go func() {
		for {
			if err == nil {
				w.report(nil)
				err = w.listen(ctx, conn)
			}
			if ctx.Err() != nil {
				return
			}
			w.report(fmt.Errorf("changes of %s are not heard, and are looked for each second until they are: %w", w.subject, err))
			if !wait.Sleep(ctx, reopenPause) {
				return
			}
			conn, err = w.open()
			w.lost()
		}
	}()
}

// listen returns when the socket fails or ctx ends, and closes the socket.
func (w watcher) listen(ctx context.Context, conn *netlink.Conn) error {
	defer conn.Close()
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	defer stop()
	_ = conn.SetReadBuffer(1 << 20) // the default works too, with more overflows
	for {
		messages, err := conn.Receive()
		if errors.Is(err, unix.ENOBUFS) {
			w.lost()
		} else if err != nil {
			return err
		}
		for _, message := range messages {
			w.handle(message)
			clear(message.Data)
		}
	}
}
