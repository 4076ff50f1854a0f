// Package plutotest is a model of Libreswan on a host: pluto, its config, the kernel, the host's addresses and the peers.
// The contract scenarios hold what it lists and installs to real 4.10 and 5.2. It is meant to run under testing/synctest.
package plutotest

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/internal/xfrm/xfrmtest"
)

// A Kind is what sort of connection a definition is.
type Kind string

// The kinds.
const (
	// Tunnel has one peer. Template takes any, and Pool also leases it the first address of the remote subnet.
	Tunnel   Kind = "tunnel"
	Template Kind = "template"
	Pool     Kind = "pool"
	// Passthrough lets its traffic pass in the clear.
	Passthrough Kind = "passthrough"
	// Group is an opportunistic group whose file has the remote subnet, and which lets traffic to hosts without IKE pass.
	Group Kind = "group"
)

// A Definition is a connection.
type Definition struct {
	Kind Kind
	// Local is invalid for %defaultroute. Peer is for a Tunnel or a Passthrough.
	Local, Peer               netip.Addr
	LocalSubnet, RemoteSubnet netip.Prefix
	// Auto counts only in the config.
	Auto libreswan.Auto
	// Faulty makes pluto reject it.
	Faulty bool
	// InitialContact has the peer drop all its other SAs with us when pluto initiates. It is set only by a line of the config's text.
	InitialContact bool `json:",omitempty"`
	// Revision stands for the settings that make no difference to the model.
	Revision int
}

// Selector is the connection's outbound traffic.
func (d Definition) Selector() xfrm.Selector {
	return xfrm.Selector{Src: d.LocalSubnet, Dst: d.RemoteSubnet}
}

// A World is one host and its peers. Its lock covers all fields and its daemons, and only Install's results take it by themselves.
type World struct {
	sync.Mutex
	Version libreswan.Version
	Kernel  xfrmtest.Kernel
	// Addresses are the host's. DefaultSource is the one that its default route uses, if it has such a route.
	Addresses     map[netip.Addr]bool
	DefaultSource netip.Addr
	// Config and Setup are pluto's config file. While Typo is set, Libreswan refuses it. Edits counts its changes.
	Config map[string]Definition
	Setup  string
	Typo   bool
	Edits  int
	// While Broken is set, no pluto can start on any config. With NoNamespaces, there is no rehearsal.
	Broken, NoNamespaces bool
	// Absent has the peers that answer no IKE. With Traffic, all peers keep sending.
	Absent  map[netip.Addr]bool
	Traffic bool
	Habits  Habits
	// Contacted, if set, runs before a peer acts on INITIAL_CONTACT.
	Contacted func(peer netip.Addr)
	// Daemon is the last pluto that was started, or nil.
	Daemon *Daemon
	// Step, if set, runs before each change that pluto makes to the kernel, and before each request to it.
	Step func()
	// RequestTime is how long pluto takes over each request. It is set before the first.
	RequestTime time.Duration
	// Unreachable is how many of the next requests fail to reach pluto.
	Unreachable int
	// LastUnanswered is when a request last ended without an answer, for whatever reason. LastListed is when pluto last made a listing.
	// LastListedAll is when that had its connections.
	LastUnanswered, LastListed, LastListedAll time.Time
	// LeftRouted has the connections that some pluto has routed by itself, at the end of a tunnel. Only the caller takes any out.
	LeftRouted map[string]bool

	// peerSAs are the Child SAs that the peers have, oldest first.
	peerSAs       []peerSA
	lastSPI       uint32
	halfInstalled map[netip.Addr]bool
	abandonedAt   map[uint32]time.Time
}

// Habits are those of all peers. Without any, they are like Libreswan.
type Habits struct {
	// KeepsOldChildren is strongSwan without liveness checks: it keeps what a pluto has abandoned, and prefers the narrowest selector.
	KeepsOldChildren bool
	// RefusesDuplicates is strongSwan's unique=keep: it refuses our authentication while it has abandoned SAs of its own initiating.
	RefusesDuplicates bool
}

// A peerSA is a Child SA as its peer has it. Out and in are as we see them.
type peerSA struct {
	name     string
	peer     netip.Addr
	selector xfrm.Selector
	out, in  uint32
	// inUse is set once the peer sends on it. Before since, the peer doesn't have it yet.
	inUse bool
	since time.Time
	// dialled is set if the peer has initiated it.
	dialled bool
}

// NewWorld makes a host with these addresses, and nothing else.
func NewWorld(version libreswan.Version, addresses ...netip.Addr) *World {
	w := &World{
		Version: version, Addresses: map[netip.Addr]bool{}, Config: map[string]Definition{}, Absent: map[netip.Addr]bool{},
		LeftRouted: map[string]bool{}, lastSPI: 100, halfInstalled: map[netip.Addr]bool{}, abandonedAt: map[uint32]time.Time{},
	}
	for _, addr := range addresses {
		w.Addresses[addr] = true
	}
	return w
}

// Devices maps each of the host's addresses to its device.
func (w *World) Devices() map[netip.Addr]string {
	devices := map[netip.Addr]string{}
	for addr, there := range w.Addresses {
		if there {
			devices[addr] = "eth0"
		}
	}
	return devices
}

// Resolve does what addconn does to %defaultroute.
func (w *World) Resolve(d Definition) Definition {
	if !d.Local.IsValid() && w.Addresses[w.DefaultSource] {
		d.Local = w.DefaultSource
	}
	return d
}

// sendsOn is the SA on which the peer sends what this one is for: the newest of its connection.
func (w *World) sendsOn(like peerSA) (spi uint32) {
	for _, sa := range w.peerSAs {
		replaces := sa.selector == like.selector || !w.Habits.KeepsOldChildren
		if sa.name == like.name && sa.peer == like.peer && replaces && sa.inUse && !time.Now().Before(sa.since) {
			spi = sa.in
		}
	}
	return spi
}

// isOutranked reports whether the peer has a narrower Child SA than this one for a packet.
// The moment in which pluto installs its half of the narrower one is the price of any rekey, and isn't counted.
func (w *World) isOutranked(sa peerSA, packet xfrm.Selector) bool {
	return w.Habits.KeepsOldChildren && slices.ContainsFunc(w.peerSAs, func(other peerSA) bool {
		return other.peer == sa.peer && other.inUse && other.selector.Contains(packet) && other.selector.Dst.Bits() > sa.selector.Dst.Bits()
	})
}

// refuses reports whether a peer turns down a new IKE SA without INITIAL_CONTACT.
func (w *World) refuses(peer netip.Addr) bool {
	return w.Habits.RefusesDuplicates && slices.ContainsFunc(w.peerSAs, func(sa peerSA) bool {
		_, abandoned := w.abandonedAt[sa.out]
		return sa.peer == peer && sa.dialled && abandoned
	})
}

func (w *World) takeInitialContact(peer netip.Addr) {
	if w.Contacted != nil {
		w.Contacted(peer)
	}
	w.peerSAs = slices.DeleteFunc(w.peerSAs, func(sa peerSA) bool { return sa.peer == peer })
}

// Carrier names the connection whose tunnel takes a packet to its peer and the answer back, if one does.
func (w *World) Carrier(packet xfrm.Selector) (name string) {
	spi := w.Kernel.Send(packet)
	for _, sa := range w.peerSAs {
		if sa.out == spi && !time.Now().Before(sa.since) && sa.selector.Contains(packet) && !w.isOutranked(sa, packet) && w.Kernel.Accepts(packet, w.sendsOn(sa)) {
			return sa.name
		}
	}
	return ""
}

// HalfInstalled reports whether some pluto has ended while it installed or removed a Child SA with that peer.
func (w *World) HalfInstalled(peer netip.Addr) bool { return w.halfInstalled[peer] }

func (w *World) abandon(c child) {
	if _, already := w.abandonedAt[c.out.SPI]; !already {
		w.abandonedAt[c.out.SPI] = time.Now()
	}
}

// AbandonedFor is how long ago the pluto of an outbound SA has died or let go of it, or zero if it hasn't.
func (w *World) AbandonedFor(spi uint32) time.Duration {
	if at, abandoned := w.abandonedAt[spi]; abandoned {
		return time.Since(at)
	}
	return 0
}

// CountTraffic has each peer send a packet, if there is traffic.
func (w *World) CountTraffic() {
	for _, sa := range w.peerSAs {
		if w.Traffic && w.sendsOn(sa) == sa.in {
			counted := w.Kernel.SA(sa.in)
			counted.Packets, counted.Bytes = counted.Packets+1, counted.Bytes+100
		}
	}
}

// RestartPeer has a peer lose its SAs. A pluto that has a tunnel with it finds that out.
func (w *World) RestartPeer(peer netip.Addr) {
	w.peerSAs = slices.DeleteFunc(w.peerSAs, func(sa peerSA) bool { return sa.peer == peer })
	if w.Daemon != nil {
		w.Daemon.losePeer(peer)
	}
}
