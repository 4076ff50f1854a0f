package session

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"pluto-supervisor/internal/whack"
)

var onePeer, otherPeer = netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("192.0.2.3")

func TestOnlyThePeersOwnSAEndsItsTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		added, began := make(chan netip.Addr, 2), time.Now()
		p := pacer{added: added}
		added <- otherPeer
		time.AfterFunc(mostPace/2, func() { added <- onePeer })
		if next := p.await(t.Context(), onePeer); !next || time.Since(began) != mostPace/2 {
			t.Errorf("await says %v after %v", next, time.Since(began))
		}
	})
}

func TestAbsentPeersCostLittleUntilOneAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		added, began, listings := make(chan netip.Addr, 1), time.Now(), 0
		p := pacer{added: added}
		for range 200 {
			if p.begin(); !p.await(t.Context(), onePeer) {
				listings++
			}
		}
		if took := time.Since(began); took > 3*time.Second || listings != 2 {
			t.Errorf("200 absent peers took %v and %d listings", took, listings)
		}
		added <- onePeer
		if p.begin(); p.patience() != mostPace {
			t.Errorf("after a late answer, the next peer gets %v", p.patience())
		}
	})
}

func TestAPeerThatHasAnsweredGetsLonger(t *testing.T) {
	for phase, want := range map[string]time.Duration{
		"STATE_V2_PARENT_I1": mostPace, "IKE_SA_INIT_I": mostPace, "STATE_MAIN_I1": mostPace,
		"STATE_V2_PARENT_I2": longestYield, "IKE_AUTH_I": longestYield, "NEW_CHILD_I1": longestYield, "ESTABLISHED_IKE_SA": 0,
	} {
		var p pacer
		began, waited := time.Now(), time.Duration(0)
		for p.underWay(began.Add(waited), []whack.State{{Serial: 1, Phase: phase}}) {
			waited += 100 * time.Millisecond
		}
		if waited != want {
			t.Errorf("%s: waited %v; want %v", phase, waited, want)
		}
	}
}

// throughWindow initiates quiet tunnels on a pluto that needs some time for each, one after the other, over a network.
// Every tenth peer may be absent. It returns how long that took, and the longest that an exchange waited in pluto.
func throughWindow(t *testing.T, tunnels int, work, network time.Duration, absentees bool) (took, queued time.Duration) {
	t.Helper()
	added := make(chan netip.Addr, 4*widestWindow)
	p, began, free := pacer{added: added}, time.Now(), time.Now()
	for i := range tunnels {
		peer := netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)})
		p.awaitFewerThan(t.Context(), p.window.width())
		p.window.enter(peer)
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
