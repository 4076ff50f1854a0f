package health

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
)

// WriteTable prints the status for a person.
func (s Status) WriteTable(out io.Writer) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	row := func(cells ...string) {
		for i, cell := range cells {
			cells[i] = printable(cell)
		}
		fmt.Fprintln(w, strings.TrimRight(strings.Join(cells, "\t"), "\t"))
	}
	oneLine := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	pluto := "not running"
	if s.Pluto.Pid != 0 {
		pluto = fmt.Sprint("pid ", s.Pluto.Pid)
	}
	row("State:", string(s.State))
	row("Pluto:", fmt.Sprintf("Libreswan %s, %s, restarts: %d, preserve: %s", s.Pluto.Version, pluto, s.Restarts, s.Preserve))
	row("Ready:", oneLine(s.Ready.String()))
	if s.Ready.OK {
		row("Converged:", s.Converged.String())
	}
	for _, p := range s.Problems {
		row("Problem:", fmt.Sprintf("%s [%s]", oneLine(p.Message), p.Code))
	}
	for _, d := range s.Drift {
		row("Drift:", fmt.Sprintf("%s: the kernel lacks %s", d.Connection, d.Missing))
	}
	for _, u := range s.Unclaimed {
		row("Unclaimed:", strings.TrimSuffix(u.Selector+" with "+u.Peer, " with "))
	}
	if row(); len(s.Connections) == 0 {
		row("No connections.")
	} else {
		row("CONNECTION", "STATE", "ORIGIN", "BYTES IN", "BYTES OUT", "DETAIL")
	}
	for _, c := range s.Connections {
		detail := oneLine(c.Detail)
		if c.Request != "" {
			detail = strings.TrimPrefix(fmt.Sprintf("%s; %s unanswered for %s", detail, c.Request, seconds(c.AgeSeconds)), "; ")
		}
		row(c.Name, string(c.State), c.Origin, fmt.Sprint(c.InBytes), fmt.Sprint(c.OutBytes), detail)
	}
	if len(s.Recoveries) > 0 {
		row()
		row("RECOVERY", "CAUSE", "READY", "CONVERGED", "DETAIL")
	}
	for _, r := range s.Recoveries {
		row(r.Time.Local().Format(time.DateTime), string(r.Cause), seconds(r.ReadySeconds), seconds(r.ConvergedSeconds), oneLine(r.Detail))
	}
	return w.Flush()
}

func (v Verdict) String() string {
	if v.OK {
		return "yes"
	}
	return "no: " + v.Reason
}

func seconds(s float64) string {
	if s == 0 {
		return "-"
	}
	return time.Duration(s * float64(time.Second)).Round(time.Millisecond).String()
}
