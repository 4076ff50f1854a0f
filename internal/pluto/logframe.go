package pluto

import (
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"pluto-supervisor/internal/whack"
)

// This file tells where pluto's messages begin. Libreswan 4.6 to 5.4 log a peer's ID as it came, newlines included, and before the
// peer has shown any key. So the start of a line proves nothing.

// An origin is how well we know that a text begins with pluto's own words.
type origin int

const (
	// doubtful text may be the rest of a stranger's.
	doubtful origin = iota
	// timely text may be that too, but only if the stranger has foretold the milliseconds in which we would read it.
	timely
	certain
)

// A message is one of pluto's, without its timestamp. It has no newline.
type message struct {
	text   string
	origin origin
}

// A speaker is the connection that a stranger's text would be logged for, if such a text is going on. Its peer can make it fail
// in earnest, so there is nothing to gain from forging a line about it, and we can believe those.
type speaker struct{ subject string }

// vouchesFor takes each line that may be a stranger's. One with another subject may be pluto's, and begin another stranger's text.
func (s *speaker) vouchesFor(line string) bool {
	if whack.SubjectOf(line) != s.subject {
		s.subject = ""
	}
	return s.subject != "" && !whack.IsFatal(line)
}

// writeFramer makes messages of pluto's writes, which a pipe in packet mode keeps apart.
type writeFramer struct {
	pending []byte
	// open is set if the last message may not have ended.
	open    bool
	speaker speaker
}

// libcPiece is the size of the writes in which glibc 2.37 and later send a longer message. Older ones send it in one.
const libcPiece = 128

// add takes the next write, and reports whether that ends a message.
func (f *writeFramer) add(write []byte) (message, bool) {
	f.pending = append(f.pending, write...)
	if write[len(write)-1] != '\n' && len(f.pending) < longestLine {
		return message{}, false
	}
	return f.flush(), true
}

// withoutControls escapes what a terminal would act on. A tab only indents.
func withoutControls(text string) string {
	isControl := func(r rune) bool { return unicode.IsControl(r) && r != '\t' }
	var safe strings.Builder
	for {
		at := strings.IndexFunc(text, isControl)
		if at < 0 {
			return safe.String() + text
		}
		control, size := utf8.DecodeRuneInString(text[at:])
		safe.WriteString(text[:at] + strings.Trim(strconv.QuoteRune(control), "'"))
		text = text[at+size:]
	}
}

func (f *writeFramer) flush() message {
	text := whack.WithoutTimestamp(strings.TrimSuffix(string(f.pending), "\n"))
	m := message{text: withoutControls(text), origin: certain}
	// A newline that ends a whole piece may be pluto's or a stranger's.
	endsWithPiece := len(f.pending)%libcPiece == 0
	if f.open && !f.speaker.vouchesFor(text) {
		m.origin = doubtful
	} else if !f.open && endsWithPiece {
		f.speaker = speaker{whack.SubjectOf(text)}
	}
	f.open = endsWithPiece && (f.open || whack.MayQuoteAPeer(text))
	f.pending = f.pending[:0]
	return m
}

// lineFramer makes messages of the lines of a log file, which has no trace of the writes.
type lineFramer struct {
	// reach is for how many more bytes a stranger's text could go on.
	reach   int
	speaker speaker
	// latest is the time of the last line that was timely.
	latest time.Time
}

// add takes the next line, which was read no later than now.
func (f *lineFramer) add(line string, now time.Time) message {
	m := message{text: whack.WithoutTimestamp(line), origin: certain}
	inOrder := f.takeTime(strings.TrimSuffix(line, m.text), now)
	inReach := f.reach > 0
	if inReach && !f.speaker.vouchesFor(m.text) {
		m.origin = doubtful
		if inOrder {
			m.origin = timely
		}
	}
	f.reach = max(0, f.reach-len(line)-len("\n"))
	if whack.MayQuoteAPeer(m.text) {
		f.reach = max(f.reach, whack.LongestMessage-len(m.text))
		if !inReach {
			f.speaker = speaker{whack.SubjectOf(m.text)}
		}
	}
	return m
}

var clockPattern = regexp.MustCompile(`:(\d\d):(\d\d)\.(\d{6}): $`)

// takeTime reports whether a line's timestamp is between that of the line before and now.
func (f *lineFramer) takeTime(stamp string, now time.Time) bool {
	m := clockPattern.FindStringSubmatch(stamp)
	if m == nil {
		return false
	}
	minutes, _ := strconv.Atoi(m[1])
	micros, _ := strconv.Atoi(m[2] + m[3])
	// Time zones differ by whole quarters of an hour, so the time within one needs no knowledge of pluto's zone.
	const quarter = 15 * time.Minute
	at := now.Truncate(quarter).Add((time.Duration(minutes)*time.Minute + time.Duration(micros)*time.Microsecond) % quarter)
	if at.After(now) {
		at = at.Add(-quarter)
	}
	clockWasSetBack := f.latest.After(now)
	if at.Before(f.latest) && !clockWasSetBack {
		return false
	}
	f.latest = at
	return true
}
