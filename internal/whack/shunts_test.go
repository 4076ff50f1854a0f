package whack

import (
	"net/netip"
	"slices"
	"testing"
	"time"
)

func TestOpportunisticShuntsAreListed(t *testing.T) {
	want := []BareShunt{{Src: netip.MustParsePrefix("192.0.2.1/32"), Dst: netip.MustParsePrefix("192.0.2.2/32")}}
	for version, reply := range map[string]Reply{
		"4.10": "000 nhelpers=-1, uniqueids=yes, dnssec-enable=yes, logappend=yes, logip=yes, shuntlifetime=15s, xfrmlifetime=30s\n" +
			"000 Bare Shunt list:\n000  \n000 192.0.2.1/32 -0-> 192.0.2.2/32 => %pass 0    oe-failed\n",
		"5.2": "nhelpers=-1, uniqueids=yes, dnssec-enable=yes, shuntlifetime=15s, xfrmlifetime=30s\n" +
			"Bare Shunt list:\n \n192.0.2.1/32 -0-> 192.0.2.2/32 => %pass    oe-failing\n",
	} {
		if l := ParseListing(reply); !slices.Equal(l.BareShunts, want) || l.ShuntLifetime != 15*time.Second {
			t.Errorf("%s: have %+v", version, l)
		}
	}
}
