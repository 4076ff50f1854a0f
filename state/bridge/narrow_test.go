package bridge

import (
	"net/netip"
	"testing"

	"pluto-supervisor/internal/xfrm"
)

func TestANarrowedBridgeGoesAheadOfPlutosNextPolicy(t *testing.T) {
	between := func(bits int) xfrm.Selector {
		return xfrm.Selector{Src: netip.PrefixFrom(netip.MustParseAddr("10.1.0.0"), bits), Dst: netip.PrefixFrom(netip.MustParseAddr("10.2.0.0"), bits)}
	}
	// Pluto gives 1757393 to a tunnel between two /24, and 1755337 to one between two /28.
	for bridge, want := range map[uint32]uint32{1757392: 1755336, 1757393: 1755337, 999: 999} {
		if have := priorityOfPart(bridge, between(24), between(28)); have != want {
			t.Errorf("a bridge at %d moves to %d, want %d", bridge, have, want)
		}
	}
}
