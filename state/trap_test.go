package state

import (
	"net/netip"
	"testing"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

func TestOnlyTheRestOfTheKernelTellsATrapFromTransportMode(t *testing.T) {
	const reqid = 100
	template := xfrm.Template{Src: netip.IPv4Unspecified(), Dst: netip.IPv4Unspecified(), Proto: 50, Reqid: reqid}
	out := xfrm.Policy{
		Key:       xfrm.Key{Selector: xfrm.Selector{Src: netip.PrefixFrom(here, 32), Dst: netip.PrefixFrom(there, 32)}, Dir: xfrm.Out},
		Templates: []xfrm.Template{template},
	}
	in := xfrm.Policy{Key: out.Reversed(xfrm.Out), Templates: out.Templates}
	in.Dir = xfrm.In
	sa := xfrm.SA{SAID: xfrm.SAID{Dst: there, SPI: 1, Proto: 50}, Src: here, Reqid: reqid}
	kept, tunnelMode, otherPeer := sa, sa, sa
	kept.Lifetime, tunnelMode.Mode, otherPeer.Dst = kernel.NewTag(out.Key).Lifetime(), 1, there.Next()

	for beside, c := range map[string]struct {
		rest   xfrm.Dump
		tunnel bool
	}{
		"nothing":                 {},
		"its SA":                  {xfrm.Dump{SAs: []xfrm.SA{sa}}, true},
		"its inbound policy":      {xfrm.Dump{Policies: []xfrm.Policy{in}}, true},
		"an earlier pluto's SA":   {rest: xfrm.Dump{SAs: []xfrm.SA{kept}}},
		"an SA in tunnel mode":    {rest: xfrm.Dump{SAs: []xfrm.SA{tunnelMode}}},
		"an SA with another peer": {rest: xfrm.Dump{SAs: []xfrm.SA{otherPeer}}},
	} {
		dump := xfrm.Dump{Policies: append([]xfrm.Policy{out}, c.rest.Policies...), SAs: c.rest.SAs}
		kernel.MarkUnserved(dump)
		p := dump.Policies[0]
		if keepsReqid := kernel.WithoutReqid(p).Templates[0].Reqid == reqid; kernel.IsTunnel(p) != c.tunnel || keepsReqid != c.tunnel {
			t.Errorf("beside %s, it is a tunnel's: %v, and keeps its reqid: %v", beside, kernel.IsTunnel(p), keepsReqid)
		}
	}
}
