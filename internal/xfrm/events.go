package xfrm

import (
	"context"
	"errors"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// An Event says that it is time for a new Dump. Nobody keeps state by events, so losing some does no harm.
type Event int

// The kinds of event.
const (
	Changed Event = iota
	PoliciesFlushed
	SAsFlushed
	SAAdded
)

var events = map[netlink.HeaderType]Event{MsgFlushPolicy: PoliciesFlushed, MsgFlushSA: SAsFlushed, msgNewSA: SAAdded}

// Watch calls handle, on one goroutine, for every change to SAs and policies until ctx ends.
func Watch(ctx context.Context, handle func(Event)) error {
	const expiries, sas, policies = 1 << 1, 1 << 2, 1 << 3
	conn, err := dial(expiries | sas | policies)
	if err != nil {
		return err
	}
	listen(ctx, conn, func(kind netlink.HeaderType) {
		handle(events[kind])
	})
	return nil
}

// listen reports the type of each broadcast, and type zero when the socket has overflowed.
func listen(ctx context.Context, conn *netlink.Conn, handle func(netlink.HeaderType)) {
	_ = conn.SetReadBuffer(1 << 20) // the default works too, with more overflows
	context.AfterFunc(ctx, func() { conn.Close() })
	go func() {
		for {
			messages, err := conn.Receive()
			if errors.Is(err, unix.ENOBUFS) {
				handle(0)
			} else if err != nil {
				return
			}
			for _, message := range messages {
				clear(message.Data)
				handle(message.Header.Type)
			}
		}
	}()
}
