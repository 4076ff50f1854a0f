package intent

import (
	"bytes"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"pgregory.net/rapid"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
)

var sameEntries = cmp.Options{cmpopts.EquateComparable(netip.Addr{}), cmpopts.EquateEmpty()}

func open(t fataler, dir string) *Ledger {
	t.Helper()
	l, err := OpenLedger(dir, "epoch")
	must(t, err)
	return l
}

func TestTheLedgerOutlastsItsSupervisor(t *testing.T) {
	base := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(base, "")
		must(t, err)
		l := open(t, dir)
		defer func() { l.Close() }()
		l.Enrol(whack.NewLoaded([]whack.Connection{{Name: "config"}}), map[string]libreswan.Auto{"config": libreswan.AutoStart})
		t.Repeat(map[string]func(*rapid.T){
			"request": func(t *rapid.T) {
				name := rapid.SampledFrom([]string{"config", "plain", "q\"uote\n", "100%41", "bad\xff"}).Draw(t, "name")
				ops := rapid.SampledFrom([]whack.Op{whack.Add, whack.Add | whack.Replace, whack.Delete, whack.Route, whack.Unroute, whack.Initiate, whack.Down}).Draw(t, "ops")
				definition := rapid.StringN(1, 4, -1).Draw(t, "definition")
				host := rapid.SampledFrom([]netip.Addr{{}, there}).Draw(t, "remote host")
				l.Record(Request{Ops: ops, Name: name, Definition: []byte(definition), Build: "build", RemoteHost: host})
			},
			"the supervisor is killed": func(t *rapid.T) {
				before := l.Entries()
				l.Close()
				l = open(t, dir)
				if diff := cmp.Diff(before, l.Entries(), sameEntries); diff != "" {
					t.Fatalf("%s", diff)
				}
			},
		})
	})
}

func add(l *Ledger, name string, args ...string) {
	l.Record(Request{Ops: whack.Add, Name: name, Definition: []byte(name), Build: "build", Args: args})
}

func TestOnlyASupersedingAddKeepsTheWishes(t *testing.T) {
	for _, supersedes := range []bool{true, false} {
		l := open(t, t.TempDir())
		add(l, "c")
		l.Record(Request{Ops: whack.Route | whack.Initiate, Name: "c"})
		l.Record(Request{Ops: whack.Add, Name: "c", Definition: []byte("changed"), Supersedes: supersedes})
		e, _ := l.Get("c")
		if (e.Route == Yes) != supersedes || (e.Up == Yes) != supersedes || string(e.Requests[0]) != "changed" {
			t.Errorf("superseding is %v, and the entry is %+v", supersedes, e)
		}
		l.Close()
	}
}

func TestAPartHasItsSectionsIntentUntilPlutoHasMadeTheSectionWithoutIt(t *testing.T) {
	l := open(t, t.TempDir())
	add(l, "c")
	l.Record(Request{Ops: whack.Route, Name: "c"})
	add(l, "c/0x4")
	made := whack.NewLoaded([]whack.Connection{{Name: "c/0x1"}})
	for _, tt := range []struct {
		why, name string
		conns     *whack.Loaded
		want      bridge.Intent
	}{
		{"the section is yet to be loaded", "c/0x2", nil, bridge.Intent{Known: true, Routed: true}},
		{"it is loaded", "c/0x1", made, bridge.Intent{Known: true, Routed: true}},
		{"only others are loaded", "c/0x2", made, bridge.Intent{LeftItsSection: true}},
		{"it has a definition of its own", "c/0x4", made, bridge.Intent{Known: true}},
	} {
		if have := l.IntentOf(tt.name, tt.conns); have != tt.want {
			t.Errorf("%s: have %+v, want %+v", tt.why, have, tt.want)
		}
	}
}

func TestLedgerSizeFollowsTheConnections(t *testing.T) {
	dir := t.TempDir()
	l := open(t, dir)
	defer l.Close()
	for i := range 5000 {
		add(l, fmt.Sprint(i))
		l.Record(Request{Ops: whack.Delete, Name: fmt.Sprint(i - 3)})
		l.Record(Request{Ops: whack.Debug, Settings: []whack.Setting{{Bytes: fmt.Append(nil, i), Overrides: 1 << (i % 16)}}})
		l.Record(Request{Ops: whack.Key, Key: whack.Setting{Bytes: fmt.Append(nil, i), Group: "rotated", Overrides: whack.OverridesAll}})
	}
	text, err := os.ReadFile(ledgerPath(dir))
	must(t, err)
	if len(l.Entries()) != 3 || len(text) > 32<<10 {
		t.Errorf("%d entries take %d bytes", len(l.Entries()), len(text))
	}
}

func TestOneLargeEntryDoesNotBloatTheLedger(t *testing.T) {
	l := open(t, t.TempDir())
	defer l.Close()
	for i := range 1000 {
		add(l, fmt.Sprint(i))
	}
	for peer, i := there, 0; i < 1000; peer, i = peer.Next(), i+1 {
		l.Update([]string{"0"}, func(e *Entry) { e.Peers = append(slices.Clone(e.Peers), peer) })
		if l.journal.size > 1<<20 {
			t.Fatalf("with %d peers the ledger has %d bytes", i, l.journal.size)
		}
	}
}

func TestARemovedOrCutLedgerIsWrittenAgain(t *testing.T) {
	dir := t.TempDir()
	l := open(t, dir)
	defer l.Close()
	add(l, "c")
	for _, disturb := range []func(string) error{os.Remove, func(path string) error { return os.Truncate(path, 10) }} {
		must(t, disturb(ledgerPath(dir)))
		must(t, l.EnsureStored())
		if text, _ := os.ReadFile(ledgerPath(dir)); !bytes.Contains(text, []byte(`"name":"c"`)) {
			t.Errorf("the file has %q", text)
		}
	}
}

func TestPasswordsAreNotRecorded(t *testing.T) {
	l := open(t, t.TempDir())
	defer l.Close()
	add(l, "c", "--name", "c", "--xauthpass", "one", "--xauthp=two", "--ctlsocket", "/s", "--psk")
	if diff := cmp.Diff([]string{"--name", "c", "--psk"}, l.Entries()[0].Args); diff != "" {
		t.Error(diff)
	}
}

func TestRequestsReachAliases(t *testing.T) {
	l := open(t, t.TempDir())
	defer l.Close()
	l.Enrol(whack.NewLoaded([]whack.Connection{{Name: "s/1x1"}, {Name: "s/1x2"}, {Name: "t", Aliases: []string{"s"}}, {Name: "s2"}, {Name: "s#192.0.2.0/24"}}), nil)
	l.Record(Request{Ops: whack.Down, Name: "s"})
	for _, e := range l.Entries() {
		if (e.Up == No) != (e.Name != "s2") {
			t.Errorf("have %+v", e)
		}
	}
}

func names(l *Ledger) (all []string) {
	for _, e := range l.Entries() {
		all = append(all, e.Name)
	}
	return all
}

func TestLedgerCutOrDamagedAnywhere(t *testing.T) {
	dir := t.TempDir()
	l := open(t, dir)
	ends := map[string]int{}
	var whole []byte
	for _, name := range []string{"a", "b", "c"} {
		add(l, name)
		whole, _ = os.ReadFile(ledgerPath(dir))
		ends[name] = len(whole)
	}
	l.Close()
	reopen := func(text []byte) ([]string, error) {
		must(t, os.WriteFile(ledgerPath(dir), text, 0o600))
		l, err := OpenLedger(dir, "epoch")
		l.Close()
		return names(l), err
	}
	for at := bytes.IndexByte(whole, '\n'); at < len(whole); at++ {
		have, err := reopen(whole[:at+1])
		for name, end := range ends {
			if end <= at+1 && !slices.Contains(have, name) || err != nil {
				t.Fatalf("cut at %d: have %v, %v", at, have, err)
			}
		}
	}
	for at := range len(whole) - 1 {
		damaged := bytes.Clone(whole)
		damaged[at] = 0
		// A damaged newline costs both of its lines.
		if have, err := reopen(damaged); len(have) < 1 || len(have) < 3 && err == nil {
			t.Fatalf("damage at %d: have %v, %v", at, have, err)
		}
	}
}

// The samples are never regenerated: each is what some release stored.
func TestEveryLedgerVersionOpens(t *testing.T) {
	dir := t.TempDir()
	var sample []byte
	for version, settings := range sampleSettings {
		var err error
		sample, err = os.ReadFile(fmt.Sprint("testdata/ledger-v", version))
		must(t, err)
		must(t, os.WriteFile(ledgerPath(dir), sample, 0o600))
		// The second time it reads what the first has written, in the present format.
		for range 2 {
			l := open(t, dir)
			l.Close()
			if diff := cmp.Diff(sampleEntries, l.Entries(), sameEntries) + cmp.Diff(sampleGlobals, l.Globals()) + cmp.Diff(settings, l.Settings()); diff != "" {
				t.Errorf("version %d:\n%s", version, diff)
			}
		}
	}
	if sampleSettings[ledgerVersion] == nil {
		t.Error("the present format has no sample")
	}

	must(t, os.WriteFile(ledgerPath(dir), regexp.MustCompile(`ledger \d`).ReplaceAll(sample, []byte("ledger 99")), 0o600))
	future, err := OpenLedger(dir, "epoch")
	future.Close()
	if err == nil || !strings.Contains(err.Error(), "version 99") || len(future.Entries()) > 0 {
		t.Errorf("a later format gives %v, %v", names(future), err)
	}
}

var (
	sampleRecording = Recording{Requests: [][]byte{{1, 0, 2}}, Build: "build", Args: []string{"--name", "bad\xff"}}
	sampleGlobals   = Globals{Deaf: true, Reload: true}
	sampleSettings  = map[int][]Setting{
		1: {{Serial: 1, Group: "@key", Recording: sampleRecording}},
		2: {{Serial: 2, Group: "key", Overrides: whack.OverridesAll, Recording: sampleRecording}, {Serial: 3, Overrides: 5, Recording: sampleRecording}},
	}
	sampleEntries = []Entry{
		{Name: "bad\xff", Origin: FromWhack, Serial: 1, Recording: sampleRecording, Route: Yes, Up: Yes, Peers: []netip.Addr{there}, Role: bridge.Responder, Shadows: true, Fenced: true},
		{Name: "100%", Origin: FromAddconn, Serial: 2, Config: "/etc/x.conf", Elsewhere: true, Aliases: []string{"x"}, Up: No, Trapped: true, Strikes: 2},
		{Name: "gone", Origin: FromConfig, Serial: 3, Deleted: true},
	}
)

func FuzzLedger(f *testing.F) {
	for version := range sampleSettings {
		sample, err := os.ReadFile(fmt.Sprint("testdata/ledger-v", version))
		must(f, err)
		f.Add(sample)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		dir := t.TempDir()
		must(t, os.WriteFile(ledgerPath(dir), text, 0o600))
		first, _ := OpenLedger(dir, "epoch")
		first.Close()
		second := open(t, dir)
		defer second.Close()
		if diff := cmp.Diff(first.Entries(), second.Entries(), sameEntries); diff != "" {
			t.Error(diff)
		}
	})
}

var there = netip.MustParseAddr("192.0.2.2")

type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

func must(t fataler, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}
