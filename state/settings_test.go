package state

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"pluto-supervisor/internal/whack"
)

// plutoSettings is the model of pluto's keys, by identity, and of its debugging options.
type plutoSettings struct {
	Keys      map[byte][]byte
	Debugging byte
}

// The model's requests are three bytes: the kind, and then an identity and a key, or the options to clear and to set.
const replaceKey, addKey, debug = 0, 1, 2

func (p *plutoSettings) do(request []byte) {
	switch id, key := request[1], request[2]; request[0] {
	case replaceKey:
		p.Keys[id] = []byte{key}
	case addKey:
		p.Keys[id] = slices.Compact(slices.Sorted(slices.Values(append(p.Keys[id], key))))
	default:
		p.Debugging = p.Debugging&^request[1] | request[2]
	}
}

func told(request []byte) Told {
	t := Told{Ops: whack.Key, Setting: whack.Setting{Bytes: request, Group: fmt.Sprint(request[1])}}
	switch request[0] {
	case replaceKey:
		t.Setting.Overrides = whack.OverridesAll
	case debug:
		t = Told{Ops: whack.Debug, Setting: whack.Setting{Bytes: request, Overrides: uint64(request[1] | request[2])}}
	}
	return t
}

func TestReplayedSettingsComeToTheSame(t *testing.T) {
	base := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		dir, err := os.MkdirTemp(base, "")
		must(t, err)
		l := open(t, dir)
		want, replayed := plutoSettings{Keys: map[byte][]byte{}}, plutoSettings{Keys: map[byte][]byte{}}
		for range rapid.IntRange(0, 150).Draw(t, "requests") {
			request := []byte{rapid.ByteMax(debug).Draw(t, "kind"), rapid.ByteMax(3).Draw(t, "first"), rapid.ByteMax(40).Draw(t, "second")}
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
	})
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
