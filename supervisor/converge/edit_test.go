package converge

import (
	"net/netip"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
)

func TestCompare(t *testing.T) {
	const none, old, edited = "", "a=1\n", "a=2\n"
	recorded := intent.Recording{Requests: [][]byte{{1}}}
	ours, deleted := intent.Entry{Origin: intent.FromConfig}, intent.Entry{Origin: intent.FromConfig, Deleted: true}
	added := intent.Entry{Origin: intent.FromAddconn, Recording: recorded}
	c := []string{"c"}
	for name, row := range map[string]struct {
		entry     intent.Entry
		got, file libreswan.Settings
		auto      libreswan.Auto
		want      Edit
	}{
		"unchanged":                   {ours, old, old, libreswan.AutoAdd, Edit{Unchanged: 1}},
		"new":                         {intent.Entry{}, none, old, libreswan.AutoAdd, Edit{Added: c}},
		"new, and ignored":            {intent.Entry{}, none, old, "", Edit{}},
		"changed":                     {ours, old, edited, libreswan.AutoAdd, Edit{Changed: c}},
		"removed":                     {ours, old, none, "", Edit{Removed: c}},
		"ignored from now on":         {ours, old, edited, "", Edit{Removed: c}},
		"deleted":                     {deleted, old, old, libreswan.AutoAdd, Edit{Unchanged: 1}},
		"deleted and changed":         {deleted, old, edited, libreswan.AutoAdd, Edit{Added: c}},
		"deleted and removed":         {deleted, old, none, "", Edit{Moot: c}},
		"added by name, and changed":  {added, old, edited, "", Edit{Changed: c}},
		"added by name, and removed":  {added, old, none, "", Edit{Removed: c}},
		"whack's":                     {intent.Entry{Origin: intent.FromWhack, Recording: recorded}, old, edited, libreswan.AutoAdd, Edit{Moot: c}},
		"another file's":              {intent.Entry{Origin: intent.FromAddconn, Recording: recorded, Config: "/other"}, none, none, "", Edit{}},
		"from a container of its own": {intent.Entry{Origin: intent.FromAddconn, Recording: recorded, Anonymous: true}, none, none, "", Edit{}},
	} {
		config := Config{Path: "/config", Text: &libreswan.Text{Sections: map[string]libreswan.Settings{}}, Autos: map[string]libreswan.Auto{}}
		got := map[string]libreswan.Settings{intent.SetupSection: ""}
		if row.file != none {
			config.Text.Sections["c"] = row.file
		}
		if row.auto != "" {
			config.Autos["c"] = row.auto
		}
		if row.got != none {
			got["c"] = row.got
		}
		var entries []intent.Entry
		if row.entry.Origin != "" {
			row.entry.Name = "c"
			entries = append(entries, row.entry)
		}
		edit, known := Compare(config, entries, got, nil)
		if diff := cmp.Diff(row.want, edit); diff != "" || !known {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

func TestPlanHandover(t *testing.T) {
	peer := netip.MustParseAddr("192.0.2.2")
	conn := func(name string, subnet byte) whack.Connection {
		remote := whack.Subnet{Prefix: netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 2, subnet, 0}), 24)}
		return whack.Connection{Name: name, Parsed: true, Local: whack.End{Host: peer.Prev()}, Remote: whack.End{Host: peer, Subnets: []whack.Subnet{remote}}}
	}
	pool := conn("pool", 5)
	pool.Leases = true
	all := []whack.Connection{conn("changed", 0), conn("renamed", 1), conn("removed", 2), conn("sibling", 3), conn("other", 4), pool, conn("natted", 6)}
	facts := Facts{Loaded: whack.NewLoaded(all), Found: bridge.Findings{Connections: map[string]*bridge.Observation{}}}
	for _, c := range all {
		facts.Found.Connections[c.Name] = &bridge.Observation{Peers: []bridge.Peering{{Peer: peer}}, BehindNAT: c.Name == "natted"}
	}
	for serial, pair := range [][2]string{{"removed", "sibling"}, {"other", "changed"}} {
		facts.States = append(facts.States, whack.State{Serial: serial + 1, Name: pair[0], Phase: "ESTABLISHED_IKE_SA"},
			whack.State{Parent: serial + 1, Name: pair[1], Phase: "ESTABLISHED_CHILD_SA", SAs: []xfrm.SAID{{}}})
	}
	edit := Edit{Added: []string{"new"}, Changed: []string{"changed", "natted", "pool"}, Removed: []string{"removed", "renamed"}}

	have := PlanHandover(edit, facts, func(c whack.Connection) string { return map[string]string{"renamed": "new"}[c.Name] })
	have.Interrupted = nil
	want := Handover{
		Ending: []string{"changed", "natted", "pool", "removed", "renamed"}, Told: []string{"natted", "pool"}, TakenDown: []string{"removed"},
		Bridged: map[string]bool{"changed": true, "renamed": true, "sibling": true}, Siblings: []string{"sibling"},
	}
	if diff := cmp.Diff(want, have, cmp.Comparer(func(a, b netip.Addr) bool { return a == b })); diff != "" {
		t.Error(diff)
	}
}
