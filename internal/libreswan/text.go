package libreswan

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// This file tells which sections of a config have been edited. It never says what a section means: Libreswan alone decides whether
// the files are valid, which sections load, and what pluto gets for each.
//
// What Libreswan makes of a section can't be compared instead. Addconn's requests have uninitialised padding, and up to 5.2 whatever
// %defaultroute and a host name stand for at that moment. And readwriteconf leaves out the values of many keywords.

// A Text is what a config's files say.
type Text struct {
	// Stamp is that of the files from before they were read.
	Stamp string
	Setup Settings
	// Sections has each connection's settings, and Places the file and line at which it begins.
	Sections map[string]Settings
	Places   map[string]string
	// Blank lists the files that have nothing in them, not even a comment.
	Blank []string
	// Windows lists the files whose lines end in a carriage return.
	Windows []string
	// Repeats has the place of the second section, for each name that has several.
	Repeats map[string]string
}

// Of gives the settings of a connection that Libreswan has found. If we have not, any change to the files counts as an edit of it.
func (t *Text) Of(name string) Settings {
	if settings, found := t.Sections[name]; found {
		return settings
	}
	return Settings(fmt.Sprintf("files=%x\n", t.Stamp))
}

// HasSameAutos reports whether both have the same connections, each with the same auto=.
func (t *Text) HasSameAutos(other *Text) bool {
	return maps.EqualFunc(t.Sections, other.Sections, func(a, b Settings) bool { return a == b || a.values()["auto"] == b.values()["auto"] })
}

// A rawSection is one section as it is written.
type rawSection struct {
	name, place string
	lines       []setting
}

type setting struct{ key, value string }

type textReader struct {
	setup          rawSection
	conns          []*rawSection
	blank, windows []string
	seen           map[string]bool
}

// ReadText reads a config with all that it includes. A file that can't be read adds nothing.
func ReadText(tree *Tree) *Text {
	text := &Text{Stamp: tree.Stamp(), Sections: map[string]Settings{}, Places: map[string]string{}, Repeats: map[string]string{}}
	r := textReader{seen: map[string]bool{}}
	r.read(tree.Root)
	text.Setup, text.Blank, text.Windows = settingsOf(r.setup.lines), r.blank, r.windows

	byName := map[string][]*rawSection{}
	for _, section := range r.conns {
		byName[section.name] = append(byName[section.name], section)
	}
	var defaults []setting
	for _, section := range byName["%default"] {
		defaults = append(defaults, withAlso(section, byName, map[*rawSection]bool{})...)
	}
	for _, section := range r.conns {
		if section.name != "%default" {
			text.Sections[section.name] += settingsOf(withDefaults(withAlso(section, byName, map[*rawSection]bool{}), defaults))
			text.Places[section.name] = byName[section.name][0].place
			if same := byName[section.name]; len(same) > 1 {
				text.Repeats[section.name] = same[1].place
			}
		}
	}
	return text
}

var (
	connLine  = regexp.MustCompile(`^conn[ \t]+(.*)`)
	setupLine = regexp.MustCompile(`^config[ \t]+setup`)
	// As in Libreswan, the longest way to read a value wins, and only a # after that begins a comment.
	valuePattern = longest(`^(?:"[^"]*"|\{[^"]*\}|[^" \t]+|[^{} \t]+)`)
)

func longest(pattern string) *regexp.Regexp {
	compiled := regexp.MustCompile(pattern)
	compiled.Longest()
	return compiled
}

func (r *textReader) read(path string) {
	if info, err := os.Stat(path); r.seen[path] || err != nil || !info.Mode().IsRegular() {
		return
	}
	r.seen[path] = true
	content, _ := os.ReadFile(path)
	if strings.TrimSpace(string(content)) == "" {
		r.blank = append(r.blank, path)
	}
	if strings.Contains(string(content), "\r\n") {
		r.windows = append(r.windows, path)
	}
	section := &rawSection{}
	for i, line := range strings.Split(string(content), "\n") {
		line = strings.TrimRight(line, " \t\r")
		indented := strings.TrimLeft(line, " \t")
		switch {
		case indented == "" || indented[0] == '#':
		case indented != line:
			section.add(indented)
		case setupLine.MatchString(line):
			section = &r.setup
		case connLine.MatchString(line):
			section = &rawSection{name: valueOf(connLine.FindStringSubmatch(line)[1]), place: fmt.Sprintf("%s:%d", path, i+1)}
			r.conns = append(r.conns, section)
		default:
			r.include(path, line)
		}
	}
}

func (r *textReader) include(path, line string) {
	for _, pattern := range included(path, line) {
		matches, _ := filepath.Glob(pattern)
		for _, match := range matches {
			r.read(match)
		}
	}
}

func (s *rawSection) add(line string) {
	key, value, _ := strings.Cut(line, "=")
	key = strings.ToLower(strings.TrimRight(key, " \t"))
	if isComment := strings.HasPrefix(key, "x-") || strings.HasPrefix(key, "x_"); !isComment {
		s.lines = append(s.lines, setting{key, valueOf(value)})
	}
}

// valueOf takes off the quotes and the comment. Whatever else follows the value is left as it is.
func valueOf(text string) string {
	text = strings.TrimLeft(text, " \t")
	value := text
	if strings.ContainsAny(text, " \t\"{") {
		value = valuePattern.FindString(text)
	}
	if rest := strings.TrimLeft(text[len(value):], " \t"); rest != "" && rest[0] != '#' {
		return text
	}
	if len(value) >= 2 && value[0] == '"' && value[len(value)-1] == '"' {
		return value[1 : len(value)-1]
	}
	return value
}

func isSeparator(r rune) bool { return strings.ContainsRune(" \t,{}", r) }

// withAlso gives a section's lines, with those of the sections that it names in place of each also=.
func withAlso(section *rawSection, byName map[string][]*rawSection, seen map[*rawSection]bool) (lines []setting) {
	if seen[section] {
		return nil
	}
	seen[section] = true
	for _, line := range section.lines {
		if line.key != "also" {
			lines = append(lines, line)
			continue
		}
		for name := range strings.FieldsFuncSeq(line.value, isSeparator) {
			if byName[name] == nil {
				lines = append(lines, setting{"also", name})
			}
			for _, other := range byName[name] {
				lines = append(lines, withAlso(other, byName, seen)...)
			}
		}
	}
	return lines
}

// withDefaults adds the lines of "conn %default" that a section doesn't override. Libreswan appends to those that are lists.
func withDefaults(own, defaults []setting) (lines []setting) {
	for _, line := range defaults {
		isList := strings.HasSuffix(line.key, "subnets") || line.key == "connalias"
		if isList || !slices.ContainsFunc(own, func(other setting) bool { return other.key == line.key && other.value != "" }) {
			lines = append(lines, line)
		}
	}
	return append(lines, own...)
}

// settingsOf keeps the order of lines that have the same key, since that decides which of them counts.
func settingsOf(lines []setting) Settings {
	slices.SortStableFunc(lines, func(a, b setting) int { return cmp.Compare(a.key, b.key) })
	var text strings.Builder
	for _, line := range lines {
		if strings.HasSuffix(line.key, "subnets") {
			line.value = strings.Join(strings.FieldsFunc(line.value, isSeparator), ",")
		}
		text.WriteString(line.key + "=" + line.value + "\n")
	}
	return Settings(text.String())
}
