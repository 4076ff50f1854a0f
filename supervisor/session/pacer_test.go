package session

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"pluto-supervisor/supervisor/converge"
)

var onePeer, otherPeer = netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("192.0.2.3")

func TestOnlyThePeersOwnSAEndsItsTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		added, began := make(chan netip.Addr, 2), time.Now()
		p := pacer{added: added}
		added <- otherPeer
		time.AfterFunc(converge.MostPace/2, func() { added <- onePeer })
		if next := p.awaitSA(t.Context(), onePeer); !next || time.Since(began) != converge.MostPace/2 {
			t.Errorf("await says %v after %v", next, time.Since(began))
		}
	})
}

func TestAbsentPeersCostLittleUntilOneAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		added, began, listings := make(chan netip.Addr, 1), time.Now(), 0
		p := pacer{added: added}
		for range 200 {
			if p.awaitTurn(t.Context(), converge.Turn{Rank: converge.Stopped}); !p.awaitSA(t.Context(), onePeer) {
				listings++
			}
		}
		if took := time.Since(began); took > 3*time.Second || listings != 2 {
			t.Errorf("200 absent peers took %v and %d listings", took, listings)
		}
		added <- onePeer
		if p.awaitTurn(t.Context(), converge.Turn{Rank: converge.Stopped}); p.Patience() != converge.MostPace {
			t.Errorf("after a late answer, the next peer gets %v", p.Patience())
		}
	})
}

// throughWindow initiates quiet tunnels on a pluto that needs some time for each, one after the other, over a network.
// Every tenth peer may be absent. It returns how long that took, and the longest that an exchange waited in pluto.
func throughWindow(t *testing.T, tunnels int, work, network time.Duration, absentees bool) (took, queued time.Duration) {
	t.Helper()
	added := make(chan netip.Addr, 4*converge.WidestWindow)
	p, began, free := pacer{added: added}, time.Now(), time.Now()
	for i := range tunnels {
		peer := netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)})
		p.awaitTurn(t.Context(), converge.Turn{Rank: converge.Idle})
		p.Began(peer, time.Now())
		if absentees && i%10 == 0 {
			continue
		}
		wait := max(0, time.Until(free)-network)
		free, queued = time.Now().Add(network+wait+work), max(queued, wait)
		time.AfterFunc(time.Until(free), func() { added <- peer })
	}
	time.Sleep(time.Until(free))
	return time.Since(began), queued
}

func TestQuietTunnelsKeepPlutoBusyAndNoMore(t *testing.T) {
	const tunnels = 1000
	for _, tt := range []struct {
		work, network time.Duration
		absentees     bool
	}{
		{3 * time.Millisecond, 0, false}, {3 * time.Millisecond, 100 * time.Millisecond, false}, {3 * time.Millisecond, 100 * time.Millisecond, true},
		{70 * time.Millisecond, 0, false}, {70 * time.Millisecond, 100 * time.Millisecond, true}, {20 * time.Millisecond, 600 * time.Millisecond, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			took, queued := throughWindow(t, tunnels, tt.work, tt.network, tt.absentees)
			if took > tunnels*tt.work*6/5 || queued > time.Second {
				t.Errorf("%+v: took %v, with a queue of %v", tt, took, queued)
			}
		})
	}
}
