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

// IsDebugging reports whether a line, with or without its timestamp, is one of pluto's debugging. Their mark comes before the message,
// behind at most a time, a program's name or a subject.
func IsDebugging(line string) bool {
	if !strings.Contains(line, "|") {
		return false
	}
	_, message := splitSubject(WithoutTimestamp(line))
	before, _, marked := strings.Cut(message, ": | ")
	return strings.HasPrefix(message, "|") || marked && !isAboutAnExchange(strings.TrimSuffix(line, message)+before) && ownWords(before) == before
}

// Before it has opened its log, pluto begins each line with its program's name.
var fatalPattern = regexp.MustCompile(`^(?:[^\s"']*pluto: )?(?:FATAL|ABORT:|ASSERTION FAILED)`)

// IsFatal reports whether pluto ends with this line.
func IsFatal(line string) bool {
	_, message := splitSubject(line)
	return isFatal(message)
}

func isFatal(message string) bool {
	mayBe := strings.Contains(message, "FATAL") || strings.Contains(message, "ABORT:") || strings.Contains(message, "ASSERTION")
	return mayBe && fatalPattern.MatchString(message)
}

// Of takes the next line.
func (s *Severities) Of(line string) Severity {
	if IsDebugging(line) {
		return Debugging
	}
	about, message := splitSubject(line)
	name, words := about.name, ownWords(message)
	s.started = s.started || name != "" || strings.HasPrefix(line, "listening for IKE") || strings.HasPrefix(line, "addconn")
	// Libreswan 5 logs what its addconn prints, and that is mostly pluto's own log again.
	echo, isEcho := strings.CutPrefix(line, "addconn:")
	switch {
	case isEcho && strings.Contains(echo, "addconn"): // which is how addconn signs its own complaints
		return Warning
	case isEcho, name != "" && listsProposals(words):
		return Routine
	case isFatal(message), strings.HasPrefix(line, "ERROR"), strings.Contains(words, "ERROR:"), strings.Contains(words, "EXPECTATION FAILED"):
		return Error
	case strings.Contains(strings.ToLower(words), "warning:"), name != "" && (reasonIn(message) != "" || strings.Contains(words, "timeout exceeded")):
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

var aboutASecretPattern = regexp.MustCompile(`(?m)^(.*?" line \d+: ).*`)

// WithoutSecrets cuts what pluto says of a line of a secrets file, which may quote that line.
// Pluto reads no such file for an exchange, so there the same words are a peer's, who must not hide the rest.
func WithoutSecrets(text string) string {
	if !strings.Contains(text, `" line `) {
		return text
	}
	return aboutASecretPattern.ReplaceAllStringFunc(text, func(line string) string {
		place := aboutASecretPattern.FindStringSubmatch(line)[1]
		if isAboutAnExchange(place) {
			return line
		}
		return place + "(left out, since it may quote a secret)"
	})
}
