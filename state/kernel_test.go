package state

import (
	"net/netip"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/internal/xfrm/xfrmtest"
	"pluto-supervisor/state/bridge"
)

// A model is the kernel, with a pluto that does what the test says.
type model struct{ xfrmtest.Kernel }

const cleartext = xfrmtest.Cleartext

// refuseAfter has the kernel take that many more changes, as if the supervisor were killed then.
func (m *model) refuseAfter(changes int) {
	m.Before = func() error {
		if changes--; changes < 0 {
			return xfrmtest.ErrRefused
		}
		return nil
	}
}

var (
	here  = netip.MustParseAddr("192.0.2.1")
	there = netip.MustParseAddr("192.0.2.2")
)

// A conn is a connection of the model's pluto, between the subnets of its number.
type conn struct {
	number   int
	priority uint32
	out, in  uint32 // the SPIs, once it is up
}

func (c conn) name() string { return string(rune('a' + c.number)) }

func (c conn) selector() xfrm.Selector {
	subnet := func(side byte) netip.Prefix {
		return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, side, byte(c.number), 0}), 24)
	}
	return xfrm.Selector{Src: subnet(1), Dst: subnet(2)}
}

func (c conn) policy(dir xfrm.Dir, t xfrm.Template) xfrm.Policy {
	p := xfrm.Policy{Key: xfrm.Key{Selector: c.selector(), Dir: xfrm.Out}, Priority: c.priority, Templates: []xfrm.Template{t}, Lifetime: xfrm.Unlimited}
	if dir != xfrm.Out {
		p.Key = p.Reversed(xfrm.Out)
		p.Dir = dir
	}
	return p
}

func (m *model) route(c conn) {
	m.Place(c.policy(xfrm.Out, xfrm.Template{Src: netip.IPv4Unspecified(), Dst: netip.IPv4Unspecified(), Proto: 50}))
}

func (m *model) establish(c *conn, reqid, spi uint32) {
	c.out, c.in = spi, spi+1
	sa := func(src, dst netip.Addr, spi uint32) xfrm.SA {
		return xfrm.SA{SAID: xfrm.SAID{Dst: dst, SPI: spi, Proto: 50}, Src: src, Reqid: reqid, Mode: 1, Lifetime: xfrm.Unlimited, Added: uint64(time.Now().Unix())}
	}
	m.SAs = append([]xfrm.SA{sa(here, there, c.out), sa(there, here, c.in)}, m.SAs...)
	m.Place(c.policy(xfrm.In, xfrm.Template{Src: there, Dst: here, Proto: 50, Reqid: reqid, Mode: 1}))
	m.Place(c.policy(xfrm.Out, xfrm.Template{Src: here, Dst: there, Proto: 50, Reqid: reqid, Mode: 1}))
	m.Place(c.policy(xfrm.Forward, xfrm.Template{Src: there, Dst: here, Proto: 50, Reqid: reqid, Mode: 1}))
}

// listed is the connection as pluto lists it once it is routed.
func (c conn) listed() whack.Connection {
	return whack.Connection{
		Name: c.name(), Parsed: true, Routed: true,
		Local:  whack.End{Host: here, Subnets: []whack.Subnet{{Prefix: c.selector().Src}}},
		Remote: whack.End{Host: there, Subnets: []whack.Subnet{{Prefix: c.selector().Dst}}},
	}
}

// poll has the keeper look at a pluto with these connections, of which those in up are established.
func poll(k *Keeper, conns, up []conn) (bridge.Findings, error) {
	var listing whack.Listing
	for _, c := range conns {
		listing.Connections = append(listing.Connections, c.listed())
	}
	for _, c := range up {
		listing.States = append(listing.States, whack.State{Name: c.name(), SAs: []xfrm.SAID{{Dst: there, SPI: c.out, Proto: 50}, {Dst: here, SPI: c.in, Proto: 50}}})
	}
	return k.Poll(func(bool) (*whack.Loaded, []whack.State, error) {
		return whack.NewLoaded(listing.Connections), listing.States, nil
	}, func(string) bridge.Intent { return bridge.Intent{Known: true} })
}

func newKeeper(m *model, dir string) *Keeper {
	k, _ := NewKeeper(KeeperConfig{Kernel: m, Dir: dir, Epoch: "epoch", KeepFor: time.Hour, ClaimTimeout: time.Minute, OtherIKE: func() bool { return false }})
	return k
}
