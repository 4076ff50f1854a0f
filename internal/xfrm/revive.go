package xfrm

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A reviver puts back the SAs whose deletion its witness hears of.
//
// Inbound SAs go first. Their packets are lost meanwhile, whereas the kernel can queue outbound ones,
// and an outbound SA takes three requests or more, each of which may have to wait for one of pluto's.
type reviver struct {
	kernel  *Kernel
	witness *netlink.Conn
	pardon  Pardon
	// outbound has the SAs that wait for their turn.
	outbound []sparedSA
	// finished is set when the witness has got an acknowledgement, or has failed.
	finished bool
	failures error
}

type sparedSA struct {
	savedSA
	senders []Policy
}

func (r *reviver) run() error {
	for !r.finished {
		const patience = 100 * time.Millisecond // after which the witness's deadline is looked at again
		r.catchUp(patience)
		for len(r.outbound) > 0 {
			next := r.outbound[0]
			r.outbound = r.outbound[1:]
			r.reviveOutbound(next)
		}
	}
	return r.failures
}

func (r *reviver) note(err error) { r.failures = errors.Join(r.failures, err) }

// catchUp takes all that the witness has heard, and waits that long for the first of it.
func (r *reviver) catchUp(patience time.Duration) {
	for ; !r.finished; patience = 0 {
		ready, err := awaitOnThisThread(r.witness, patience)
		if err == nil && !ready {
			return
		}
		var messages []netlink.Message
		if err == nil {
			messages, err = r.witness.Receive()
		}
		if errors.Is(err, unix.ENOBUFS) {
			r.note(fmt.Errorf("missed the deletion of some SAs: %w", err))
			continue
		}
		r.note(err)
		r.finished = err != nil
		for _, message := range messages {
			if message.Header.Type == netlink.Error {
				r.finished = true
			}
			if message.Header.Type == msgDelSA {
				r.takeDeletion(message.Data)
			}
			clear(message.Data)
		}
	}
}

// awaitOnThisThread reports whether there is something to receive. Go's poller would have the kernel wake another thread first.
func awaitOnThisThread(conn *netlink.Conn, patience time.Duration) (ready bool, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false, err
	}
	err = raw.Read(func(fd uintptr) bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(patience.Milliseconds()))
		ready = n > 0
		return true
	})
	return ready, err
}

func (r *reviver) takeDeletion(broadcast []byte) {
	sa, mature, err := parseDeletedSA(broadcast)
	terms, spared := r.pardon(sa.SA)
	if err != nil || !spared || !mature {
		r.note(err)
		wipe([]savedSA{sa})
		return
	}
	sa.head.Lifetime = terms.Lifetime
	if len(terms.Senders) > 0 {
		r.outbound = append(r.outbound, sparedSA{sa, terms.Senders})
		return
	}
	r.putBack(sa, false)
}

// parseDeletedSA takes the broadcast of a deletion, which has the SA's own structure as an attribute.
func parseDeletedSA(broadcast []byte) (sa savedSA, mature bool, err error) {
	_, attrs, err := split[wireSAID](broadcast)
	defer wipe([]savedSA{{attrs: attrs}})
	at := slices.IndexFunc(attrs, func(a netlink.Attribute) bool { return a.Type == attrSA })
	if at < 0 {
		return savedSA{}, false, errors.Join(err, io.ErrUnexpectedEOF)
	}
	head, _, headErr := decode[wireSA](attrs[at].Data)
	whole, joinErr := join(head, slices.Concat(attrs[:at], attrs[at+1:]))
	sa, mature, err = parseSaved(whole)
	clear(whole)
	return sa, mature, errors.Join(headErr, joinErr, err)
}

func (r *reviver) reviveOutbound(sa sparedSA) {
	// The kernel sets up an SA's ciphers before it refuses it, so it is quicker to ask first whether a larval one is there.
	larval, err := r.kernel.getSA(sa.SAID)
	clear(larval)
	overLarval := err == nil
	r.catchUp(0)
	r.putBack(sa.savedSA, overLarval)
	for _, sender := range sa.senders {
		r.catchUp(0)
		r.note(r.kernel.Put(sender))
	}
}

// putBack wipes the SA's keys when it is done. A packet that meets the gap leaves a larval SA of the same SPI, which only an update replaces.
// Such an SA can come or go at any moment, so overLarval only says what to try first.
func (r *reviver) putBack(sa savedSA, overLarval bool) {
	defer wipe([]savedSA{sa})
	first, second := netlink.HeaderType(msgNewSA), netlink.HeaderType(msgUpdSA)
	if overLarval {
		first, second = second, first
	}
	err := r.kernel.change(first, sa.marshal)
	if errors.Is(err, unix.EEXIST) || errors.Is(err, unix.ESRCH) {
		err = r.kernel.change(second, sa.marshal)
	}
	if err != nil {
		r.note(fmt.Errorf("putting back SA %v: %w", sa.SAID, err))
	}
}
