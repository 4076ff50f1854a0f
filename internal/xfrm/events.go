package xfrm

import (
	"context"
	"errors"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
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
	// Lost says that the socket has overflowed, so that any of the others may have been missed.
	Lost
)

// The kernel's broadcast groups.
const groupExpiries, groupSAs, groupPolicies = 1 << 1, 1 << 2, 1 << 3

// overflowed is the type of the empty message by which listen reports an overflow.
const overflowed = 0

var events = map[netlink.HeaderType]EventKind{MsgFlushPolicy: PoliciesFlushed, MsgFlushSA: SAsFlushed, msgNewSA: SAAdded, overflowed: Lost}

// Watch calls handle, on one goroutine, for every change to SAs and policies until ctx ends.
func Watch(ctx context.Context, handle func(Event)) error {
	conn, err := dial(groupExpiries | groupSAs | groupPolicies)
	if err != nil {
		return err
	}
	listen(ctx, conn, func(message netlink.Message) {
		event := Event{Kind: events[message.Header.Type]}
		if event.Kind == SAAdded {
			if sa, _, err := decode[wireSA](message.Data); err == nil {
				event.Dst = sa.ID.Dst.addr(sa.Family)
			}
		}
		// Each of these messages begins with the selector.
		if kind := message.Header.Type; kind == msgNewPolicy || kind == msgUpdPolicy || kind == msgDelPolicy {
			if policy, _, err := decode[wirePolicyID](message.Data); err == nil {
				event.Selector = policy.Selector.selector()
			}
		}
		handle(event)
	})
	return nil
}

// listen reports each broadcast before it wipes it, and an empty one when the socket has overflowed.
func listen(ctx context.Context, conn *netlink.Conn, handle func(netlink.Message)) {
	_ = conn.SetReadBuffer(1 << 20) // the default works too, with more overflows
	context.AfterFunc(ctx, func() { conn.Close() })
	go func() {
		for {
			messages, err := conn.Receive()
			if errors.Is(err, unix.ENOBUFS) {
				handle(netlink.Message{})
			} else if err != nil {
				return
			}
			for _, message := range messages {
				handle(message)
				clear(message.Data)
			}
		}
	}()
}
