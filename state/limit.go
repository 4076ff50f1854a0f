package state

import (
	"slices"
	"time"

	"pluto-supervisor/internal/xfrm"
)

// A clock turns --keep-for into the kernel's limits, which count from an object's creation.
type clock struct {
	now     time.Time
	keepFor time.Duration
	// lifetime is the one that the tunnel at hand was negotiated with, in seconds, or zero.
	lifetime uint64
}

// within is the clock for a tunnel whose SAs have that lifetime.
func (c clock) within(lifetime uint64) clock {
	c.lifetime = lifetime
	return c
}

// limit is an SA's lifetime once its pluto has gone. A limit that it already has stands, and none is beyond the SA's own lifetime.
func (c clock) limit(sa xfrm.SA) xfrm.Lifetime {
	l := sa.Lifetime
	if l.HardAdd == 0 {
		l.HardAdd = uint64(max(0, c.now.Unix()-int64(sa.Added)) + int64(max(1, c.keepFor.Seconds())))
	}
	if c.lifetime != 0 {
		l.HardAdd = min(l.HardAdd, c.lifetime)
	}
	return l
}

// bridgeSeconds is how long a bridge over that SA may live: a little less, since a bridge without its SA is a black hole.
func (c clock) bridgeSeconds(sa xfrm.SA) uint64 {
	const margin = 2
	return uint64(max(1, int64(sa.Added+c.limit(sa).HardAdd)-c.now.Unix()-margin))
}

func (c clock) limitAll(t tunnel) []change {
	var changes []change
	for _, sa := range slices.Concat(t.outSAs, t.inSAs) {
		if l := c.limit(sa); l != sa.Lifetime {
			changes = append(changes, limitSA{sa.SAID, l})
		}
	}
	return changes
}
