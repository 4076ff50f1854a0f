package libreswan

import (
	"slices"
	"strings"
)

// Addconn reads all of a config whatever it is asked, and on 5.x in a time that grows with the square of the sections.
// So for an edit it first gets an excerpt: the sections in question and all that they draw on, each word for word.
// Only a plain yes to that counts. Anything else is asked again of the real files, which also gives the message its file and line.

// CanBeExcerpted reports whether Libreswan is sure to find the sections that we have found, and no others.
func (t *Text) CanBeExcerpted() bool { return t.byName != nil && !t.unusual && len(t.Repeats) == 0 }

// Rewritten names the connections that are new, or differ from before in any way, be it only a comment.
func (t *Text) Rewritten(before *Text) (names []string) {
	sameWords := func(a, b *rawSection) bool { return a.verbatim == b.verbatim }
	for name, settings := range t.Sections {
		if settings != before.Sections[name] || !slices.EqualFunc(t.byName[name], before.byName[name], sameWords) {
			names = append(names, name)
		}
	}
	return names
}

// Excerpt is a config in which these connections mean what they mean in the whole.
func (t *Text) Excerpt(names []string) string {
	needed := map[*rawSection]bool{}
	for _, name := range append([]string{"%default"}, names...) {
		for _, section := range t.byName[name] {
			withAlso(section, t.byName, needed)
		}
	}
	var excerpt strings.Builder
	for _, section := range t.written {
		if section.isSetup || needed[section] {
			excerpt.WriteString(section.verbatim)
		}
	}
	return excerpt.String()
}
