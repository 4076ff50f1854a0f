package libreswan

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/proc"
)

// This file reads a tree from the disk.

// A scan is one reading of a tree. It ends at its first refusal.
type scan struct {
	rules
	// config has no text if the files are secrets.
	config   *Config
	contents map[string]Content
	// patterns are those of the includes, in their order.
	patterns []string
	garbled  []string
	bytes    int64
	lines    int
	refusal  error
}

func newScan(root string, r rules) scan {
	config := &Config{Root: root, Files: map[string]File{}, Includes: map[string]Include{}, ExpandsBraces: r.expandsBraces}
	return scan{rules: r, config: config, contents: map[string]Content{}}
}

func (s *scan) hasSeen(path string) bool {
	_, seen := s.contents[path]
	return seen
}

func (s *scan) read(path string) error {
	if s.hasSeen(path) {
		return nil
	}
	s.contents[path] = 0
	source := path
	if s.replacement != "" && (path == s.replaced || proc.SameFile(path, s.replaced)) {
		source = s.replacement
	}
	// Libreswan gets past these at once, and it is for Libreswan to say whether they are a mistake.
	if info, err := os.Stat(source); err == nil && info.Mode()&(fs.ModeDir|fs.ModeSocket) != 0 {
		s.config.Files[path] = File{IsDir: true}
		return nil
	}
	text, err := bounded.Included.Read(source)
	defer clear(text)
	if _, refused := errors.AsType[*bounded.Refusal](err); refused {
		return err
	}
	if err != nil {
		s.config.Files[path] = File{Error: err.Error()}
		return nil
	}
	if err := s.count(path, text); err != nil {
		return err
	}
	s.contents[path] = contentOf(text)
	if number := garbledLine(text); number > 0 {
		s.garbled = append(s.garbled, fmt.Sprintf("%s:%d", path, number))
	}
	if !s.areSecrets {
		s.config.Files[path] = File{Text: string(text)}
	}
	for line := range bytes.Lines(text) {
		if err := s.follow(path, string(line)); err != nil {
			return err
		}
	}
	return nil
}

// patternOf gives the pattern of an include line in the file at path: the key that it has among the includes, and its absolute form.
func (s *scan) patternOf(path, line string) (key, pattern string, found bool) {
	if !s.areSecrets {
		begin, end, found := configPatternIn(line, s.expandsBraces)
		if !found {
			return "", "", false
		}
		return line[begin:end], absolutePattern(line[begin:end], s.workDir), true
	}
	begin, end, found := patternIn(line, secretsInclude)
	if !found {
		return "", "", false
	}
	dir, _ := filepath.Abs(filepath.Dir(path)) // without a working directory, a relative file could not have been read
	pattern = absolutePattern(line[begin:end], dir)
	return pattern, pattern, true
}

// follow reads the files that a line includes, if it does.
func (s *scan) follow(path, line string) error {
	key, pattern, found := s.patternOf(path, line)
	if _, followed := s.config.Includes[key]; !found || followed {
		return nil
	}
	plain := []string{pattern}
	if s.expandsBraces {
		plain = alternatives(pattern)
	}
	include := Include{Pattern: pattern, Dir: searchedDir(pattern)}
	for _, pattern := range plain {
		matches := matching(pattern)
		if s.replacement != "" && fits(pattern, s.replaced) && !slices.Contains(matches, s.replaced) {
			matches = append(matches, s.replaced)
			slices.Sort(matches)
		}
		include.Paths = append(include.Paths, matches...)
	}
	s.config.Includes[key], s.patterns = include, append(s.patterns, plain...)

	unread := slices.DeleteFunc(slices.Clone(include.Paths), s.hasSeen)
	if len(s.contents)+len(unread) > bounded.MostFiles {
		return pastTheLimit(pattern, fmt.Sprint(bounded.MostFiles, " files"))
	}
	for _, match := range unread {
		if err := s.read(match); err != nil {
			return err
		}
	}
	return nil
}

// count adds a file to the totals, and fails if one of them passes its limit.
func (s *scan) count(path string, text []byte) error {
	s.bytes += int64(len(text))
	s.lines += bytes.Count(text, []byte("\n"))
	if s.bytes > bounded.Included.Bytes {
		return pastTheLimit(path, bounded.Included.String())
	}
	if s.lines > bounded.MostLines {
		return pastTheLimit(path, fmt.Sprint(bounded.MostLines, " lines"))
	}
	return nil
}

func pastTheLimit(path, limit string) error {
	return &bounded.Refusal{
		Path: path, Reason: "takes the main file and all that it includes past the limit of " + limit,
		Remedy: "shorten the files, or narrow the include lines",
	}
}

const byteOrderMark = "\ufeff"

// nothing has the characters that are no content. Some editors save an empty file as a byte order mark.
const nothing = " \t\r\n\x00" + byteOrderMark

// garbledLine is zero if there is none. For pluto a line ends at a zero byte, and a comment doesn't end at a carriage return.
// It takes a byte order mark for a part of the first word.
func garbledLine(text []byte) (number int) {
	if bytes.HasPrefix(text, []byte(byteOrderMark)) && contentOf(text) == Filled {
		return 1
	}
	for line := range bytes.Lines(text) {
		number++
		_, afterZero, _ := bytes.Cut(line, []byte{0})
		_, afterReturn, _ := bytes.Cut(line, []byte("\r"))
		isComment := bytes.HasPrefix(bytes.TrimLeft(line, " \t"), []byte("#"))
		if contentOf(afterZero) == Filled || isComment && len(bytes.Trim(afterReturn, nothing)) > 0 {
			return number
		}
	}
	return 0
}

func contentOf(text []byte) Content {
	content := Blank
	for line := range bytes.Lines(text) {
		switch line = bytes.TrimLeft(line, nothing); {
		case len(line) == 0:
		case line[0] == '#':
			content = OnlyComments
		default:
			return Filled
		}
	}
	return content
}
