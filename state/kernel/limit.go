package kernel

import (
	"slices"
	"time"

	"pluto-supervisor/internal/xfrm"
)

// A Clock turns --keep-for into the kernel's limits, which count from an object's creation.
type Clock struct {
	Now     time.Time
	KeepFor time.Duration
	// lifetime is the one that the tunnel at hand was negotiated with, in seconds, or zero.
	lifetime uint64
}

// Within is the clock for a tunnel whose SAs have that lifetime.
func (c Clock) Within(lifetime uint64) Clock {
	c.lifetime = lifetime
	return c
}

// Limit is an SA's lifetime once its pluto has gone. A limit that it already has stands, and none is beyond the SA's own lifetime.
func (c Clock) Limit(sa xfrm.SA) xfrm.Lifetime {
	l := sa.Lifetime
	if l.HardAdd == 0 {
		l.HardAdd = uint64(max(0, c.Now.Unix()-int64(sa.Added)) + int64(max(1, c.KeepFor.Seconds())))
	}
	if c.lifetime != 0 {
		l.HardAdd = min(l.HardAdd, c.lifetime)
	}
	return l
}

// BridgeSeconds is how long a bridge over that SA may live: a little less, since a bridge without its SA is a black hole.
func (c Clock) BridgeSeconds(sa xfrm.SA) uint64 {
	const margin = 2
	return uint64(max(1, int64(sa.Added+c.Limit(sa).HardAdd)-c.Now.Unix()-margin))
}

func (c Clock) LimitAll(t Tunnel) []Change {
	var changes []Change
	for _, sa := range slices.Concat(t.OutSAs, t.InSAs) {
		if l := c.Limit(sa); l != sa.Lifetime {
			changes = append(changes, LimitSA{sa.SAID, l})
		}
	}
	return changes
}
