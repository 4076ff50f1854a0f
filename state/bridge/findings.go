package bridge

import (
	"net/netip"
	"time"

	"pluto-supervisor/internal/whack"
)

// This file has what a poll tells the planner and the status.

// A Role is which side began a connection's last exchange.
type Role string

// The roles. The empty one is not known.
const (
	Initiator Role = "initiator"
	Responder Role = "responder"
)

// An Observation is one connection's part of the kernel.
type Observation struct {
	// Peers has one entry for each established peer; a template can have many.
	Peers []Peering
	Role  Role
	// BehindNAT is set if one of those peers is at a port that a NAT has dealt it, and so can't be called.
	BehindNAT bool
	// Policy is set if the kernel has an outbound policy for it.
	Policy bool
	// Tunnels has its tunnel with each peer.
	Tunnels map[netip.Addr]Tunnel
	Usage   []Usage
	// Callers are the peers of a template.
	Callers []Caller
}

// A Caller is a peer of a template, with one of its selectors.
type Caller struct {
	Identity whack.Identity
	Address  netip.Addr
	// Subnet is the peer's side of the selector. Added is when its SAs were installed, in seconds of the wall clock.
	Subnet netip.Prefix
	Added  uint64
	Usage  []Usage
}

// A Tunnel is a connection's SAs with one peer, from their first negotiation to their end.
type Tunnel struct {
	// ID stays the same through any rekey. It is another for a tunnel that came after this one had ended, and zero if that can't be told.
	ID uint32
	// Answered is set if the peer has begun the exchange for the SAs in use.
	Answered bool
}

// Usage is what one SA has carried.
type Usage struct {
	SPI     uint32
	Inbound bool
	Bytes   uint64
}

// Drift is something that pluto believes in and the kernel lacks.
type Drift struct {
	Name string
	// Kind is "sa" or "policy".
	Kind, Missing string
	// Trap is set if that is the policy of a connection without SAs there.
	Trap bool
}

// Findings are what a poll brought out.
type Findings struct {
	Connections map[string]*Observation
	// Bridged has the peers of each connection whose traffic goes on over an earlier pluto's SAs.
	Bridged map[string][]netip.Addr
	Drift   []Drift
	// Removed has the connections that lack a policy for certain, and are not fenced: we have seen it go, or pluto says that it should be there.
	Removed map[string]bool
	// ListingInDoubt is set if a policy has gone that the list of connections says is there. Pluto may have unrouted its connection by itself.
	ListingInDoubt bool
	// Narrowed is set if a bridge has been cut down to its connection's subnets. Another poll must judge what is left.
	Narrowed bool
	// Unsure is set if there is a sign of more drift, which another poll must confirm.
	Unsure bool
	// Fenced names the connections whose policies another process has just deleted.
	Fenced []string
	// Unclaimed describes what was removed because nobody claimed it.
	Unclaimed []string
	Crossings []Crossing
	// Policies counts those in the kernel, whoever made them.
	Policies int
}

// A Peering is a connection and the peer that it was up with.
type Peering struct {
	Name        string
	Local, Peer netip.Addr
}

// An Intent is a connection's intent, as far as its guards and what is kept for it depend on that.
type Intent struct {
	// Known is false for a connection that was deleted or never declared.
	Known, FromConfig bool
	// LeftItsSection is set, and nothing else is, for a subnet or a group's network that its section no longer has.
	LeftItsSection bool
	// Routed and Up are what it is meant to be. Both are false while it is Fenced.
	Routed, Up, Fenced bool
	// Automatic is set if its auto= has each new pluto do more than load it.
	Automatic bool
	// WasUp and Trapped are how it was last seen. TakenDown, Pending and DownAt are as for an Entry.
	WasUp, Trapped, TakenDown, Pending bool
	DownAt                             uint64
}

// closed reports whether the connection's traffic must not leave in the clear, whatever pluto removes.
func (s Intent) closed() bool { return s.Routed || s.Up }

// Stagger is how long to wait before initiating, so as not to cross with a peer that does the same: two plutos that
// initiate together can both log success and pass nothing. The former responder waits, and on a tie the higher address.
func Stagger(role Role, local, peer netip.Addr) time.Duration {
	if role == Responder || role == "" && peer.IsValid() && peer.Less(local) {
		return 2 * time.Second
	}
	return 0
}
