package whack

import (
	"regexp"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestASubjectIsWhatItsGrammarSays(t *testing.T) {
	grammar := regexp.MustCompile(`^(?:ERROR: )?"(.*?)"(\[\d+\][^"#]*?)?(?: #(\d+))?: `)
	pieces := []string{`"`, `"c"`, `"c"[1] 192.0.2.1`, "ERROR: ", "[", "]", "[2]", "7", " #", " #3", ": ", ":", " ", "#", "\n", "word"}
	rapid.Check(t, func(t *rapid.T) {
		line := rapid.SampledFrom([]string{"", `"`, `"c"`, `ERROR: "c"[1]`}).Draw(t, "start")
		for _, piece := range rapid.SliceOfN(rapid.SampledFrom(pieces), 0, 12).Draw(t, "pieces") {
			line += piece
			want, wantMessage := subject{}, line
			if m := grammar.FindStringSubmatch(line); m != nil {
				serial, _ := strconv.Atoi(m[3])
				want, wantMessage = subject{m[1], m[2], serial}, strings.TrimPrefix(line, m[0])
			}
			if have, message := splitSubject(line); have != want || message != wantMessage {
				t.Fatalf("%q: have %+v and %q; want %+v and %q", line, have, message, want, wantMessage)
			}
		}
	})
}
