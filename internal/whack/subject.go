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

// splitSubject takes apart a line about a connection: `"NAME"[INSTANCE] #SERIAL: MESSAGE`, where the instance and the serial may be missing.
// The message of any other line is all of it. Each line of the log comes here several times, which is why this is no regular expression.
func splitSubject(line string) (about subject, message string) {
	text, isQuoted := strings.CutPrefix(strings.TrimPrefix(line, "ERROR: "), `"`)
	if !isQuoted {
		return subject{}, line
	}
	// The name ends at the first quote that fits, since what follows may quote a peer, who could then blame any connection.
	for end := 0; end < len(text) && text[end] != '\n'; end++ {
		if text[end] != '"' {
			continue
		}
		if about, message, fits := splitBehindName(text[end+1:]); fits {
			about.name = text[:end]
			return about, message
		}
	}
	return subject{}, line
}

// splitBehindName takes the shortest instance that a serial or a message follows. An instance begins with "[NUMBER]", and has no quote or #.
func splitBehindName(text string) (about subject, message string, fits bool) {
	inBrackets, isInstance := strings.CutPrefix(text, "[")
	if !isInstance {
		about.serial, message, fits = cutSerial(text)
		return about, message, fits
	}
	number, rest := cutDigits(inBrackets)
	if number == "" || !strings.HasPrefix(rest, "]") {
		return subject{}, "", false
	}
	for rest = rest[1:]; rest != "" && rest[0] != '"' && rest[0] != '#'; rest = rest[1:] {
		if about.serial, message, fits = cutSerial(rest); fits {
			about.instance = strings.TrimSuffix(text, rest)
			return about, message, true
		}
	}
	return subject{}, "", false
}

// cutSerial takes " #SERIAL: " off a text, or only ": ".
func cutSerial(text string) (serial int, message string, fits bool) {
	if numbered, hasSerial := strings.CutPrefix(text, " #"); hasSerial {
		digits, rest := cutDigits(numbered)
		if digits == "" {
			return 0, "", false
		}
		serial, _ = strconv.Atoi(digits)
		text = rest
	}
	message, fits = strings.CutPrefix(text, ": ")
	return serial, message, fits
}

func cutDigits(text string) (digits, rest string) {
	rest = strings.TrimLeft(text, "0123456789")
	return text[:len(text)-len(rest)], rest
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
