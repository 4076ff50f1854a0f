package libreswan

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// This file has the mistakes in a config that Libreswan passes over, or doesn't explain.

// A Mistake is a section or an include line that would not do what it says.
type Mistake struct {
	Section string
	// Place is a file and a line.
	Place, Message, Remedy string
}

// Mistakes finds those. The autos are those that addconn has found.
func (t *Text) Mistakes(autos map[string]Auto) (mistakes []Mistake) {
	for _, place := range t.tooDeep { // of which 4.x says nothing
		message := fmt.Sprintf("%s: this include is past Libreswan's inclusion depth of %d, so its files are not read", place, deepest)
		mistakes = append(mistakes, Mistake{"", place, message, "include them from a file nearer to the main one"})
	}
	for _, name := range slices.Sorted(maps.Keys(t.Sections)) {
		// Addconn takes the first when it is given the name, and the last at pluto's start.
		if again, repeated := t.Repeats[name]; repeated {
			mistakes = append(mistakes, Mistake{name, again, "it is defined at " + t.Places[name] + " already", "remove or rename one of them"})
		}
		if autos[name] != "" {
			continue
		}
		// From 5.4 on addconn takes a mistyped value for "ignore" without a word, and the edit would pass for a removal.
		if value := t.Sections[name].values()["auto"]; value != "" && !strings.Contains(strings.ToLower(value), "ignore") {
			mistakes = append(mistakes, Mistake{name, t.Places[name], "Libreswan would not load it with auto=" + value, "mend that, or write auto=ignore"})
		}
	}
	return mistakes
}

// Explain adds a cause that can't be seen in Libreswan's refusal, or in an editor.
func (t *Text) Explain(refusal error) error {
	if refusal == nil || len(t.Oddities) == 0 {
		return refusal
	}
	return fmt.Errorf("%w; %s", refusal, t.Oddities[0])
}

// Misread fails if addconn has accepted files that have an oddity, but with complaints.
// Libreswan 5.2 ignores half of the settings of a file with Windows line ends.
func (t *Text) Misread(warnings string) error {
	complaints := NewComplaints("", warnings)
	if len(complaints) == 0 || len(t.Oddities) == 0 {
		return nil
	}
	return t.Explain(errors.New(complaints[0]))
}
