package status

import (
	"strings"
	"testing"
)

func TestAReloadsTextKeepsNamesOnTheirLines(t *testing.T) {
	result := Reload{
		DryRun: true, Added: []string{"a\nremoved  b"}, Unchanged: 7,
		Changed: []Change{{"c", []Difference{{Key: "esp", New: "aes\x1b[2J"}}}},
	}
	var text strings.Builder
	if err := result.WriteText(&text); err != nil {
		t.Fatal(err)
	}
	const want = `added    "a\nremoved  b"
changed  c
           esp: (not set) -> "aes\x1b[2J"
1 added, 1 changed, 0 removed, 7 left alone. This was a dry run: nothing is applied.
`
	if text.String() != want {
		t.Errorf("have\n%s", &text)
	}
}

func TestAReloadsJSONHasNoNull(t *testing.T) {
	var text strings.Builder
	if err := (Reload{}).WriteJSON(&text); err != nil || strings.Contains(text.String(), "null") {
		t.Errorf("have %s, %v", &text, err)
	}
}
