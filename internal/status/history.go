package status

import (
	"fmt"
	"io"
	"strings"
	"time"
)

// An Event is one thing that has happened to a connection. Without a connection, it has happened to them all.
type Event struct {
	Time       time.Time `json:"time"`
	Connection string    `json:"connection,omitempty"`
	Kind       EventKind `json:"event"`
	// Reason is a failure's reason, a repair's action or a restart's cause.
	Reason string `json:"reason,omitempty"`
	Detail string `json:"detail,omitempty"`
}

// An EventKind is an interface: the history's JSON has it.
type EventKind string

// The kinds.
const (
	EventUp            EventKind = "up"
	EventDown          EventKind = "down"
	EventBridged       EventKind = "bridged"
	EventHandedOver    EventKind = "handed_over"
	EventSilent        EventKind = "silent"
	EventFailed        EventKind = "failed"
	EventRepair        EventKind = "repair"
	EventAdded         EventKind = "added"
	EventChanged       EventKind = "changed"
	EventRemoved       EventKind = "removed"
	EventReverted      EventKind = "reverted"
	EventSuspended     EventKind = "suspended"
	EventResumed       EventKind = "resumed"
	EventRenewed       EventKind = "renewed"
	EventRenewalFailed EventKind = "renewal_failed"
	EventRestart       EventKind = "restart"
	EventStarted       EventKind = "started"
)

// IsOf reports whether a connection is the one of that name, or one that pluto has made of the section of that name.
func IsOf(connection, name string) bool {
	return connection == Text(name) || strings.HasPrefix(connection, name+"/") || strings.HasPrefix(connection, name+"#")
}

// WriteHistory prints events for a person.
func WriteHistory(out io.Writer, events []Event) error {
	if len(events) == 0 {
		_, err := fmt.Fprintln(out, "Nothing has happened.")
		return err
	}
	var g grid
	g.add("TIME", "CONNECTION", "EVENT", "DETAIL")
	for _, e := range events {
		name := e.Connection
		if name == "" {
			name = "(all)"
		}
		g.add(e.Time.Local().Format(time.DateTime), name, string(e.Kind), oneLine(strings.Trim(e.Reason+": "+e.Detail, ": ")))
	}
	_, err := io.WriteString(out, g.text())
	return err
}

// Maintained is the result of suspend, resume or renew.
type Maintained struct {
	Name string    `json:"name"`
	Done EventKind `json:"done"`
	// Unchanged is set for the resumption of a connection that was not suspended.
	Unchanged bool `json:"unchanged,omitempty"`
	// EndsWithBoot is set for a suspension that has no state directory to last in.
	EndsWithBoot bool `json:"ends_with_boot,omitempty"`
	// Others have been renewed too, since they shared its IKE SA. Restart is why that took a new pluto.
	Others  []string `json:"others,omitempty"`
	Restart string   `json:"restart,omitempty"`
}

// WriteText prints it for a person.
func (m Maintained) WriteText(out io.Writer) error {
	name := printable(m.Name)
	var lines []string
	switch {
	case m.Unchanged:
		lines = []string{name + " is not suspended, so nothing is changed."}
	case m.Done == EventSuspended:
		lines = []string{fmt.Sprintf(`%s is suspended: it has no tunnel, and its subnets are closed until "pluto-supervisor resume %[1]s".`, name)}
	case m.Done == EventRenewed:
		lines = []string{name + " is renewed: it has authenticated again, and its traffic is on new SAs."}
	default:
		lines = []string{name + " is resumed."}
	}
	if m.EndsWithBoot {
		lines = append(lines, "Without --state-dir, that ends with a reboot.")
	}
	if len(m.Others) > 0 {
		lines = append(lines, "So are those that shared its IKE SA: "+printable(some(m.Others, 10))+".")
	}
	if m.Restart != "" {
		lines = append(lines, "Pluto was restarted under traffic, because "+printable(m.Restart)+".")
	}
	_, err := fmt.Fprintln(out, strings.Join(lines, "\n"))
	return err
}
