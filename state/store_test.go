package state

import (
	"slices"
	"testing"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/intent"
)

// storeWith has two connections that are closed: the first by the config, and the second by a client.
func storeWith(t *testing.T, m *model, ofConfig, ofClient conn) Store {
	t.Helper()
	ledger, err := intent.OpenLedger(t.TempDir(), "epoch")
	must(t, err)
	t.Cleanup(ledger.Close)
	keeper, err := NewKeeper(KeeperConfig{Kernel: m, KeepFor: time.Hour, OtherIKE: func() bool { return false }, Intent: ledger.Guarded})
	must(t, err)
	s := Store{Ledger: ledger, Keeper: keeper}
	must(t, s.Enact(intent.Request{Ops: whack.Add | whack.Route, Name: ofClient.name(), Definition: []byte("add")}))
	loaded := whack.NewLoaded([]whack.Connection{ofConfig.listed(), ofClient.listed()})
	must(t, s.Enrol(loaded, map[string]libreswan.Auto{ofConfig.name(): libreswan.AutoStart}))
	return s
}

// openWays lists the directions in which a connection's traffic passes in the clear.
func (m *model) openWays(c conn) []xfrm.Dir {
	return slices.DeleteFunc([]xfrm.Dir{xfrm.Out, xfrm.In, xfrm.Forward}, func(dir xfrm.Dir) bool { return !m.PassesPlain(dir, c.selector()) })
}

func TestAFenceOpensAClientsConnectionAndNotTheConfigs(t *testing.T) {
	m, ofConfig, ofClient := &model{}, conn{number: 0}, conn{number: 1}
	s := storeWith(t, m, ofConfig, ofClient)
	if open := m.openWays(ofClient); len(open) > 0 {
		t.Fatalf("before the fence, it is open %v", open)
	}
	both := []string{ofConfig.name(), ofClient.name()}
	if fenced := s.Fence(both); !slices.Equal(fenced, both[1:]) {
		t.Errorf("fenced %v", fenced)
	}
	if len(m.openWays(ofClient)) != 3 || len(m.openWays(ofConfig)) != 0 || s.Ledger.IntentOf(ofClient.name(), nil).Routed {
		t.Errorf("after the fence, the kernel has %v", m.Policies)
	}
	if again := s.Fence(both); again != nil {
		t.Errorf("a second fence is news for %v", again)
	}
}

func TestGuardsAreBackAfterAFlushThatAPollWasFirstToSee(t *testing.T) {
	m, ofConfig, ofClient := &model{}, conn{number: 0}, conn{number: 1}
	s := storeWith(t, m, ofConfig, ofClient)
	m.Policies = nil
	s.Keeper.NoteFlush()
	_, err := poll(s.Keeper, []conn{ofConfig, ofClient}, nil)
	must(t, err)
	_, err = s.Keeper.Guard(true)
	must(t, err)
	if open := m.openWays(ofClient); len(open) > 0 {
		t.Errorf("it is open %v", open)
	}
}
