package libreswan

import (
	"cmp"
	"fmt"
	"maps"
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
	Setup Settings
	// SetupLines is a config that has "config setup" word for word, and nothing else.
	SetupLines string
	// Sections has each connection's settings, and Places the file and line at which it begins.
	Sections map[string]Settings
	Places   map[string]string
	// Blank lists the files that have nothing in them, not even a comment.
	Blank []string
	// Oddities say what Libreswan may trip over that no editor shows, each with its remedy.
	Oddities []string
	// Repeats has the place of the second section, for each name that has several which differ.
	Repeats map[string]string

	// tooDeep has the places of the include lines that Libreswan doesn't follow.
	tooDeep []string
	digest  string
}

// Of gives the settings of a connection that Libreswan has found. If we have not, any change to the files counts as an edit of it.
func (t *Text) Of(name string) Settings {
	if settings, found := t.Sections[name]; found {
		return settings
	}
	return Settings(fmt.Sprintf("files=%s\n", t.digest))
}

// HasSameAutos reports whether both have the same connections, each with the same auto=.
func (t *Text) HasSameAutos(other *Text) bool {
	return maps.EqualFunc(t.Sections, other.Sections, func(a, b Settings) bool { return a == b || a.values()["auto"] == b.values()["auto"] })
}

// A rawSection is one section as it is written.
type rawSection struct {
	name, place string
	lines       []setting
	isSetup     bool
}

type setting struct{ key, value string }

type textReader struct {
	config          *Config
	sections        []*rawSection
	setupLines      strings.Builder
	blank, oddities []string
	tooDeep         []string
	// reads counts how often each file has been read.
	reads map[string]int
}

func readText(config *Config) *Text {
	text := &Text{Sections: map[string]Settings{}, Places: map[string]string{}, Repeats: map[string]string{}, digest: config.digest}
	r := textReader{config: config, reads: map[string]int{}}
	r.read(config.Root, 1)
	var setup []setting
	byName := make(map[string][]*rawSection, len(r.sections))
	for _, section := range r.sections {
		switch same := byName[section.name]; {
		case section.isSetup:
			setup = append(setup, section.lines...)
		case len(same) == 1 && slices.Equal(same[0].lines, section.lines):
			// A file that two include lines match is read twice. Whichever copy Libreswan takes, the connection is the same.
		default:
			byName[section.name] = append(same, section)
		}
	}
	text.Setup, text.Blank, text.Oddities = settingsOf(setup), r.blank, r.oddities
	text.SetupLines, text.tooDeep = r.setupLines.String(), r.tooDeep
	var defaults []setting
	for _, section := range byName["%default"] {
		defaults = append(defaults, withAlso(section, byName, map[*rawSection]bool{})...)
	}
	for name, same := range byName {
		if name == "%default" {
			continue
		}
		for _, section := range same {
			text.Sections[name] += settingsOf(withDefaults(withAlso(section, byName, map[*rawSection]bool{}), defaults))
		}
		text.Places[name] = same[0].place
		if len(same) > 1 {
			text.Repeats[name] = same[1].place
		}
	}
	for _, earlier := range config.Earlier {
		text.takeBack(earlier)
	}
	return text
}

func (t *Text) takeBack(earlier Earlier) {
	before := earlier.Config.Text()
	for _, name := range earlier.Sections {
		delete(t.Sections, name)
		if settings, was := before.Sections[name]; was {
			t.Sections[name], t.Places[name] = settings, before.Places[name]
		}
	}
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

func (r *textReader) read(path string, depth int) {
	// Libreswan reads a file as often as it is included. Twice is enough to show where its sections repeat, and keeps a loop short.
	const mostReads = 2
	if r.reads[path]++; r.reads[path] > mostReads {
		return
	}
	file := r.config.Files[path]
	switch {
	case file.IsDir:
		r.oddities = append(r.oddities, path+" is a directory: move it away, or narrow the include line")
	case file.Error != "":
		r.oddities = append(r.oddities, file.Error+": make that file readable")
	case strings.Trim(file.Text, nothing) == "":
		r.blank = append(r.blank, path)
	}
	if strings.Contains(file.Text, "\r\n") {
		r.oddities = append(r.oddities, path+" has Windows line ends, which Libreswan may not be able to read: save it with Unix ones")
	}
	if strings.HasPrefix(file.Text, byteOrderMark) {
		r.oddities = append(r.oddities, path+" begins with a byte order mark, which Libreswan can't read: save it without one")
	}
	r.divide(path, file.Text, depth)
}

func (r *textReader) divide(path, content string, depth int) {
	var section *rawSection
	number := 0
	for whole := range strings.Lines(content) {
		line := strings.TrimRight(whole, " \t\r\n")
		indented := strings.TrimLeft(line, " \t")
		number++
		switch {
		case indented == "" || indented[0] == '#':
		case indented == line:
			place := fmt.Sprintf("%s:%d", path, number)
			section = r.begin(line, place)
			r.include(whole, place, depth)
		case section != nil:
			section.add(indented)
		}
		if section != nil && section.isSetup {
			r.setupLines.WriteString(strings.TrimSuffix(whole, "\n") + "\n")
		}
	}
}

// begin takes a line that is not indented, and returns the section that it begins, if it does.
func (r *textReader) begin(line, place string) *rawSection {
	section := &rawSection{place: place, isSetup: setupLine.MatchString(line)}
	if conn := connLine.FindStringSubmatch(line); conn != nil {
		section.name = valueOf(conn[1])
		if strings.HasPrefix(conn[1], "{") && strings.HasSuffix(section.name, "}") { // to Libreswan these are quotes too
			section.name = section.name[1 : len(section.name)-1]
		}
	} else if !section.isSetup {
		return nil
	}
	r.sections = append(r.sections, section)
	return section
}

// deepest is how many files Libreswan has open at most, the main one among them.
const deepest = 10

func (r *textReader) include(line, place string, depth int) {
	begin, end, found := configPatternIn(line, r.config.ExpandsBraces)
	if !found {
		return
	}
	for _, path := range r.config.Includes[line[begin:end]].Paths {
		if depth == deepest {
			r.tooDeep = append(r.tooDeep, place)
			return
		}
		r.read(path, depth+1)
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
