package intent

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"pluto-supervisor/internal/whack"
)

// plutoSettings is the model of what can be set in pluto. Keys are by identity, and Impairments by number.
type plutoSettings struct {
	Keys                   map[byte][]byte
	Impairments            [4]byte
	Debugging              byte
	Destinations, Redirect byte
	Toggled                bool
}

// The model's requests are three bytes: the kind, and then an identity and a key, the options to clear and to set,
// an impairment and its value, or the value of a part of the redirect.
const (
	replaceKey = iota
	addKey
	debug
	impair
	impairNone
	redirectTo
	redirect
	toggle
)

func (p *plutoSettings) do(request []byte) {
	switch first, second := request[1], request[2]; request[0] {
	case replaceKey:
		p.Keys[first] = []byte{second}
	case addKey:
		p.Keys[first] = slices.Compact(slices.Sorted(slices.Values(append(p.Keys[first], second))))
	case debug:
		p.Debugging = p.Debugging&^first | second
	case impair:
		p.Impairments[first] = second
	case impairNone:
		clear(p.Impairments[:])
	case redirectTo:
		p.Destinations = first
		if first == 0 {
			p.Redirect = 0
		}
	case redirect:
		p.Redirect = first
		if p.Destinations == 0 {
			p.Redirect = 0
		}
	case toggle:
		p.Toggled = !p.Toggled
	}
}

func told(request []byte) Request {
	const destinations, mode = 1, 2
	var s whack.Setting
	switch first, second := request[1], request[2]; request[0] {
	case replaceKey:
		return Request{Ops: whack.Key, Key: whack.Setting{Bytes: request, Group: fmt.Sprint(first), Overrides: whack.OverridesAll}}
	case addKey:
		return Request{Ops: whack.Key, Key: whack.Setting{Bytes: request, Group: fmt.Sprint(first)}}
	case debug:
		s = whack.Setting{Option: whack.OptionDebug, Overrides: uint64(first | second)}
	case impair:
		s = whack.Setting{Option: fmt.Sprint("impair ", first), Group: "impair"}
	case impairNone:
		s = whack.Setting{Option: "impair none", Group: "impair", Overrides: whack.OverridesAll}
	case redirectTo:
		s = whack.Setting{Option: "redirect-to", Group: "redirect", Overrides: destinations}
		if first == 0 {
			s.Overrides |= mode
		}
	case redirect:
		s = whack.Setting{Option: "redirect", Group: "redirect", Overrides: mode, Needs: destinations}
	case toggle:
		s = whack.Setting{Option: "toggle", Group: "toggle", Toggle: true}
	}
	s.Bytes = request
	return Request{Ops: whack.Set, Settings: []whack.Setting{s}}
}

func TestReplayedSettingsComeToTheSame(t *testing.T) {
	base := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(base, "")
		must(t, err)
		l := open(t, dir)
		// The config may have set the redirect.
		want := plutoSettings{Keys: map[byte][]byte{}, Destinations: rapid.ByteMax(1).Draw(t, "configured"), Redirect: 1}
		replayed := want
		replayed.Keys = map[byte][]byte{}
		for range rapid.IntRange(0, 150).Draw(t, "requests") {
			request := []byte{rapid.ByteMax(toggle).Draw(t, "kind"), rapid.ByteMax(3).Draw(t, "first"), rapid.ByteMax(40).Draw(t, "second")}
			want.do(request)
			l.Record(told(request))
		}
		l.Close()
		l = open(t, dir)
		l.Close()
		for _, s := range l.Settings() {
			replayed.do(s.Requests[0])
		}
		if diff := cmp.Diff(want, replayed); diff != "" {
			t.Fatalf("%s", diff)
		}
		for group, most := range map[string]int{"impair": len(want.Impairments) + 1, "redirect": 3, "toggle": 1} {
			if n := len(l.settings.groups[group]); n > most {
				t.Fatalf("the ledger has %d settings for %s", n, group)
			}
		}
	})
}

func TestAFailureBesideASettingLosesOnlyDebugging(t *testing.T) {
	l := open(t, t.TempDir())
	defer l.Close()
	for _, kind := range []byte{debug, toggle} {
		request := told([]byte{kind, 1, 1})
		request.Reply = whack.Line(whack.CodeUnknownName, "no connection named c")
		l.Record(request)
	}
	if have := l.Settings(); len(have) != 1 || !have[0].Toggle {
		t.Errorf("have %+v", have)
	}
}

func TestTheLedgerGrowsInStepWithItsKeys(t *testing.T) {
	const each, keys = 1000, 250
	dir := t.TempDir()
	l := open(t, dir)
	defer l.Close()
	for i := range keys {
		add(l, fmt.Sprint(i))
	}
	before := l.journal.size
	for i := range keys {
		l.Record(told(append([]byte{addKey, 0, byte(i)}, make([]byte, each)...)))
	}
	if grown := l.journal.size - before; len(l.Settings()) != keys || grown > 2*each*keys {
		t.Errorf("%d keys take %d bytes", len(l.Settings()), grown)
	}
}
