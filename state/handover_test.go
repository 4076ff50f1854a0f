package state

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/internal/xfrm/xfrmtest"
)

func TestNoHandoverOfAnSAThatCannotBePutBack(t *testing.T) {
	m, conns := &model{}, []conn{{number: 0}, {number: 1}}
	for i := range conns {
		m.establish(&conns[i], 16389+4*uint32(i), 100+2*uint32(i))
	}
	m.SA(conns[1].in).Unrestorable = xfrm.ErrOffloaded
	k := newKeeper(m, "")
	_, err := poll(k, conns, conns)
	must(t, err)

	must(t, k.CheckHandOver(map[string]bool{"a": true}))
	if err := k.CheckHandOver(map[string]bool{"a": true, "b": true}); !errors.Is(err, xfrm.ErrOffloaded) {
		t.Errorf("have %v", err)
	}
}

func TestPlutoLetsGoOfNothingWithoutItsBridge(t *testing.T) {
	m, c := &model{}, conn{priority: 100}
	m.establish(&c, 16389, 100)
	k := newKeeper(m, "")
	_, err := poll(k, []conn{c}, []conn{c})
	must(t, err)

	m.Before = func() error { return xfrmtest.ErrRefused }
	err = k.HandOver(map[string]bool{c.name(): true}, func() error {
		t.Error("pluto is told to let go")
		return nil
	})
	if !errors.Is(err, xfrmtest.ErrRefused) || m.Send(c.selector()) != c.out {
		t.Errorf("have %v, and the traffic goes to %d", err, m.Send(c.selector()))
	}
}

// Pluto keeps the SAs that a restarted peer has forgotten beside the new ones, so a tunnel may have several generations.
// They come back from its deletes in any order.
func TestAHandoverStaysOnTheSAsThatThePeerUses(t *testing.T) {
	const forgotten, used, unused = 100, 200, 300
	for name, tt := range map[string]struct{ before, meanwhile []uint32 }{
		"they are the newest":           {before: []uint32{forgotten, used}},
		"they come after the bridge":    {before: []uint32{forgotten}, meanwhile: []uint32{used}},
		"the peer never got the newest": {before: []uint32{forgotten, used, unused}},
	} {
		for seed := range uint64(20) {
			t.Run(fmt.Sprint(name, ", seed ", seed), func(t *testing.T) {
				m, c := &model{}, conn{priority: 100}
				var generations []conn
				establish := func(spis []uint32) {
					for _, spi := range spis {
						m.establish(&c, 16389, spi)
						generations = append(generations, c)
					}
					m.SA(forgotten + 1).Packets = 1
				}
				establish(tt.before)
				k := newKeeper(m, "")
				_, err := poll(k, []conn{c}, generations)
				must(t, err)

				must(t, k.HandOver(map[string]bool{c.name(): true}, func() error {
					establish(tt.meanwhile)
					m.Policies = slices.DeleteFunc(m.Policies, func(p xfrm.Policy) bool { return p.User == 0 })
					sas := slices.Clone(m.SAs)
					for _, i := range rand.New(rand.NewPCG(seed, 0)).Perm(len(sas)) {
						must(t, m.DeleteForPluto(sas[i].SAID))
					}
					return nil
				}))
				tend(t, k, 0)
				m.SA(used+1).Packets++
				tend(t, k, 0)
				if have := m.Send(c.selector()); have != used {
					t.Errorf("sends on %d", have)
				}
			})
		}
	}
}
