package status

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
)

// A Reload is what a reload has done, or with DryRun would do. Its JSON is an interface: fields may be added, never changed.
type Reload struct {
	DryRun bool `json:"dry_run"`
	// Applied is set if the files have passed, and are the config in force but for what is Refused or Reverted.
	Applied bool     `json:"applied"`
	Added   []string `json:"added"`
	Changed []Change `json:"changed"`
	Removed []string `json:"removed"`
	// Unchanged counts the config's other connections.
	Unchanged int `json:"unchanged"`
	// Setup has what differs in "config setup".
	Setup []Difference `json:"setup"`
	// Restart is why pluto is restarted, if it is.
	Restart string    `json:"restart,omitempty"`
	Refused []Refusal `json:"refused"`
	// Lost has the selectors that lose their tunnel. Their traffic is Blocked or Cleartext.
	Lost []Leftover `json:"lost"`
	// LostUnknown is set if a dry run can't tell all of those, because there could be no rehearsal.
	LostUnknown bool `json:"lost_unknown,omitempty"`
	// Unchecked is as for a Check.
	Unchecked []string `json:"unchecked"`
	// Failed has the tunnels that had no new SAs when the wait ended, and Reverted the sections whose edit was then taken back.
	Failed   []Refusal `json:"failed"`
	Reverted []string  `json:"reverted"`
}

// ReloadOptions say how far a reload goes.
type ReloadOptions struct {
	DryRun bool
	// Wait is how long the tunnels that it has touched get to carry traffic on new SAs. With Revert, those that don't get their last definitions back.
	Wait   time.Duration
	Revert bool
}

// Check fails if the options don't go together.
func (o ReloadOptions) Check() error {
	if o.Revert && o.Wait == 0 {
		return errors.New("a revert needs a wait, which says how long the tunnels get: add one, such as 30s")
	}
	if o.DryRun && o.Wait > 0 {
		return errors.New("a dry run touches no tunnel, so there is nothing to wait for: leave out one of the two")
	}
	return nil
}

// A Change is an edited connection.
type Change struct {
	Name     string       `json:"name"`
	Settings []Difference `json:"settings"`
}

// A Difference is one setting before and after. A value is empty if it is not set.
type Difference struct {
	Key string `json:"key"`
	Old string `json:"old"`
	New string `json:"new"`
}

// A Refusal is something that was not applied. Without a name, it is not about one connection.
type Refusal struct {
	Name    string `json:"name,omitempty"`
	Message string `json:"message"`
}

// Err sums up the refusals, if there are any.
func (r Reload) Err() error {
	const shown = 3
	if len(r.Refused) == 0 {
		return nil
	}
	var messages []string
	for _, refusal := range r.Refused[:min(len(r.Refused), shown)] {
		messages = append(messages, refusal.Message)
	}
	if more := len(r.Refused) - shown; more > 0 {
		messages = append(messages, fmt.Sprintf("and %d more", more))
	}
	return errors.New(strings.Join(messages, "; "))
}

// RefusedWhole reports whether there is nothing to tell but a refusal of the whole config.
func (r Reload) RefusedWhole() bool {
	counted := len(r.Added) + len(r.Changed) + len(r.Removed) + len(r.Setup) + r.Unchanged
	return counted == 0 && len(r.Refused) > 0 && r.Restart == "" && !r.Applied
}

// WriteText prints it for a person, but for the refusals' messages.
func (r Reload) WriteText(out io.Writer) error {
	var text strings.Builder
	line := func(verb, name string, settings []Difference) {
		fmt.Fprintf(&text, "%-8s %s\n", verb, printable(name))
		for _, d := range settings {
			if r.DryRun {
				fmt.Fprintf(&text, "           %s: %s -> %s\n", printable(d.Key), orUnset(d.Old), orUnset(d.New))
			}
		}
	}
	for _, name := range r.Added {
		line("added", name, nil)
	}
	for _, c := range r.Changed {
		line("changed", c.Name, c.Settings)
	}
	for _, name := range r.Removed {
		line("removed", name, nil)
	}
	if len(r.Setup) > 0 {
		line("changed", "config setup", r.Setup)
	}
	for _, refusal := range r.Refused {
		if refusal.Name != "" {
			line("refused", refusal.Name, nil)
		}
	}
	for _, failure := range r.Failed {
		line("failed", failure.Name, nil)
	}
	for _, name := range r.Reverted {
		line("reverted", name, nil)
	}
	for _, sentence := range lostLines(r.Lost, r.DryRun) {
		fmt.Fprintln(&text, sentence)
	}
	if r.DryRun {
		text.WriteString(uncheckedLines(r.Unchecked))
	}
	if r.LostUnknown {
		text.WriteString("Without a rehearsal, only the reload can name all subnets that lose their tunnel.\n")
	}
	if r.Restart != "" && r.DryRun {
		fmt.Fprintf(&text, "Pluto would be restarted under traffic, because %s.\n", printable(r.Restart))
	} else if r.Restart != "" {
		fmt.Fprintf(&text, "Pluto was restarted under traffic, because %s.\n", printable(r.Restart))
	}
	fmt.Fprintf(&text, "%d added, %d changed, %d removed, %d left alone.", len(r.Added), len(r.Changed), len(r.Removed), r.Unchanged)
	if r.DryRun {
		text.WriteString(" This was a dry run: nothing is applied.")
	}
	if len(r.Reverted) > 0 {
		text.WriteString(" What is reverted has its last definition again, and its edit is still in the files.")
	}
	_, err := fmt.Fprintln(out, text.String())
	return err
}

func orUnset(value string) string {
	if value == "" {
		return "(not set)"
	}
	return printable(value)
}

// WriteJSON prints it for a program. An empty list is [] and not null.
func (r Reload) WriteJSON(out io.Writer) error {
	r.Added, r.Changed, r.Removed = append([]string{}, r.Added...), append([]Change{}, r.Changed...), append([]string{}, r.Removed...)
	r.Setup, r.Refused, r.Lost = append([]Difference{}, r.Setup...), append([]Refusal{}, r.Refused...), append([]Leftover{}, r.Lost...)
	r.Unchecked, r.Failed, r.Reverted = append([]string{}, r.Unchecked...), append([]Refusal{}, r.Failed...), append([]string{}, r.Reverted...)
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}
