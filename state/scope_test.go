package state

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

func TestRangesOverlapAsTheirPrefixesDo(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	prefix := func() netip.Prefix {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(random.Uint32())}), 25+random.IntN(8))
	}
	for range 2000 {
		prefixes, p := []netip.Prefix{prefix(), prefix(), prefix(), prefix()}, prefix()
		if want := slices.ContainsFunc(prefixes, p.Overlaps); whack.RangesOf(prefixes).Overlap(p) != want {
			t.Fatalf("%v and %v: want %v", prefixes, p, want)
		}
	}
}

func TestAScopeLeavesOutOnlyWhatSharesNoTraffic(t *testing.T) {
	end := func(host, subnet string) whack.End {
		addr, _ := netip.ParseAddr(host) // the invalid one stands for %any
		return whack.End{Host: addr, Subnets: []whack.Subnet{{Prefix: netip.MustParsePrefix(subnet)}}}
	}
	site := whack.Connection{Name: "site", Parsed: true, Local: end("192.0.2.1", "10.1.0.0/24"), Remote: end("192.0.2.2", "10.2.0.0/24")}
	roamers := whack.Connection{Name: "roamers", Parsed: true, Local: end("192.0.2.1", "10.1.0.0/24"), Remote: end("", "10.9.0.0/24")}
	for _, tt := range []struct {
		c        whack.Connection
		src, dst string
		want     bool
	}{
		{site, "10.1.0.0/24", "10.2.0.0/24", true}, {site, "10.2.0.7/32", "10.1.0.0/24", true}, {site, "0.0.0.0/0", "0.0.0.0/0", true},
		{site, "10.1.0.0/24", "10.3.0.0/24", false}, {site, "::/0", "::/0", false},
		{roamers, "10.1.0.0/24", "10.3.0.0/24", true}, {roamers, "10.4.0.0/24", "10.3.0.0/24", false},
		{whack.Connection{Name: "unresolved"}, "10.4.0.0/24", "10.3.0.0/24", true},
	} {
		policy := xfrm.Selector{Src: netip.MustParsePrefix(tt.src), Dst: netip.MustParsePrefix(tt.dst)}
		if have := whack.NewLoaded([]whack.Connection{tt.c}).Scope().Takes(policy); have != tt.want {
			t.Errorf("%s and %v: have %v", tt.c.Name, policy, have)
		}
	}
}
