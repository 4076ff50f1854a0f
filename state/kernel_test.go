package state

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// A model is the kernel, as far as the planners rely on it; the lab shows that the real one agrees.
type model struct {
	policies []xfrm.Policy // in the order of precedence among equals
	sas      []xfrm.SA     // newest first
	// budget is how many more changes it takes before the supervisor is killed, or negative.
	budget int
	// skip is a policy that the next dump misses.
	skip xfrm.Key
	// after runs after each change.
	after func()
	// overtake runs once, just after the next dump.
	overtake func()
}

var errKilled = errors.New("killed")

func (m *model) change(f func()) error {
	if m.budget == 0 {
		return errKilled
	}
	m.budget--
	if f(); m.after != nil {
		m.after()
	}
	return nil
}

func (*model) TakeTurn() func() { return func() {} }

func (m *model) Dump() (xfrm.Dump, error) {
	policies := slices.DeleteFunc(slices.Clone(m.policies), func(p xfrm.Policy) bool { return p.Key == m.skip })
	m.skip = xfrm.Key{}
	dump := xfrm.Dump{Policies: policies, SAs: slices.Clone(m.sas)}
	if overtake := m.overtake; overtake != nil {
		m.overtake = nil
		overtake()
	}
	return dump, nil
}

func (m *model) put(p xfrm.Policy) {
	if i := slices.IndexFunc(m.policies, func(old xfrm.Policy) bool { return old.Key == p.Key }); i >= 0 {
		m.policies[i] = p
	} else {
		m.policies = append(m.policies, p)
	}
}

func (m *model) Put(p xfrm.Policy) error { return m.change(func() { m.put(p) }) }

func (m *model) DeletePolicy(key xfrm.Key) error {
	return m.change(func() { m.policies = slices.DeleteFunc(m.policies, func(p xfrm.Policy) bool { return p.Key == key }) })
}

func (m *model) DeletePolicyIf(key xfrm.Key, meant func(xfrm.Policy) bool) error {
	return m.change(func() {
		m.policies = slices.DeleteFunc(m.policies, func(p xfrm.Policy) bool { return p.Key == key && meant(p) })
	})
}

func (m *model) DeleteSA(id xfrm.SAID) error {
	return m.change(func() { m.sas = slices.DeleteFunc(m.sas, func(sa xfrm.SA) bool { return sa.SAID == id }) })
}

func (m *model) SetLifetime(id xfrm.SAID, l xfrm.Lifetime) error {
	return m.change(func() { m.sa(id.SPI).Lifetime = l })
}

func (m *model) sa(spi uint32) *xfrm.SA {
	if i := slices.IndexFunc(m.sas, func(sa xfrm.SA) bool { return sa.SPI == spi }); i >= 0 {
		return &m.sas[i]
	}
	return &xfrm.SA{}
}

func (m *model) lookup(dir xfrm.Dir, packet xfrm.Selector) (best *xfrm.Policy) {
	for i, p := range m.policies {
		if p.Dir == dir && p.Overlaps(packet) && (best == nil || p.Priority < best.Priority) {
			best = &m.policies[i]
		}
	}
	return best
}

// The fates of a packet that no SA carries.
const dropped, cleartext = 0, 1

// send returns the SPI that a packet leaves on, or its other fate.
func (m *model) send(packet xfrm.Selector) uint32 {
	p := m.lookup(xfrm.Out, packet)
	if p == nil || !protects(*p) {
		return cleartext
	}
	for _, sa := range m.sas {
		if t := p.Templates; !p.Block && sa.Reqid == t[0].Reqid && sa.Dst == t[0].Dst && (t[0].SPI == 0 || t[0].SPI == sa.SPI) {
			return sa.SPI
		}
	}
	return dropped
}

// accepts reports whether the answer to a packet is let in, if it comes on that SA.
func (m *model) accepts(packet xfrm.Selector, spi uint32) bool {
	p, sa := m.lookup(xfrm.In, mirror(xfrm.Key{Selector: packet}).Selector), m.sa(spi)
	if p == nil || p.Block || len(p.Templates) == 0 || sa.SPI == 0 {
		return false
	}
	t := p.Templates[0]
	return t.Src == sa.Src && (t.Reqid == 0 || t.Reqid == sa.Reqid) && (t.SPI == 0 || t.SPI == spi)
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
	if dir == xfrm.In {
		p.Key = mirror(p.Key)
		p.Dir = xfrm.In
	}
	return p
}

func (m *model) route(c conn) {
	m.put(c.policy(xfrm.Out, xfrm.Template{Src: netip.IPv4Unspecified(), Dst: netip.IPv4Unspecified(), Proto: 50}))
}

func (m *model) establish(c *conn, reqid, spi uint32) {
	c.out, c.in = spi, spi+1
	sa := func(src, dst netip.Addr, spi uint32) xfrm.SA {
		return xfrm.SA{SAID: xfrm.SAID{Dst: dst, SPI: spi, Proto: 50}, Src: src, Reqid: reqid, Mode: 1, Lifetime: xfrm.Unlimited, Added: uint64(time.Now().Unix())}
	}
	m.sas = append([]xfrm.SA{sa(here, there, c.out), sa(there, here, c.in)}, m.sas...)
	m.put(c.policy(xfrm.In, xfrm.Template{Src: there, Dst: here, Proto: 50, Reqid: reqid, Mode: 1}))
	m.put(c.policy(xfrm.Out, xfrm.Template{Src: here, Dst: there, Proto: 50, Reqid: reqid, Mode: 1}))
}

// survey has the keeper look at a pluto with these connections, of which those in up are established.
func survey(k *Keeper, conns, up []conn) (Findings, error) {
	var listing whack.Listing
	for _, c := range conns {
		listing.Connections = append(listing.Connections, whack.Connection{
			Name: c.name(), Parsed: true, Routed: true,
			Local:  whack.End{Host: here, Subnets: []whack.Subnet{{Prefix: c.selector().Src}}},
			Remote: whack.End{Host: there, Subnets: []whack.Subnet{{Prefix: c.selector().Dst}}},
		})
	}
	for _, c := range up {
		listing.States = append(listing.States, whack.State{Name: c.name(), SAs: []xfrm.SAID{{Dst: there, SPI: c.out, Proto: 50}, {Dst: here, SPI: c.in, Proto: 50}}})
	}
	return k.Survey(func(bool) (*Roster, []whack.State, error) { return NewRoster(listing.Connections), listing.States, nil }, func(string) Standing { return Standing{Known: true} })
}

func newKeeper(m *model, dir string) *Keeper {
	k, _ := NewKeeper(KeeperConfig{Kernel: m, Dir: dir, Epoch: "epoch", KeepFor: time.Hour, ClaimTimeout: time.Minute, OtherIKE: func() bool { return false }})
	return k
}
