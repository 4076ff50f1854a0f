package whack

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"strconv"
	"strings"
)

// A Reply is what pluto answered: lines of a three-digit code, a space and text.
type Reply string

// Codes that mean the same in every version.
const (
	CodeLog           = 2
	CodeDuplicateName = 20
	CodeUnknownName   = 21
	CodeNotListening  = 24
	CodeClientProblem = 33
)

// Line makes a reply of one line.
func Line(code int, text string) Reply {
	const longest = 2000 // whack gives up on a line of 4 KiB
	text = strings.Join(strings.Fields(text), " ")
	return Reply(fmt.Sprintf("%03d %s\n", code, text[:min(len(text), longest)]))
}

// Lines yields each line's code and text. A line with no code goes on the one before, whose text had a newline in it.
// If not even the first has a code, as when 5.x's whack prints them, all have code zero.
func (r Reply) Lines() iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		coded := hasCode(string(r))
		for rest := string(r); rest != ""; {
			code, line, after := cutLine(rest, coded)
			if rest = after; !yield(code, line) {
				return
			}
		}
	}
}

// cutLine takes the first of the Lines off a reply, or off what is left of one.
func cutLine(text string, coded bool) (code int, line, rest string) {
	end := 0
	for end == 0 || coded && end < len(text) && !hasCode(text[end:]) {
		line, _, _ = strings.Cut(text[end:], "\n")
		end = min(end+len(line)+1, len(text))
	}
	line, rest = strings.TrimSuffix(text[:end], "\n"), text[end:]
	if hasCode(line) {
		code, _ = strconv.Atoi(line[:3])
		line = line[min(4, len(line)):]
	}
	return code, line, rest
}

func hasCode(text string) bool {
	return len(text) >= 3 && strings.Trim(text[:3], "0123456789") == "" && (len(text) == 3 || text[3] == ' ' || text[3] == '\n')
}

// HasCode reports whether any line has that code.
func (r Reply) HasCode(want int) bool {
	for code := range r.Lines() {
		if code == want {
			return true
		}
	}
	return false
}

// NoReason is the failure of a reply that has no words.
const NoReason = "pluto gives no reason; see its log"

// Err is the first line that reports a failure, or nil. From 5.4 on that line may be empty, and the reason is in the one before.
func (r Reply) Err() error {
	reason := NoReason
	for code, text := range r.Lines() {
		reason = cmp.Or(text, reason)
		if code >= 20 && code < 100 {
			return errors.New(reason)
		}
	}
	return nil
}

// Failure is for a request that has had no effect: the line that reports a failure, or else pluto's last.
func (r Reply) Failure() string {
	if err := r.Err(); err != nil {
		return err.Error()
	}
	last := NoReason
	for _, text := range r.Lines() {
		if text != "" {
			last = text
		}
	}
	return last
}

// Added reports whether pluto says that it has loaded a connection.
func (r Reply) Added() bool { return strings.Contains(string(r), `": added `) }
