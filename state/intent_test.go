package state

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm/xfrmtest"
	"pluto-supervisor/state/bridge"
)

// pollAs has the keeper look at a pluto that has loaded c, with no trap and no tunnel.
func pollAs(t *testing.T, k *Keeper, c conn, asked bridge.Intent) bridge.Findings {
	t.Helper()
	listed := c.listed()
	listed.Routed = false
	found, err := k.Poll(func(bool) (*whack.Loaded, []whack.State, error) {
		return whack.NewLoaded([]whack.Connection{listed}), nil, nil
	}, func(string) bridge.Intent { return asked })
	must(t, err)
	return found
}

func TestAGuardFollowsTheIntent(t *testing.T) {
	for name, tt := range map[string]struct {
		asked  bridge.Intent
		closed bool
	}{
		"meant to be routed": {bridge.Intent{Known: true, Routed: true}, true},
		"meant to be up":     {bridge.Intent{Known: true, Up: true}, true},
		"only loaded":        {bridge.Intent{Known: true}, false},
		"deleted":            {bridge.Intent{}, false},
	} {
		m, c := &model{}, conn{priority: 100}
		m.establish(&c, 16389, 100)
		k := newKeeper(m, "")
		_, err := poll(k, []conn{c}, []conn{c})
		must(t, err)
		// Pluto removes the tunnel by itself.
		m.Policies, m.SAs = m.Policies[3:], nil
		if pollAs(t, k, c, tt.asked); (m.Send(c.selector()) != cleartext) != tt.closed {
			t.Errorf("%s: have %v", name, m.Policies)
		}
	}
}

func TestATunnelThatCameAfterTheDownStaysOnItsBridge(t *testing.T) {
	m, k, c := crashed(t, "", nil)
	for range 2 {
		pollAs(t, k, c, bridge.Intent{Known: true, TakenDown: true})
	}
	if m.Send(c.selector()) != c.out {
		t.Errorf("have %v", m.Policies)
	}
}

func TestABridgingThatFailsIsFinishedLater(t *testing.T) {
	const changes = 8 // three bridges, two SAs and three closures
	for taken := range changes {
		synctest.Test(t, func(t *testing.T) {
			m, c := &model{}, conn{priority: 100}
			m.establish(&c, 16389, 100)
			old, k := c, newKeeper(m, "")
			_, err := poll(k, []conn{c}, []conn{c})
			must(t, err)
			m.refuseAfter(taken)
			if _, err := k.Bridge(); !errors.Is(err, xfrmtest.ErrRefused) {
				t.Fatalf("after %d changes, the bridging says %v", taken, err)
			}
			m.Before = nil
			tend(t, k, k.UntilDistinct())
			m.route(c)
			if m.Send(c.selector()) != old.out || m.SA(old.out).Lifetime.HardAdd == 0 || m.SA(old.in).Lifetime.HardAdd == 0 {
				t.Fatalf("after %d changes, the old SAs are not bridged and limited: %v", taken, m.SAs)
			}
			m.establish(&c, 16393, 200)
			m.SA(c.in).Packets++
			for range 3 {
				tend(t, k, 2*time.Second)
			}
			if len(m.SAs) != 2 || m.Send(c.selector()) != c.out || k.Busy() {
				t.Errorf("after %d changes, the old SAs are not retired: %v", taken, m.SAs)
			}
		})
	}
}

func TestAFlushWhoseEventWasLostFencesNothing(t *testing.T) {
	for _, flushed := range []bool{true, false} {
		m, conns := &model{}, []conn{{number: 0}, {number: 1}}
		for i := range conns {
			m.establish(&conns[i], 16389+4*uint32(i), 100+2*uint32(i))
		}
		k := newKeeper(m, "")
		_, err := poll(k, conns, conns)
		must(t, err)
		if flushed {
			m.Policies = nil
		} else {
			must(t, m.DeletePolicy(m.Policies[1].Key))
		}
		k.NoteLostEvents()
		found, err := poll(k, conns, conns)
		must(t, err)
		if (len(found.Fenced) == 0) != flushed || found.Removed["a"] != flushed || (m.Send(conns[0].selector()) != cleartext) != flushed {
			t.Errorf("flushed is %v, and the poll finds %+v", flushed, found)
		}
	}
}
