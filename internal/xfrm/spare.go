package xfrm

import (
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A Pardon says whether a deleted SA is to be put back, and on which terms.
type Pardon func(SA) (Terms, bool)

// Terms are how an SA is put back.
type Terms struct {
	Lifetime Lifetime
	// Senders are the policies that send on it, and are put again after it. That sends off the packets that the kernel has queued
	// for them, and keeps a connected socket from going on through the queue, which it would until its route changed.
	Senders []Policy
}

// Spare runs f, and meanwhile puts each SA that has a pardon back as soon as another process deletes it.
//
// Nothing can keep pluto from deleting the SAs of a connection that it lets go of. But the kernel's broadcast of a deletion has all
// of the SA, with its sequence numbers as they were when it stopped taking packets. Only the packets of the moment in between find no SA.
func (k *Kernel) Spare(pardon Pardon, f func()) error {
	witness, err := dial(groupSAs)
	if err != nil {
		return err
	}
	defer witness.Close()
	_ = witness.SetReadBuffer(8 << 20) // an overflow is reported below
	// Pluto is at its busiest just when it deletes SAs. So the witness gets a thread that waits neither for our other goroutines,
	// nor, where we have CAP_SYS_NICE, for pluto and its updown script. That thread ends with the goroutine.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 1))
	ready, revived := make(chan struct{}), make(chan error)
	go func() {
		const firstInLine = -20
		runtime.LockOSThread()
		_ = unix.Setpriority(unix.PRIO_PROCESS, unix.Gettid(), firstInLine)
		close(ready)
		revived <- k.reviveDeleted(witness, pardon)
	}()
	<-ready
	f()
	// The kernel broadcasts a deletion before it acknowledges it, so all that f has caused comes before the answer to this.
	_, err = witness.Send(netlink.Message{Header: netlink.Header{Type: netlink.Noop, Flags: netlink.Request | netlink.Acknowledge}})
	// The answer is lost if the socket is full.
	return errors.Join(err, witness.SetReadDeadline(time.Now().Add(10*time.Second)), <-revived)
}

// reviveDeleted returns when the witness gets an acknowledgement.
func (k *Kernel) reviveDeleted(witness *netlink.Conn, pardon Pardon) (failures error) {
	for {
		awaitOnThisThread(witness)
		messages, err := witness.Receive()
		if errors.Is(err, unix.ENOBUFS) {
			failures = errors.Join(failures, fmt.Errorf("missed the deletion of some SAs: %w", err))
			continue
		}
		if err != nil {
			return errors.Join(failures, err)
		}
		for _, message := range messages {
			if message.Header.Type == netlink.Error {
				return failures
			}
			if message.Header.Type == msgDelSA {
				failures = errors.Join(failures, k.revive(message.Data, pardon))
			}
			clear(message.Data)
		}
	}
}

// awaitOnThisThread returns when there is something to receive, or the deadline has passed.
// Go's poller would have the kernel wake another thread first.
func awaitOnThisThread(conn *netlink.Conn) {
	raw, err := conn.SyscallConn()
	for ready := 0; err == nil && ready <= 0; {
		err = raw.Read(func(fd uintptr) bool {
			const milliseconds = 100 // after which Read looks at the deadline again
			ready, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, milliseconds)
			return true
		})
	}
}

// revive takes the broadcast of a deletion, which has the SA's own structure as an attribute.
func (k *Kernel) revive(broadcast []byte, pardon Pardon) error {
	_, attrs, err := split[wireSAID](broadcast)
	defer wipe([]savedSA{{attrs: attrs}})
	at := slices.IndexFunc(attrs, func(a netlink.Attribute) bool { return a.Type == attrSA })
	if at < 0 {
		return errors.Join(err, io.ErrUnexpectedEOF)
	}
	head, _, headErr := decode[wireSA](attrs[at].Data)
	whole, joinErr := join(head, slices.Concat(attrs[:at], attrs[at+1:]))
	sa, mature, err := parseSaved(whole)
	clear(whole)
	defer wipe([]savedSA{sa})
	terms, spared := pardon(sa.SA)
	if err = errors.Join(headErr, joinErr, err); err != nil || !spared || !mature {
		return err
	}
	sa.head.Lifetime = terms.Lifetime
	if err := k.addOverLarval(sa); err != nil {
		return fmt.Errorf("putting back SA %v: %w", sa.SAID, err)
	}
	for _, sender := range terms.Senders {
		err = errors.Join(err, k.Put(sender))
	}
	return err
}

// addOverLarval copes with the larval SA of the same SPI that a packet leaves when it meets the gap, and which only an update replaces.
// The kernel sets up an SA's ciphers before it refuses it, so it is quicker to ask first.
func (k *Kernel) addOverLarval(sa savedSA) error {
	id, err := sa.SAID.marshal()
	if err != nil {
		return err
	}
	first, second := netlink.HeaderType(msgNewSA), netlink.HeaderType(msgUpdSA)
	if found, _ := k.execute(msgGetSA, 0, id); len(found) > 0 {
		clear(found[0].Data)
		first, second = second, first
	}
	if err = k.change(first, sa.marshal); errors.Is(err, unix.EEXIST) || errors.Is(err, unix.ESRCH) {
		err = k.change(second, sa.marshal)
	}
	return err
}
