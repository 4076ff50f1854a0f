// Package bridge decides what to bridge, keep, narrow and retire, so that traffic goes on from one pluto to the next.
//
// Build, Retire, Judge and the few others are pure: they change none of their arguments, and read no clock. Each takes a Look,
// and returns the next snapshot and a plan for the kernel. None of them puts or removes a guard. They enter in the snapshot
// which selectors have had a tunnel or a trap, and the guards follow from that.
package bridge

import (
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// A Look is the kernel at one moment, and what is known of it.
type Look struct {
	kernel.Clock
	Dump     xfrm.Dump
	Snapshot *kernel.Snapshot
	// Loaded has the connections of the last pluto that has listed any, or is nil.
	Loaded *whack.Loaded
	Logged
	// Closing has the SPIs of connections that a client took down, while pluto still says goodbye on them.
	Closing map[uint32]bool
	// Packets has the SAs' counters at the last look.
	Packets map[xfrm.SAID]uint64
	// LostGuards has the selectors whose guards another process has deleted of late, be they back or not.
	LostGuards map[xfrm.Key]bool
}

// A Result is what is to follow a Look.
type Result struct {
	View *kernel.View
	Snap *kernel.Snapshot
	Plan kernel.Plan
}

func (l Look) begin() Result {
	snap := l.Snapshot.Clone()
	return Result{View: kernel.NewView(l.Dump, snap), Snap: snap}
}

// moved reports whether an SA has carried a packet since the last look.
func (l Look) moved(sa xfrm.SA) bool {
	before, seen := l.Packets[sa.SAID]
	return seen && sa.Packets != before
}

// Logged is what pluto's log has said of SAs that no listing has shown yet.
type Logged struct {
	// Hints are by outbound SPI.
	Hints      map[uint32]whack.Established
	Installing string
}

// initiated reports that our own pluto began the exchange which made this SA, so that the peer is sure to have it.
func (l Logged) initiated(name string, sa xfrm.SA) bool {
	return l.Hints[sa.SPI].Initiator || name != "" && name == l.Installing
}

// A ObservedPolicy tells a trap or shunt from one that replaces it.
type ObservedPolicy struct {
	kernel.PolicyStamp
	priority uint32
}

func Observe(p xfrm.Policy) ObservedPolicy {
	return ObservedPolicy{kernel.PolicyStamp{Key: p.Key, Added: p.Added}, p.Priority}
}
