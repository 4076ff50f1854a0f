package report

import (
	"net/netip"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
)

func TestAClientKeepsItsTimeAndBytesThroughARekeyAndACrash(t *testing.T) {
	on := func(spi uint32, added, bytes uint64) []bridge.Caller {
		return []bridge.Caller{{
			Identity: whack.Identity{ID: "@ann"}, Address: netip.MustParseAddr("192.0.2.7"), Subnet: netip.MustParsePrefix("10.9.0.1/32"),
			Added: added, Usage: []bridge.Usage{{SPI: spi, Inbound: true, Bytes: bytes}},
		}}
	}
	var cs callers
	cs.describe([]*connection{{isTemplate: true, observed: bridge.Observation{Callers: on(1, 100, 10)}}}, time.Now())
	cs.describe([]*connection{{isTemplate: true, observed: bridge.Observation{Callers: on(2, 200, 5)}}}, time.Now())
	have := cs.describe([]*connection{{isTemplate: true, keptCallers: on(2, 200, 7)}}, time.Now())
	want := status.Client{Identity: "@ann", Address: "192.0.2.7", Lease: "10.9.0.1", State: status.Bridged, Since: time.Unix(100, 0), InBytes: 17}
	if len(have) != 1 || have[0] != want {
		t.Errorf("have %+v", have)
	}
}

func TestTheSizesOfPools(t *testing.T) {
	for text, want := range map[string]uint64{"10.9.0.1-10.9.1.0": 256, "10.9.0.0/28": 16, "10.9.0.1": 1, "fd00::/120": 256, "fd00::/64": 1<<32 - 1} {
		if first, last, ok := parseRange(text); !ok || sizeOf(first, last) != want {
			t.Errorf("%s is %v to %v", text, first, last)
		}
	}
}
