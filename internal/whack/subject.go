package whack

import (
	"regexp"
	"strconv"
	"strings"
)

// This file tells pluto's own part of a line of its log from what the line quotes. Pluto begins with whom the line is about, goes on
// in its own words, and only then comes to a peer's ID or a user's name. So a line is read from its start, and never searched.

// A subject is whom a line is about. Its zero value is for no connection.
type subject struct {
	name string
	// instance is the number and the peer of a template's instance, or empty.
	instance string
	// serial is that of the state, or zero.
	serial int
}

// The name ends at the first quote that fits, since what follows may quote a peer, who could then blame any connection.
var subjectPattern = regexp.MustCompile(`^(?:ERROR: )?"(.*?)"(\[\d+\][^"#]*?)?(?: #(\d+))?: `)

// splitSubject takes apart a line about a connection. The message of any other line is all of it.
func splitSubject(line string) (about subject, message string) {
	if !strings.HasPrefix(strings.TrimPrefix(line, "ERROR: "), `"`) {
		return subject{}, line
	}
	m := subjectPattern.FindStringSubmatch(line)
	if m == nil {
		return subject{}, line
	}
	serial, _ := strconv.Atoi(m[3])
	return subject{name: m[1], instance: m[2], serial: serial}, line[len(m[0]):]
}

// SubjectOf is how a line of the log begins that is about a connection or one of its instances, without the state. For other lines it is empty.
func SubjectOf(line string) string {
	about, _ := splitSubject(line)
	if about.name == "" {
		return ""
	}
	return `"` + about.name + `"` + about.instance
}

var exchangePattern = regexp.MustCompile(` #\d+: |packet from `)

// isAboutAnExchange reports whether a line is about a state or a packet.
func isAboutAnExchange(line string) bool { return exchangePattern.MatchString(line) }

// MayQuoteAPeer reports whether a stranger's text may begin in a line of the log. Pluto puts a quote or an @ before that, but in one
// message of Aggressive Mode, and in its debugging. Debian's 5.2 has IDs in the debugging that it writes unasked.
func MayQuoteAPeer(line string) bool {
	return strings.ContainsAny(line, "'@") || strings.Contains(line, "claiming to be from ") || IsDebugging(line)
}

// ownWords is a message up to its first quotation or ID, with the mark that opens that.
func ownWords(message string) string {
	if at := strings.Index(message, " '"); at >= 0 {
		message = message[:at+len(" '")]
	}
	if at := strings.Index(message, "@"); at >= 0 {
		message = message[:at+len("@")]
	}
	return message
}
