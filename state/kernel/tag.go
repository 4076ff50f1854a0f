package kernel

import (
	"fmt"
	"hash/fnv"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/guard"
)

// Our own policies differ from pluto's in the selector's user field, so that pluto's never replace them.
// These values, and the tag's layout, are a stored format: a later release finds them in the kernel.
const (
	BridgeUser = 0x70730001
	GuardUser  = guard.User
)

// A Tag marks an SA or a policy as kept from a dead pluto, and ties it to the others of its tunnel.
// It is stored as a soft limit on the time in use, of billions of years.
type Tag uint64

const (
	tagMagic  Tag = 0x0070 << 48
	magicMask Tag = 0xffff << 48
	idMask    Tag = 1<<40 - 1

	// TagInbound is for an SA that receives.
	TagInbound Tag = 1 << 40
	// TagTunnel is for what was an established tunnel, as opposed to a trap or a shunt.
	TagTunnel Tag = 1 << 41
	// TagAdopted is for a tunnel that only looks like pluto's. Its own SAs and policies are never changed.
	TagAdopted Tag = 1 << 42

	// The five bits from here have an SA's generation.
	generationShift = 43
	lastGeneration  = 1<<5 - 1
)

func NewTag(key xfrm.Key) Tag {
	hash := fnv.New64a()
	fmt.Fprintln(hash, key.Src, key.Dst, key.Proto, key.SrcPort, key.DstPort, key.Mark, key.IfID, key.Label)
	return tagMagic | Tag(hash.Sum64())&idMask
}

// Next is another ID, for when this one is taken.
func (t Tag) Next() Tag { return tagMagic | (t+1)&idMask }

// TagOf is zero for what we don't keep.
func TagOf(l xfrm.Lifetime) Tag {
	if t := Tag(l.SoftUse); t&magicMask == tagMagic {
		return t
	}
	return 0
}

func (t Tag) ID() Tag { return t & (magicMask | idMask) }

func (t Tag) Has(flag Tag) bool { return t&flag != 0 }

// WithGeneration is the tag of an SA that has so many newer ones. The kernel lists first the SA that was installed last,
// so only those need it that may be deleted and put back, in whatever order.
func (t Tag) WithGeneration(newer int) Tag {
	return t | Tag(min(newer, lastGeneration))<<generationShift
}

func (t Tag) generation() int { return int(t >> generationShift & lastGeneration) }

func (t Tag) Lifetime() xfrm.Lifetime {
	l := xfrm.Unlimited
	l.SoftUse = uint64(t)
	return l
}

func WithUser(key xfrm.Key, user uint32) xfrm.Key {
	key.User = user
	return key
}

// IsProtective reports whether a policy keeps its traffic from leaving in the clear.
func IsProtective(p xfrm.Policy) bool { return p.Block || len(p.Templates) > 0 }

// InSeries reports whether pluto could have dealt this reqid: it counts in fours from 16388, ESP at +1 and IPComp at +2.
func InSeries(reqid uint32) bool { return reqid >= 16388 && reqid%4 != 3 }

// Note says for a person what an SA or a policy is to us, by its selector's user field and its lifetime. It begins with a comma, or is empty.
func Note(user uint32, lifetime xfrm.Lifetime) string {
	switch t := TagOf(lifetime); {
	case user == GuardUser:
		return ", a guard or a gap in one"
	case user == BridgeUser:
		return fmt.Sprintf(", a bridge of tunnel %x", uint64(t&idMask))
	case t != 0:
		return fmt.Sprintf(", kept of tunnel %x", uint64(t&idMask))
	}
	return ""
}
