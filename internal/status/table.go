package status

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/internal/whack"
)

// WriteTable prints the status for a person.
func (s Status) WriteTable(out io.Writer) error { return s.WriteShortTable(out, math.MaxInt) }

// WriteShortTable is WriteTable with at most that many connections, and as few of any other kind of line.
func (s Status) WriteShortTable(out io.Writer, most int) error {
	now := time.Now()
	s.Connections = troubledFirst(s.Connections, now)
	text := s.overview(now, most/4).text() + "\n" + connectionsTable(s.Connections, now, most)
	if len(s.Recoveries) > 0 {
		text += "\n" + recoveriesTable(s.Recoveries, now)
	}
	_, err := io.WriteString(out, text)
	return err
}

// WriteNames prints those of the sections, and of what is left closed, for a shell to complete.
func (s Status) WriteNames(out io.Writer) error {
	var names []string
	for _, c := range s.Connections {
		names = append(names, printable(whack.Section(c.Name))+"\n")
	}
	for _, l := range s.Closed {
		names = append(names, printable(whack.Section(l.Name))+"\n")
	}
	slices.Sort(names)
	_, err := io.WriteString(out, strings.Join(slices.Compact(names), ""))
	return err
}

// trouble says in a few words what is wrong with a connection, or nothing.
func (c Connection) trouble(now time.Time) string {
	shouldWork := c.Wanted && !c.AwaitsPeer || c.State == Stuck
	switch {
	case c.Reason() != "" && !c.AwaitsPeer && (shouldWork || c.HasFailedOfLate(now)):
		return InWords(c.Reason())
	case c.Leaking:
		return "not protected"
	case !c.SilentSince.IsZero():
		return "sends and hears nothing"
	case c.State == Stuck, c.State == Fenced:
		return string(c.State)
	case shouldWork && c.State != Up && c.State != Bridged:
		return "not up yet"
	}
	return ""
}

// troubledFirst keeps the order of declaration among equals.
func troubledFirst(connections []Connection, now time.Time) []Connection {
	rank := func(c Connection) int {
		troubled := c.trouble(now) != ""
		// The first that holds counts.
		return slices.Index([]bool{c.Leaking, troubled && !c.Up, troubled, c.State == Bridged, c.State == Up, true}, true)
	}
	return slices.SortedStableFunc(slices.Values(connections), func(a, b Connection) int { return cmp.Compare(rank(a), rank(b)) })
}

func (s Status) overview(now time.Time, most int) (g grid) {
	pluto := "not running"
	if s.Pluto.Pid != 0 {
		pluto = fmt.Sprint("pid ", s.Pluto.Pid)
	}
	g.add("State:", string(s.State))
	g.add("Pluto:", fmt.Sprintf("Libreswan %s, %s, restarts: %d", s.Pluto.Version, pluto, s.Restarts))
	g.add("Ready:", oneLine(s.Ready.String()))
	if s.Ready.OK {
		g.add("Converged:", oneLine(s.Converged.String()))
	}
	if !s.ReloadingSince.IsZero() {
		g.add("Reload:", "under way for "+age(s.ReloadingSince, now))
	}
	if len(s.Connections) > 0 {
		g.add("Connections:", countStates(s.Connections))
	}
	list := func(label string, lines []string) {
		for _, line := range lines[:min(len(lines), most)] {
			g.add(label, line)
		}
		if len(lines) > most {
			g.add(label, fmt.Sprintf("and %d more", len(lines)-most))
		}
	}
	for _, line := range sumUpTroubles(s.Connections, now) {
		g.add("Trouble:", line)
	}
	for _, p := range s.Problems {
		g.add("Problem:", fmt.Sprintf("%s [%s]", oneLine(p.Message), p.Code))
	}
	var drift, unclaimed, closed []string
	for _, d := range s.Drift {
		drift = append(drift, fmt.Sprintf("%s: the kernel lacks %s", d.Connection, d.Missing))
	}
	for _, u := range s.Unclaimed {
		unclaimed = append(unclaimed, strings.TrimSuffix(u.Selector+" with "+u.Peer, " with "))
	}
	for _, l := range s.Closed {
		closed = append(closed, l.closedLine())
	}
	list("Closed:", closed)
	list("Drift:", drift)
	list("Unclaimed:", unclaimed)
	return g
}

func countStates(connections []Connection) string {
	counts := map[ConnectionState]int{}
	for _, c := range connections {
		counts[c.State]++
	}
	var parts []string
	for _, state := range []ConnectionState{Up, Bridged, Negotiating, Routed, Loaded, Stuck, Fenced, Suspended} {
		if counts[state] > 0 {
			parts = append(parts, fmt.Sprint(counts[state], " ", state))
		}
	}
	return strings.Join(parts, ", ")
}

// sumUpTroubles has a line for each kind of trouble, the commonest first. A table that is taken in at a glance needs none.
func sumUpTroubles(connections []Connection, now time.Time) (lines []string) {
	const atAGlance, named = 10, 3
	if len(connections) <= atAGlance {
		return nil
	}
	names := map[string][]string{}
	for _, c := range connections {
		if trouble := c.trouble(now); trouble != "" {
			names[trouble] = append(names[trouble], printable(c.Name))
		}
	}
	commonestFirst := func(a, b string) int { return cmp.Or(cmp.Compare(len(names[b]), len(names[a])), cmp.Compare(a, b)) }
	for _, trouble := range slices.SortedFunc(maps.Keys(names), commonestFirst) {
		lines = append(lines, fmt.Sprintf("%d with \"%s\": %s", len(names[trouble]), trouble, some(names[trouble], named)))
	}
	return lines
}

func connectionsTable(connections []Connection, now time.Time, most int) string {
	if len(connections) == 0 {
		return "No connections.\n"
	}
	var g grid
	g.add("CONNECTION", "STATE", "FOR", "TRAFFIC", "PEER", "IN", "OUT", "LAST IN", "DETAIL")
	for _, c := range connections[:min(len(connections), most)] {
		traffic := string(c.Traffic)
		if c.Leaking {
			traffic = strings.ToUpper(traffic)
		}
		g.add(c.Name, string(c.State), age(c.since(), now), cmp.Or(traffic, "-"), cmp.Or(some(c.Peers.Items(), 1), "-"),
			size(c.InBytes), size(c.OutBytes), ago(c.LastReceived, now), c.remark(now))
	}
	text := g.text(2, 5, 6, 7)
	if len(connections) > most {
		text += fmt.Sprintf("and %d more, which --all lists\n", len(connections)-most)
	}
	if connections[0].trouble(now) != "" {
		text += `"pluto-supervisor status NAME" says what to do about a connection.` + "\n"
	}
	return text
}

// since is when the connection went down if it is so, since its state then changes with each attempt.
func (c Connection) since() time.Time {
	if c.State == Loaded || c.State == Routed || c.State == Negotiating {
		return c.UpChanged
	}
	return c.StateSince
}

// remark is all that a connection's row has to say beyond its columns.
func (c Connection) remark(now time.Time) string {
	var parts []string
	if !c.SilentSince.IsZero() {
		parts = append(parts, "sends, and has heard nothing for "+age(c.SilentSince, now))
	}
	switch {
	case c.AwaitsPeer:
		parts = append(parts, "until its peer connects again")
	case c.Reason() != "" && c.trouble(now) == "":
		parts = append(parts, InWords(c.Reason())+" "+ago(c.LastError.Time, now))
	case c.Reason() == whack.NoLocalAddress && c.Detail != "": // which says the same
	case c.Reason() != "":
		parts = append(parts, InWords(c.Reason()))
	}
	if c.Detail != "" {
		parts = append(parts, oneLine(c.Detail))
	}
	if c.Request != "" {
		parts = append(parts, fmt.Sprintf("%s unanswered for %s", c.Request, age(c.Since, now)))
	}
	return strings.Join(parts, "; ")
}

func recoveriesTable(recoveries []Recovery, now time.Time) string {
	var g grid
	g.add("RECOVERY", "AGO", "CAUSE", "READY", "CONVERGED", "DETAIL")
	for _, r := range recoveries {
		g.add(r.Time.Local().Format(time.DateTime), age(r.Time, now), string(r.Cause), seconds(r.ReadySeconds), seconds(r.ConvergedSeconds), oneLine(r.Detail))
	}
	return g.text(1, 3, 4)
}

func (v Verdict) String() string {
	if v.OK {
		return "yes"
	}
	return "no: " + v.Reason
}
