package whack

import (
	"regexp"
	"strings"
)

// A Severity is how much a line of pluto's log matters. Pluto tells that only to syslog, where nearly all its lines are warnings.
type Severity int

// The severities.
const (
	// Debugging lines can hold keys.
	Debugging Severity = iota
	// Routine lines are the same at each start, or repeat others.
	Routine
	Notable
	Warning
	Error
)

// Severities judges the lines of one pluto's log. Its zero value is for a new pluto.
type Severities struct {
	// started is set once the self-tests and the tables of algorithms are over.
	started bool
}

// IsDebugging reports whether a line, with or without its timestamp, is one of pluto's debugging.
func IsDebugging(line string) bool {
	return strings.HasPrefix(line, "|") || strings.Contains(line, ": | ")
}

// IsFatal reports whether pluto ends with this line.
func IsFatal(line string) bool {
	return strings.Contains(line, "FATAL") || strings.Contains(line, "ASSERTION FAILED") || strings.Contains(line, "ABORT:")
}

// Of takes the next line.
func (s *Severities) Of(line string) Severity {
	if IsDebugging(line) {
		return Debugging
	}
	name, _, message := splitSubject(line)
	s.started = s.started || name != "" || strings.HasPrefix(line, "listening for IKE") || strings.HasPrefix(line, "addconn")
	// Libreswan 5 logs what its addconn prints, and that is mostly pluto's own log again.
	echo, isEcho := strings.CutPrefix(line, "addconn:")
	switch {
	case isEcho && strings.Contains(echo, "addconn"): // which is how addconn signs its own complaints
		return Warning
	case isEcho, name != "" && listsProposals(message):
		return Routine
	case IsFatal(message), strings.HasPrefix(line, "ERROR"), strings.Contains(message, "ERROR:"), strings.Contains(message, "EXPECTATION FAILED"):
		return Error
	case strings.Contains(strings.ToLower(message), "warning:"), name != "" && (reasonIn(message) != "" || strings.Contains(message, "timeout exceeded")):
		return Warning
	case strings.HasPrefix(line, "Starting Pluto"):
		return Notable
	case !s.started:
		return Routine
	}
	return Notable
}

// listsProposals recognises the long lines that Libreswan 5 logs for each connection that it loads.
func listsProposals(message string) bool {
	return strings.HasPrefix(message, "  ") || strings.Contains(message[:min(len(message), 32)], " SA proposals (")
}

var timestampPattern = regexp.MustCompile(`^(?:[A-Z][a-z]{2} [ \d]\d|\d{4}-\d\d-\d\d) \d\d:\d\d:\d\d\.\d+: `)

// WithoutTimestamp takes off the time that pluto puts before the lines of a log file.
func WithoutTimestamp(line string) string { return line[len(timestampPattern.FindString(line)):] }

var aboutASecretPattern = regexp.MustCompile(`(" line \d+: ).*`)

// WithoutSecrets cuts what pluto says of a line of a secrets file, which may quote that line.
func WithoutSecrets(text string) string {
	if !strings.Contains(text, `" line `) {
		return text
	}
	return aboutASecretPattern.ReplaceAllString(text, "$1(left out, since it may quote a secret)")
}
