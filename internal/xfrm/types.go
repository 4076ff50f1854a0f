// Package xfrm is the edge to the kernel's IPsec: SAs, policies, events, and the socket that decapsulates ESP in UDP.
//
// No value that leaves this package holds a key, except Backup, which is opaque.
package xfrm

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// A Selector is the traffic that a policy applies to.
type Selector struct {
	Src         netip.Prefix `json:"src"`
	Dst         netip.Prefix `json:"dst"`
	Proto       uint8        `json:"proto,omitempty"`
	SrcPort     uint16       `json:"sport,omitempty"`
	DstPort     uint16       `json:"dport,omitempty"`
	SrcPortMask uint16       `json:"sport_mask,omitempty"`
	DstPortMask uint16       `json:"dport_mask,omitempty"`
	Ifindex     uint32       `json:"ifindex,omitempty"`
	// User matches no packet, but tells apart policies that are otherwise the same.
	User uint32 `json:"user,omitempty"`
}

// Overlaps reports whether some packet could match both selectors.
func (s Selector) Overlaps(o Selector) bool {
	return s.Src.Overlaps(o.Src) && s.Dst.Overlaps(o.Dst) &&
		(s.Proto == 0 || o.Proto == 0 || s.Proto == o.Proto) &&
		(s.SrcPort^o.SrcPort)&s.SrcPortMask&o.SrcPortMask == 0 &&
		(s.DstPort^o.DstPort)&s.DstPortMask&o.DstPortMask == 0
}

// Intersection is the traffic that is in both selectors, which must overlap. Its device and user are those of s.
func (s Selector) Intersection(o Selector) Selector {
	if o.Src.Bits() > s.Src.Bits() {
		s.Src = o.Src
	}
	if o.Dst.Bits() > s.Dst.Bits() {
		s.Dst = o.Dst
	}
	s.Proto = max(s.Proto, o.Proto)
	s.SrcPort, s.SrcPortMask = s.SrcPort|o.SrcPort, s.SrcPortMask|o.SrcPortMask
	s.DstPort, s.DstPortMask = s.DstPort|o.DstPort, s.DstPortMask|o.DstPortMask
	return s
}

// Contains reports whether all traffic of o is in s.
func (s Selector) Contains(o Selector) bool { return s.Overlaps(o) && o.Intersection(s) == o }

func (s Selector) String() string {
	if s.Proto == 0 {
		return fmt.Sprintf("%v to %v", s.Src, s.Dst)
	}
	return fmt.Sprintf("%v port %d to %v port %d, protocol %d", s.Src, s.SrcPort, s.Dst, s.DstPort, s.Proto)
}

// Dir is a policy's direction.
type Dir uint8

// The directions, by the kernel's numbers.
const (
	In Dir = iota
	Out
	Forward
)

func (d Dir) String() string {
	return map[Dir]string{In: "in", Out: "out", Forward: "fwd"}[d]
}

// A Mark is a firewall mark that packets must carry.
type Mark struct {
	Value uint32 `json:"value"`
	Mask  uint32 `json:"mask"`
}

// A Key identifies a policy: putting one with the same key replaces it.
type Key struct {
	Selector
	Dir  Dir    `json:"dir"`
	Mark Mark   `json:"mark,omitzero"`
	IfID uint32 `json:"if_id,omitempty"`
	// Label is the security context, in the kernel's encoding.
	Label string `json:"label,omitempty"`
}

// Reversed is the key for the answers to k's traffic, in that direction.
func (k Key) Reversed(dir Dir) Key {
	k.Dir, k.Src, k.Dst = dir, k.Dst, k.Src
	k.SrcPort, k.DstPort, k.SrcPortMask, k.DstPortMask = k.DstPort, k.SrcPort, k.DstPortMask, k.SrcPortMask
	return k
}

// Outline keeps of a key what a tunnel's two directions share: marks may differ, and pluto leaves the protocol out of inbound shunts.
func (k Key) Outline() Key {
	return Key{Selector: Selector{Src: k.Src, Dst: k.Dst, SrcPort: k.SrcPort, DstPort: k.DstPort}, IfID: k.IfID}
}

func (k Key) String() string { return fmt.Sprintf("%v %v", k.Dir, k.Selector) }

// A Lifetime is the kernel's limits on an SA or policy. Times are seconds from its creation or first use; zero is none.
type Lifetime struct {
	SoftBytes, HardBytes, SoftPackets, HardPackets uint64
	SoftAdd, HardAdd, SoftUse, HardUse             uint64
}

// Unlimited is the lifetime of something that never expires.
var Unlimited = Lifetime{SoftBytes: 1<<64 - 1, HardBytes: 1<<64 - 1, SoftPackets: 1<<64 - 1, HardPackets: 1<<64 - 1}

// A Policy says what happens to the traffic of its selector.
type Policy struct {
	Key
	// Priority decides among matching policies: the lowest number wins.
	Priority  uint32
	Block     bool
	Templates []Template
	Lifetime  Lifetime
	// Added is when it was put, in seconds of the wall clock.
	Added uint64
	// Index is the kernel's number for it. A policy that replaces another inherits that, and one that is put after a delete doesn't.
	Index uint32
	// Unserved is for whoever reads a dump, to note that neither an SA nor an inbound policy goes with the template. The kernel has no such flag.
	Unserved bool

	flags, share uint8
	offload      string
}

// ModeTransport is the mode of SAs and templates that add no outer header.
const ModeTransport = 0

// A Template describes an SA that a policy's traffic must pass. A zero SPI, or inbound a zero Reqid, matches any.
type Template struct {
	Src, Dst   netip.Addr
	SPI, Reqid uint32
	Proto      uint8
	Mode       uint8
	Optional   bool

	share      uint8
	algorithms [3]uint32
}

// An SAID identifies an SA.
type SAID struct {
	Dst   netip.Addr `json:"dst"`
	SPI   uint32     `json:"spi"`
	Proto uint8      `json:"proto"`
	Mark  Mark       `json:"mark,omitzero"`
}

func (id SAID) String() string {
	name := map[uint8]string{unix.IPPROTO_ESP: "esp", unix.IPPROTO_AH: "ah", unix.IPPROTO_COMP: "comp"}[id.Proto]
	return fmt.Sprintf("%s.%x@%v", name, id.SPI, id.Dst)
}

// An SA is a security association, without its keys.
type SA struct {
	SAID
	Src   netip.Addr
	Reqid uint32
	Mode  uint8
	// SrcPort and DstPort are set for ESP in UDP.
	SrcPort, DstPort uint16
	Lifetime         Lifetime
	Bytes, Packets   uint64
	// Added is when it was installed, in seconds of the wall clock.
	Added uint64
	// Unrestorable says why it can't be put back once it has been deleted, and is nil if it can.
	Unrestorable error
}

// A Dump is the kernel's state, newest first whatever the wall clock did.
// It has no larval SAs, and no policies of sockets or of the sub type.
type Dump struct {
	SAs      []SA
	Policies []Policy
}
