package xfrm

import (
	"errors"
	"runtime"
	"time"

	"github.com/mdlayher/netlink"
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
	// Pluto is at its busiest just when it deletes SAs. So the witness gets a thread that doesn't wait for our other goroutines.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + 1))
	ready, revived := make(chan struct{}), make(chan error)
	go func() {
		close(ready)
		revived <- (&reviver{kernel: k, witness: witness, pardon: pardon}).run()
	}()
	<-ready
	f()
	// The kernel broadcasts a deletion before it acknowledges it, so all that f has caused comes before the answer to this.
	_, err = witness.Send(netlink.Message{Header: netlink.Header{Type: netlink.Noop, Flags: netlink.Request | netlink.Acknowledge}})
	// The answer is lost if the socket is full.
	return errors.Join(err, witness.SetReadDeadline(time.Now().Add(10*time.Second)), <-revived)
}
