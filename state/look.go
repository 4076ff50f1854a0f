// Package bridge decides what to bridge, keep, narrow and retire, so that traffic goes on from one pluto to the next.
//
// Build, Retire, Judge and the few others are pure: they change none of their arguments, and read no clock. Each takes a Look,
// and returns the next snapshot and a plan for the kernel. None of them puts or removes a guard. They enter in the snapshot
// which selectors have had a tunnel or a trap, and the guards follow from that.
package state

import (
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// A Look is the kernel at one moment, and what is known of it.
type Look struct {
	clock
	dump     xfrm.Dump
	snapshot *snapshot
	// roster has the connections of the last pluto that has listed any, or is nil.
	roster *Roster
	logged
	// condemned has the SPIs of connections that a client took down, while pluto still says goodbye on them.
	condemned map[uint32]bool
	// packets has the SAs' counters at the last look.
	packets map[xfrm.SAID]uint64
	// lostGuards has the selectors whose guards another process has deleted of late, be they back or not.
	lostGuards map[xfrm.Key]bool
}

// A Result is what is to follow a Look.
type Result struct {
	view *view
	snap *snapshot
	plan plan
}

func (l Look) begin() Result {
	snap := l.snapshot.clone()
	return Result{view: newView(l.dump, snap), snap: snap}
}

// moved reports whether an SA has carried a packet since the last look.
func (l Look) moved(sa xfrm.SA) bool {
	before, seen := l.packets[sa.SAID]
	return seen && sa.Packets != before
}

// logged is what pluto's log has said of SAs that no listing has shown yet.
type logged struct {
	// hints are by outbound SPI.
	hints      map[uint32]whack.Established
	installing string
}

// initiated reports that our own pluto began the exchange which made this SA, so that the peer is sure to have it.
func (l logged) initiated(name string, sa xfrm.SA) bool {
	return l.hints[sa.SPI].Initiator || name != "" && name == l.installing
}

// A sighting tells a trap or shunt from one that replaces it.
type sighting struct {
	policyStamp
	priority uint32
}

func sightingOf(p xfrm.Policy) sighting { return sighting{policyStamp{p.Key, p.Added}, p.Priority} }
