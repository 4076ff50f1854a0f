package libreswan

import (
	"regexp"
	"strings"
)

var (
	// Libreswan has dropped the keyword itself, a line is a comment, or a pattern for included files has no match. None of that is a slip of the writer's.
	harmlessPattern = regexp.MustCompile(`(?i)obsolete|deprecated|X- style comment|include filename: '.*[*?[].*'`)
	lineNumber      = regexp.MustCompile(`: ?\d+:`)
)

// NewComplaints picks from what addconn says the lines that it did not say before, wherever in the files their causes are now.
// Addconn goes on after many a typo: 4.x loads a connection without its mistyped subnet, and 5.x ignores one with a mistyped auto=.
func NewComplaints(before, now string) (complaints []string) {
	known := map[string]int{}
	for line := range strings.Lines(before) {
		known[lineNumber.ReplaceAllString(strings.TrimSpace(line), ":")]++
	}
	for line := range strings.Lines(now) {
		line = strings.TrimSpace(line)
		key := lineNumber.ReplaceAllString(line, ":")
		known[key]--
		if line != "" && known[key] < 0 && !harmlessPattern.MatchString(line) {
			complaints = append(complaints, line)
		}
	}
	return complaints
}
