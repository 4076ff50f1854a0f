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
