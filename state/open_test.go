package state

import (
	"testing"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
)

func TestOpenEndsTheBridgeOfASectionThatACrashFoundRemoved(t *testing.T) {
	m, k, c := crashed(t, "", nil)
	ledger, err := intent.OpenLedger(t.TempDir(), "epoch")
	must(t, err)
	defer ledger.Close()
	k.config.Intent = ledger.Guarded
	store := Store{Ledger: ledger, Keeper: k}
	must(t, store.Enrol(whack.NewLoaded([]whack.Connection{c.listed()}), map[string]libreswan.Auto{c.name(): libreswan.AutoStart}))
	must(t, store.Forget([]string{c.name()}, false))
	if m.Send(c.selector()) != c.out {
		t.Fatalf("the bridge doesn't wait to be claimed: %v", m.Policies)
	}

	opened, err := store.Open(c.name())
	if err != nil || len(opened) != 1 || m.Send(c.selector()) != cleartext {
		t.Errorf("opened %v with %v, and the kernel has %v", opened, err, m.Policies)
	}
}
