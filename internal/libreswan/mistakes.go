package libreswan

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// This file has the mistakes in a config that Libreswan passes over, or doesn't explain.

// CheckEdit finds an edited section that would not do what it says. The autos are those that addconn has found.
func (t *Text) CheckEdit(before *Text, autos map[string]Auto) error {
	for _, name := range slices.Sorted(maps.Keys(t.Sections)) {
		if t.Sections[name] == before.Sections[name] {
			continue
		}
		// Addconn takes the first when it is given the name, and the last at pluto's start.
		if again, repeated := t.Repeats[name]; repeated {
			return fmt.Errorf("%s: conn %s is defined at %s already: remove or rename one of them", again, name, t.Places[name])
		}
		// From 5.4 on addconn takes a mistyped value for "ignore" without a word, and the edit would pass for a removal.
		if value := t.Sections[name].values()["auto"]; autos[name] == "" && value != "" && !strings.Contains(strings.ToLower(value), "ignore") {
			return fmt.Errorf("%s: conn %s: Libreswan would not load it with auto=%s: mend that, or write auto=ignore", t.Places[name], name, value)
		}
	}
	return nil
}

// Explain adds a cause that can't be seen in Libreswan's refusal, or in an editor.
func (t *Text) Explain(refusal error) error {
	if refusal == nil || len(t.Oddities) == 0 {
		return refusal
	}
	return fmt.Errorf("%w; %s", refusal, t.Oddities[0])
}

// Misread fails if addconn has accepted files that have an oddity, but with warnings that it did not give before.
// Libreswan 5.2 ignores half of the settings of a file with Windows line ends.
func (t *Text) Misread(warnedBefore, warnsNow string) error {
	complaints := NewComplaints(warnedBefore, warnsNow)
	if len(complaints) == 0 || len(t.Oddities) == 0 {
		return nil
	}
	return t.Explain(errors.New(complaints[0]))
}
