package status

import (
	"fmt"
	"io"
	"regexp"
	"strings"
)

// This file is about subnets that an edit of the config has taken from their connection.

// A Leftover is a selector that has lost its connection.
type Leftover struct {
	// Name is the connection that had it, and is what "open" takes.
	Name string `json:"name"`
	// Selector is for root alone.
	Selector string  `json:"selector,omitempty"`
	Traffic  Traffic `json:"traffic"`
}

// Opened is what "open" has done. Its JSON is an interface: fields may be added, never changed.
type Opened struct {
	Opened []Leftover `json:"opened"`
}

// Lines has a sentence for each selector.
func (o Opened) Lines() (lines []string) {
	for _, l := range o.Opened {
		fate := "now passes in the clear"
		if l.Traffic == Blocked || l.Traffic == Protected {
			fate = fmt.Sprintf("is still %s, by another policy", l.Traffic)
		}
		lines = append(lines, fmt.Sprintf("%s: %s %s", printable(l.Name), l.Selector, fate))
	}
	return lines
}

// WriteText prints it for a person.
func (o Opened) WriteText(out io.Writer) error {
	_, err := fmt.Fprintln(out, strings.Join(o.Lines(), "\n"))
	return err
}

var plainWord = regexp.MustCompile(`^\w[\w./:@+#-]*$`)

// OpenCommand gives, in quotes, the command that opens what is left closed of a connection. It is safe to paste into a shell.
func OpenCommand(name string) string {
	if !plainWord.MatchString(name) {
		name = "-- '" + strings.ReplaceAll(printable(name), "'", `'\''`) + "'"
	}
	return `"pluto-supervisor open ` + name + `"`
}

// closedLine is for one that the status lists. A guard takes only the packets that no other policy does.
func (l Leftover) closedLine() string {
	text := l.Selector + " has lost its connection, and is "
	if l.Traffic != Blocked {
		return text + fmt.Sprintf("to be closed until %s; for now %s", OpenCommand(l.Name), trafficInWords[l.Traffic])
	}
	return text + "blocked until " + OpenCommand(l.Name)
}

// lostLines is for those of a reload.
func lostLines(lost []Leftover, dryRun bool) (lines []string) {
	loses, are := "has lost", "are"
	if dryRun {
		loses, are = "would lose", "would be"
	}
	for _, l := range lost {
		fate := "sent IN THE CLEAR"
		if l.Traffic == Blocked {
			fate = "blocked until " + OpenCommand(l.Name)
		}
		lines = append(lines, fmt.Sprintf("%s %s the tunnel of %s: its packets %s %s.", l.Selector, loses, printable(l.Name), are, fate))
	}
	if len(lost) > 0 {
		lines = append(lines, "A connection that still covers a part of such a subnet keeps that part.")
	}
	return lines
}
