package status

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
)

// A FaultKind is what sort of thing is wrong with a config.
type FaultKind string

// The kinds.
const (
	// FaultStart is a config on which pluto doesn't start, and FaultMisread a file in an encoding that Libreswan garbles.
	FaultStart   FaultKind = "start"
	FaultMisread FaultKind = "misread"
	// FaultIgnored is something that Libreswan passes over, or takes otherwise than it is written.
	FaultIgnored FaultKind = "ignored"
	// FaultConnection is a section that pluto rejects, and FaultRoute one that it can't route beside another.
	FaultConnection FaultKind = "connection"
	FaultRoute      FaultKind = "route"
	// FaultSecret is a key that pluto skips.
	FaultSecret FaultKind = "secret"
)

// A Fault is one thing that is wrong with a config. File, Line and Connection are there as far as they are known.
type Fault struct {
	Kind       FaultKind `json:"kind"`
	File       string    `json:"file,omitempty"`
	Line       int       `json:"line,omitempty"`
	Connection string    `json:"connection,omitempty"`
	Message    string    `json:"message"`
	Remedy     string    `json:"remedy"`
}

// String has all of it in one line. A message that is not about a connection names its place itself.
func (f Fault) String() string {
	text := f.Message + ": " + f.Remedy
	if f.Connection != "" {
		text = fmt.Sprintf("%s:%d: conn %s: %s", f.File, f.Line, f.Connection, text)
	}
	return printable(text)
}

// A Check is the result of the verb of that name. Its JSON is an interface: fields may be added, never changed.
type Check struct {
	Config string `json:"config"`
	// Connections counts the sections that pluto loads at its start.
	Connections int     `json:"connections"`
	Faults      []Fault `json:"faults"`
	// Unchecked says what could not be checked on this host, and why.
	Unchecked []string `json:"unchecked"`
}

// Err has a line for each fault, if there are any.
func (c Check) Err() (err error) {
	for _, fault := range c.Faults {
		err = errors.Join(err, errors.New(fault.String()))
	}
	return err
}

// WriteText prints it for a person, but for the faults themselves.
func (c Check) WriteText(out io.Writer) error {
	verdict := fmt.Sprintf("no fault; connections that pluto loads: %d", c.Connections)
	if len(c.Faults) > 0 {
		verdict = fmt.Sprint("faults: ", len(c.Faults))
	}
	_, err := fmt.Fprintf(out, "%s%s: %s\n", uncheckedLines(c.Unchecked), printable(c.Config), verdict)
	return err
}

func uncheckedLines(unchecked []string) string {
	var text strings.Builder
	for _, what := range unchecked {
		fmt.Fprintf(&text, "Not checked: %s.\n", printable(what))
	}
	return text.String()
}

// WriteJSON prints it for a program. An empty list is [] and not null.
func (c Check) WriteJSON(out io.Writer) error {
	c.Faults, c.Unchecked = append([]Fault{}, c.Faults...), append([]string{}, c.Unchecked...)
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(c)
}
