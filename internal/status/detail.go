package status

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

// Only leaves the status with one connection, or with those that pluto has made of the section of that name.
func (s Status) Only(name string) (Status, error) {
	isMeant := func(other string) bool { return IsOf(other, name) }
	s.Connections = slices.DeleteFunc(slices.Clone(s.Connections), func(c Connection) bool { return !isMeant(c.Name) })
	s.Clients = slices.DeleteFunc(slices.Clone(s.Clients), func(c Client) bool { return !isMeant(c.Connection) })
	s.Pools = slices.DeleteFunc(slices.Clone(s.Pools), func(p Pool) bool { return !slices.ContainsFunc(p.Connections.Items(), isMeant) })
	s.Drift = slices.DeleteFunc(slices.Clone(s.Drift), func(d Drift) bool { return !isMeant(d.Connection) })
	s.Closed = slices.DeleteFunc(slices.Clone(s.Closed), func(l Leftover) bool { return !isMeant(l.Name) })
	if len(s.Connections)+len(s.Closed) == 0 {
		return s, fmt.Errorf(`there is no connection %q: "pluto-supervisor status" lists them, and a new section needs auto= and %s`, name, Command("reload", s.Unit))
	}
	return s, nil
}

var trafficInWords = map[Traffic]string{
	Protected:   "its packets are encrypted",
	Blocked:     "its packets are dropped, and none leaves in the clear",
	Passthrough: "a policy lets its packets leave in the clear",
	Cleartext:   "no policy applies, so its packets leave in the clear",
}

// WriteDetails prints each connection in full and then what is left closed, with what to do about them.
func (s Status) WriteDetails(out io.Writer) error {
	var texts []string
	for _, c := range s.Connections {
		texts = append(texts, s.details(c, time.Now()).text())
	}
	if len(s.Clients) > 0 {
		texts = append(texts, clientsTable(s.Clients, time.Now()))
	}
	if len(s.Closed) > 0 {
		var g grid
		for _, l := range s.Closed {
			g.add("Closed:", l.closedLine())
		}
		g.add("What to do:", "If the edit was a mistake, put the subnet back and run "+Command("reload", s.Unit)+". If it is to pass in the clear, open it.")
		texts = append(texts, g.text())
	}
	_, err := io.WriteString(out, strings.Join(texts, "\n"))
	return err
}

func (s Status) details(c Connection, now time.Time) (g grid) {
	add := func(label string, values ...string) {
		for _, value := range values {
			if value != "" {
				g.add(label, value)
				label = ""
			}
		}
	}
	at := func(t time.Time) string { return fmt.Sprintf("%s (%s)", t.Local().Format(time.DateTime), ago(t, now)) }
	add("Connection:", c.Name)
	add("Declared by:", c.Origin)
	add("State:", fmt.Sprintf("%s since %s", c.State, at(c.StateSince)), oneLine(c.Detail))
	if !s.Ready.OK {
		add("Pluto:", "not ready: "+oneLine(s.Ready.Reason))
	}
	if c.Wanted && !c.Up {
		add("Down since:", at(c.UpChanged))
	}
	if c.Request != "" {
		add("Request:", fmt.Sprintf("%s, unanswered since %s", c.Request, at(c.Since)))
	}
	add("Local:", c.Local)
	if !slices.ContainsFunc(s.Clients, func(client Client) bool { return client.Connection == c.Name }) { // which have a table of their own
		add("Peers:", c.Peers.Items()...)
		add("Selectors:", c.Selectors.Items()...)
	}
	for _, pool := range s.Pools {
		if slices.Contains(pool.Connections.Items(), c.Name) {
			add("Pool:", pool.line())
		}
	}
	add("Traffic:", strings.TrimSuffix(fmt.Sprintf("%s: %s", c.Traffic, trafficInWords[c.Traffic]), ": "))
	add("Transfer:", fmt.Sprintf("%s in, %s out", size(c.InBytes), size(c.OutBytes)))
	if !c.LastReceived.IsZero() {
		add("Last packet:", at(c.LastReceived))
	}
	if !c.SilentSince.IsZero() {
		add("Silent:", "it sends, and has heard nothing since "+at(c.SilentSince))
	}
	for _, d := range s.Drift {
		if d.Connection == c.Name {
			add("Drift:", "the kernel lacks "+d.Missing)
		}
	}
	if e := c.LastError; e.Reason != "" {
		over := ", which is not its present state"
		if e.Current {
			over = ""
		}
		add("Last error:", fmt.Sprintf("%s [%s], %s%s", InWords(e.Reason), e.Reason, at(e.Time), over), e.Line)
	}
	if c.Failures > 0 {
		add("Failures:", fmt.Sprint(c.Failures))
	}
	add("What to do:", c.remedies(s.Unit)...)
	return g
}
