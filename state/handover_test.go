package state

import (
	"errors"
	"testing"

	"pluto-supervisor/internal/xfrm"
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
