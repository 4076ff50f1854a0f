package state

import (
	"testing"
	"testing/synctest"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
)

// pollWithPeer is poll for one connection whose SAs last that long, and whose tunnel, if it has one, is with that peer.
func pollWithPeer(t *testing.T, k *Keeper, c conn, lifetime time.Duration, peer *whack.Identity) bridge.Findings {
	t.Helper()
	listed := c.listed()
	listed.Lifetime = lifetime
	var states []whack.State
	if peer != nil {
		sas := []xfrm.SAID{{Dst: there, SPI: c.out, Proto: 50}, {Dst: here, SPI: c.in, Proto: 50}}
		states = []whack.State{{Name: c.name(), SAs: sas, OwnsPolicy: true, Peer: *peer}}
	}
	list := func(bool) (*whack.Loaded, []whack.State, error) {
		return whack.NewLoaded([]whack.Connection{listed}), states, nil
	}
	found, err := k.Poll(list, func(string) bridge.Intent { return bridge.Intent{Known: true, FromConfig: true} })
	must(t, err)
	return found
}

func TestADismissalEndsOnlyThePeerThatItNames(t *testing.T) {
	for d, ends := range map[whack.Dismissal]bool{
		{ID: "@alice"}: true, {User: "al"}: true, {Addr: there}: true, {Connection: "a"}: true,
		{ID: "@bob"}: false, {User: "@alice"}: false, {Addr: here}: false, {Connection: "b"}: false, {}: false,
	} {
		m, c, dir := &model{}, conn{priority: 100}, t.TempDir()
		m.establish(&c, 16389, 100)
		pollWithPeer(t, newKeeper(m, dir), c, 0, &whack.Identity{ID: "@alice", User: "al"})
		k := newKeeper(m, dir) // who the peer was outlasts the supervisor
		_, err := k.Bridge()
		must(t, err)

		result, err := k.Dismiss(d)
		must(t, err)
		if len(m.SAs) == 0 != ends || len(result.Ended) == 1 != ends || result.Unknown != nil {
			t.Errorf("%+v leaves %d SAs, and says %+v", d, len(m.SAs), result)
		}
	}
}

func TestABridgeEndsWithItsSAsLifetime(t *testing.T) {
	for name, polled := range map[string]bool{"as its pluto listed it": true, "as the next pluto lists it": false} {
		synctest.Test(t, func(t *testing.T) {
			const lifetime = 10 * time.Minute
			m, c := &model{}, conn{priority: 100}
			m.establish(&c, 16389, 100)
			k := newKeeper(m, "")
			pollWithPeer(t, k, c, lifetime, &whack.Identity{})
			if !polled {
				k = newKeeper(m, "")
			}
			time.Sleep(time.Minute)
			_, err := k.Bridge()
			must(t, err)
			pollWithPeer(t, k, c, lifetime, nil)

			for _, step := range []struct {
				wait    time.Duration
				carries bool
			}{{8 * time.Minute, true}, {time.Minute, false}} {
				tend(t, k, step.wait)
				m.Expire()
				if carries := m.Send(c.selector()) == c.out; carries != step.carries {
					t.Errorf("%s: after another %v, carrying is %v", name, step.wait, carries)
				}
			}
		})
	}
}

func TestATunnelThatLacksAPolicyIsDriftThoughNobodySawItGo(t *testing.T) {
	for name, harm := range map[string]func(*model, conn){
		"a trap in its place": (*model).route,
		"no outbound policy":  func(m *model, _ conn) { m.Policies = m.Policies[:1] },
		"no inbound policy":   func(m *model, _ conn) { m.Policies = m.Policies[1:] },
	} {
		m, c := &model{}, conn{priority: 100}
		m.establish(&c, 16389, 100)
		harm(m, c)
		k := newKeeper(m, "")
		pollWithPeer(t, k, c, 0, &whack.Identity{})
		if found := pollWithPeer(t, k, c, 0, &whack.Identity{}); len(found.Drift) != 1 || !found.Removed[c.name()] {
			t.Errorf("%s: have %+v", name, found)
		}
	}
}
