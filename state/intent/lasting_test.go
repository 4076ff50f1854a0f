package intent

import (
	"bytes"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/guard"
)

func trafficTo(subnet string) guard.Traffic {
	selector := xfrm.Selector{Src: netip.MustParsePrefix("10.1.0.0/24"), Dst: netip.MustParsePrefix(subnet)}
	return guard.Traffic{Selectors: []xfrm.Selector{selector}, Local: netip.MustParseAddr("192.0.2.1"), Peer: there}
}

// inTheSample is what testdata/guards-v2 has. Between them, its connections use every field.
var inTheSample = []guard.Connection{
	{Name: "all \"of\" it\xff", InForce: true, Traffic: guard.Traffic{
		Selectors: []xfrm.Selector{{
			Src: netip.MustParsePrefix("fd00:1::/64"), Dst: netip.MustParsePrefix("fd00:2::/64"),
			Proto: 17, SrcPort: 1701, SrcPortMask: 0xffff, DstPort: 1702, DstPortMask: 0xffff,
		}},
		OutMark: xfrm.Mark{Value: 5, Mask: 0xff}, InMark: xfrm.Mark{Value: 6, Mask: 0xff}, IfID: 3, Priority: 700,
		Local: netip.MustParseAddr("2001:db8::1"), Peer: netip.MustParseAddr("2001:db8::2"), PeerIsName: true,
		Transport: true, Passthrough: true, Opportunistic: true, InGroup: true, FailsOpen: true, Negotiable: true, RouteSetsSource: true,
	}},
	{Name: "paris", InForce: true, Traffic: trafficTo("10.2.0.0/24")},
	{Name: "removed", InForce: true, Traffic: trafficTo("10.3.0.0/24")},
}

func stateDirWith(t *testing.T, text []byte) string {
	t.Helper()
	dir := t.TempDir()
	must(t, os.WriteFile(dir+"/guards", text, 0o600))
	return dir
}

func sampleGuards(t *testing.T) []byte {
	t.Helper()
	text, err := os.ReadFile("testdata/guards-v2")
	must(t, err)
	return text
}

func wantGuarded(t *testing.T, want, have []guard.Connection) {
	t.Helper()
	byName := cmpopts.SortSlices(func(a, b guard.Connection) bool { return a.Name < b.Name })
	if diff := cmp.Diff(want, have, byName, cmpopts.EquateEmpty()); diff != "" {
		t.Error(diff)
	}
}

func TestStoredGuardsOpenWhole(t *testing.T) {
	dir := stateDirWith(t, sampleGuards(t))
	read, err := LastingIn(dir).Read()
	must(t, err)
	wantGuarded(t, inTheSample, read)

	f, l := LastingIn(dir), open(t, t.TempDir())
	f.Restore(l)
	must(t, f.Damage())
	wantGuarded(t, inTheSample, l.Guarded())
	if closed := l.Closed(); len(closed) != 1 || closed[0].Name != "removed" {
		t.Errorf("left closed: %v", closed)
	}

	must(t, f.Remove())
	must(t, f.Save(l))
	read, err = LastingIn(dir).Read()
	must(t, err)
	wantGuarded(t, inTheSample, read)
}

func TestStoredGuardsThatAreCutAnywhereSaySoAndKeepTheirWholeLines(t *testing.T) {
	text := sampleGuards(t)
	dir := t.TempDir()
	for size := range len(text) {
		must(t, os.WriteFile(dir+"/guards", text[:size], 0o600))
		read, err := LastingIn(dir).Read()
		if whole := bytes.Count(text[:size], []byte("\n")) - 1; err == nil || len(read) < whole {
			t.Fatalf("%d bytes give %d connections, and %v", size, len(read), err)
		}
	}
}

func TestDamagedGuardsAreSetAsideAndWrittenAnew(t *testing.T) {
	damaged := bytes.Replace(sampleGuards(t), []byte("paris"), []byte("parts"), 1)
	newer := bytes.Replace(sampleGuards(t), []byte("ledger 2"), []byte("ledger 99"), 1)
	for name, c := range map[string]struct {
		dir  string
		left []guard.Connection
	}{
		"a changed byte": {stateDirWith(t, damaged), slices.Delete(slices.Clone(inTheSample), 1, 2)},
		"a newer format": {stateDirWith(t, newer), nil},
		"a directory":    {t.TempDir(), nil},
	} {
		_ = os.Mkdir(c.dir+"/guards", 0o700) // which only the last has room for
		f, l := LastingIn(c.dir), open(t, t.TempDir())
		f.Restore(l)
		must(t, f.Save(l))
		if _, err := os.Stat(c.dir + "/guards.damaged"); err != nil || f.Damage() == nil || !strings.Contains(f.Damage().Error(), "set aside") {
			t.Errorf("%s: have %v and %v", name, err, f.Damage())
		}
		read, err := LastingIn(c.dir).Read()
		must(t, err)
		wantGuarded(t, c.left, read)
	}
}

func TestTheNextBootClosesWhatTheConfigSaysWhateverClientsDid(t *testing.T) {
	const addconn = whack.Add | whack.Replace
	first, second := trafficTo("10.2.0.0/24"), trafficTo("10.3.0.0/24")
	for name, c := range map[string]struct {
		ops     whack.Op
		section libreswan.Settings
		// listed is its traffic at the next poll, and stored that for the next boot.
		listed, stored guard.Traffic
	}{
		"unrouted":                     {whack.Unroute, "auto=start\n", first, first},
		"deleted":                      {whack.Delete, "auto=start\n", guard.Traffic{}, first},
		"replaced, and not yet listed": {addconn, "auto=ondemand\n", guard.Traffic{}, first},
		"edited and replaced":          {addconn, "auto=up\n", second, second},
		"no longer automatic":          {addconn, "auto=add\n", first, guard.Traffic{}},
		"shadowed by whack":            {whack.Add, "auto=route\n", second, first},
	} {
		t.Run(name, func(t *testing.T) {
			dir, l := t.TempDir(), open(t, t.TempDir())
			l.commit(record{Put: []Entry{{Name: "c", Origin: FromConfig, Auto: libreswan.AutoStart, Traffic: first}}})
			must(t, LastingIn(dir).Save(l))
			l.Record(Request{Ops: c.ops, Name: "c", Definition: []byte("c")})
			l.NoteSections(map[string]libreswan.Settings{"c": c.section}, nil)
			l.Update([]string{"c"}, func(e *Entry) { e.Traffic = c.listed })

			next := LastingIn(dir)
			next.Restore(l)
			must(t, next.Save(l))
			read, err := LastingIn(dir).Read()
			must(t, err)
			var want []guard.Connection
			if c.stored.Known() {
				want = []guard.Connection{{Name: "c", InForce: true, Traffic: c.stored}}
			}
			wantGuarded(t, want, read)
		})
	}
}

func TestOnlyALedgerOfThisEpochCounts(t *testing.T) {
	dir := t.TempDir()
	l := open(t, dir)
	if !HasLedger(dir, "epoch") || HasLedger(dir, "poch") {
		t.Error("the epoch makes no difference")
	}
	if must(t, l.Clear()); HasLedger(dir, "epoch") {
		t.Error("it counts after a teardown")
	}
}
