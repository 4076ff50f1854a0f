package status

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestAReloadSaysWhatBecomesOfEachSubnet(t *testing.T) {
	result := Reload{Removed: []string{"a", "b"}, Lost: []Leftover{
		{"a", "10.1.0.0/24 to 10.2.0.0/24", Cleartext}, {"b", "10.1.1.0/24 to 10.2.1.0/24", Blocked},
	}}
	var text strings.Builder
	if err := result.WriteText(&text); err != nil {
		t.Fatal(err)
	}
	const want = `removed  a
removed  b
10.1.0.0/24 to 10.2.0.0/24 has lost the tunnel of a: its packets are sent IN THE CLEAR.
10.1.1.0/24 to 10.2.1.0/24 has lost the tunnel of b: its packets are blocked until "pluto-supervisor open b".
A connection that still covers a part of such a subnet keeps that part.
0 added, 0 changed, 2 removed, 0 left alone.
`
	if diff := cmp.Diff(want, text.String()); diff != "" {
		t.Error(diff)
	}
}

func TestANameStaysOneArgumentOfOpen(t *testing.T) {
	for name, want := range map[string]string{
		"c/1x2": `c/1x2`, "private#10.0.0.0/8": `private#10.0.0.0/8`, "-x": `-- '-x'`, "a b;$(c)": `-- 'a b;$(c)'`, "it's": `-- 'it'\''s'`, "a\nb": `-- '"a\nb"'`,
	} {
		if have := OpenCommand(name); have != `"pluto-supervisor open `+want+`"` {
			t.Errorf("%q gives %s", name, have)
		}
	}
}

func TestWhatIsLeftClosedCanBeAskedForByItsSection(t *testing.T) {
	s, err := Status{Closed: []Leftover{{"c/1x2", "mine", Blocked}, {"cc", "another's", Blocked}}}.Only("c")
	if err != nil {
		t.Fatal(err)
	}
	var text strings.Builder
	if err := s.WriteDetails(&text); err != nil || !strings.Contains(text.String(), `blocked until "pluto-supervisor open c/1x2"`) || strings.Contains(text.String(), "another's") {
		t.Errorf("have %v, and\n%s", err, &text)
	}
}
