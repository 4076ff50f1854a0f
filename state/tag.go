package state

import (
	"fmt"
	"hash/fnv"

	"pluto-supervisor/internal/xfrm"
)

// Our own policies differ from pluto's in the selector's user field, so that pluto's never replace them.
// These values, and the tag's layout, are a stored format: a later release finds them in the kernel.
const (
	bridgeUser = 0x70730001
	guardUser  = 0x70730002
)

// A tag marks an SA or a policy as kept from a dead pluto, and ties it to the others of its tunnel.
// It is stored as a soft limit on the time in use, of billions of years.
type tag uint64

const (
	tagMagic  tag = 0x0070 << 48
	magicMask tag = 0xffff << 48
	idMask    tag = 1<<40 - 1

	// tagInbound is for an SA that receives.
	tagInbound tag = 1 << 40
	// tagTunnel is for what was an established tunnel, as opposed to a trap or a shunt.
	tagTunnel tag = 1 << 41
	// tagPresumed is for a tunnel that only looks like pluto's. Its own SAs and policies are never changed.
	tagPresumed tag = 1 << 42
)

func newTag(key xfrm.Key) tag {
	hash := fnv.New64a()
	fmt.Fprintln(hash, key.Src, key.Dst, key.Proto, key.SrcPort, key.DstPort, key.Mark, key.IfID, key.Label)
	return tagMagic | tag(hash.Sum64())&idMask
}

// tagOf is zero for what we don't keep.
func tagOf(l xfrm.Lifetime) tag {
	if t := tag(l.SoftUse); t&magicMask == tagMagic {
		return t
	}
	return 0
}

func (t tag) id() tag { return t & (magicMask | idMask) }

func (t tag) has(flag tag) bool { return t&flag != 0 }

func (t tag) lifetime() xfrm.Lifetime {
	l := xfrm.Unlimited
	l.SoftUse = uint64(t)
	return l
}

func withUser(key xfrm.Key, user uint32) xfrm.Key {
	key.User = user
	return key
}

// protects reports whether a policy keeps its traffic from leaving in the clear.
func protects(p xfrm.Policy) bool { return p.Block || len(p.Templates) > 0 }

// inSeries reports whether pluto could have dealt this reqid: it counts in fours from 16388, ESP at +1 and IPComp at +2.
func inSeries(reqid uint32) bool { return reqid >= 16388 && reqid%4 != 3 }

// Note says for a person what an SA or a policy is to us, by its selector's user field and its lifetime. It begins with a comma, or is empty.
func Note(user uint32, lifetime xfrm.Lifetime) string {
	switch t := tagOf(lifetime); {
	case user == guardUser:
		return ", a guard or a gap in one"
	case user == bridgeUser:
		return fmt.Sprintf(", a bridge of tunnel %x", uint64(t&idMask))
	case t != 0:
		return fmt.Sprintf(", kept of tunnel %x", uint64(t&idMask))
	}
	return ""
}
