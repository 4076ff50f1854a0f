package converge

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"pluto-supervisor/state"
	"pluto-supervisor/state/kernel"
)

func TestInitiatesGoInTheOrderOfDanger(t *testing.T) {
	now := time.Now()
	tunnels := []struct {
		name string
		kept state.Kept
	}{
		{"idle", state.Kept{Bridged: true, Quiet: true, Since: now.Add(-time.Hour)}},
		{"idle and asking", state.Kept{Bridged: true, Quiet: true, Since: now, Asked: now}},
		{"idle and asking for long", state.Kept{Bridged: true, Quiet: true, Since: now, Asked: now.Add(-time.Second)}},
		{"busy", state.Kept{Bridged: true, Since: now}},
		{"busy and old", state.Kept{Bridged: true, Since: now.Add(-time.Minute)}},
		{"stopped", state.Kept{}},
		{"contacting", state.Kept{Bridged: true, Contact: kernel.ContactMade, Since: now}},
	}
	facts := Facts{Contacting: map[string]bool{"contacting": true}}
	var initiates []*initiate
	for i, tunnel := range tunnels {
		tunnel.kept.Name, tunnel.kept.Peer = tunnel.name, netip.AddrFrom4([4]byte{192, 0, 2, byte(10 + i)})
		facts.Kept = append(facts.Kept, tunnel.kept)
		initiates = append(initiates, &initiate{action: Action{Name: tunnel.name, Addr: tunnel.kept.Peer}})
	}
	r := New(Options{}).newRound(Intent{}, facts, now)
	r.initiates = initiates
	r.orderInitiates()
	var have []string
	for _, a := range r.plan.Actions {
		have = append(have, a.Name)
	}
	if want := []string{"contacting", "stopped", "busy and old", "busy", "idle and asking for long", "idle and asking", "idle"}; !slices.Equal(have, want) {
		t.Errorf("have %q, want %q", have, want)
	}
}

func TestTheTunnelsThatAContactCutsOffFollowItAtOnce(t *testing.T) {
	facts := Facts{Contacting: map[string]bool{"first": true, "second": true}}
	var initiates []*initiate
	for name, peer := range map[string]byte{"first": 1, "a sibling": 1, "second": 2} {
		addr := netip.AddrFrom4([4]byte{192, 0, 2, peer})
		kept := state.Kept{Bridged: true, Contact: kernel.ContactMade}
		kept.Name, kept.Peer = name, addr
		facts.Kept, initiates = append(facts.Kept, kept), append(initiates, &initiate{action: Action{Name: name, Addr: addr}})
	}
	r := New(Options{}).newRound(Intent{}, facts, time.Now())
	r.initiates = initiates
	r.orderInitiates()
	var have []string
	for _, a := range r.plan.Actions {
		have = append(have, a.Name)
	}
	if want := []string{"first", "a sibling", "second"}; !slices.Equal(have, want) {
		t.Errorf("have %q, want %q", have, want)
	}
}
