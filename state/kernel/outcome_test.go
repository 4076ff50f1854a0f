package kernel

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/internal/xfrm/xfrmtest"
)

func TestTheViewAfterAPlanIsThatOfAnotherDump(t *testing.T) {
	key := func(n int) xfrm.Key {
		subnet := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(n), 0, 0}), 16)
		return xfrm.Key{Dir: xfrm.Out, Selector: xfrm.Selector{Src: subnet, Dst: subnet}}
	}
	id := func(n int) xfrm.SAID { return xfrm.SAID{Dst: netip.MustParseAddr("192.0.2.2"), SPI: uint32(100 + n)} }
	objects := func(v *View) (lines []string) {
		for _, p := range v.Policies {
			lines = append(lines, fmt.Sprint(p.Key, p.Priority))
		}
		for _, sa := range v.SAs {
			lines = append(lines, fmt.Sprint(sa.SAID, sa.Lifetime))
		}
		slices.Sort(lines)
		return lines
	}
	rapid.Check(t, func(t *rapid.T) {
		k, snap := &xfrmtest.Kernel{}, NewSnapshot()
		for n := range 3 {
			k.Place(xfrm.Policy{Key: key(n)})
			k.SAs = append(k.SAs, xfrm.SA{SAID: id(n)})
		}
		dump, _ := k.Dump()
		before := NewView(dump, snap)
		unchanged := objects(before)

		var plan Plan
		for step := range rapid.IntRange(0, 8).Draw(t, "changes") {
			n := rapid.IntRange(0, 3).Draw(t, "object")
			plan.Add(rapid.SampledFrom([]Change{
				Put{xfrm.Policy{Key: key(n), Priority: uint32(1 + step)}}, DeletePolicy{key(n)}, DeleteSA{id(n)}, LimitSA{id(n), xfrm.Lifetime{HardAdd: uint64(1 + step)}},
			}).Draw(t, "change"))
		}
		if err := plan.Apply(k); err != nil {
			t.Fatal(err)
		}
		dump, _ = k.Dump()
		if have, want := objects(before.After(plan, snap)), objects(NewView(dump, snap)); !slices.Equal(have, want) {
			t.Errorf("after %v\nhave %q\nwant %q", plan, have, want)
		}
		if !slices.Equal(objects(before), unchanged) {
			t.Error("the first view has changed")
		}
	})
}
