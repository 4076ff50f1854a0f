package libreswan

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/watch"
)

// A Tree is a config or secrets file with all that it includes. Any goroutine may call it.
type Tree struct {
	Root string

	mu   sync.Mutex
	last scan
	// scanned is the stamp from before the files were last read.
	scanned string
}

// Content is how much a file has in it.
type Content int

// The kinds of content. The zero value is for a file that is not in the tree, or could not be read.
const (
	// Blank is nothing but white space, or the zeros that a file system leaves of a write that a power cut has interrupted.
	Blank Content = iota + 1
	OnlyComments
	Filled
)

// Stamp changes when any file of the tree does. It reads the files only then.
func (t *Tree) Stamp() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := watch.Stamp(t.files())
	if now == t.scanned {
		return now
	}
	t.scanned, t.last = now, scan{contents: map[string]Content{}, followed: map[string]bool{}}
	t.last.refusal = t.last.read(t.Root)
	return watch.Stamp(t.files())
}

// Check fails if the files are past their limits, or if one of them would make Libreswan wait or read for ever.
func (t *Tree) Check() error { return t.current().refusal }

// Contents has each file as it is now. The caller must not change it.
func (t *Tree) Contents() map[string]Content { return t.current().contents }

// Garbled gives, for each file that has any, the first line with text that pluto's reader of secrets passes over without a word.
func (t *Tree) Garbled() []string { return t.current().garbled }

func (t *Tree) current() scan {
	t.Stamp() // which reads the files
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.last
}

// Paths lists the files and the patterns of their includes, as of the last Stamp.
func (t *Tree) Paths() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return append(t.files(), t.last.patterns...)
}

// Files lists the files as they are now, each once.
func (t *Tree) Files() []string {
	t.Stamp() // which finds the includes
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Compact(slices.Sorted(slices.Values(t.files())))
}

func (t *Tree) files() []string {
	files := []string{t.Root}
	for _, pattern := range t.last.patterns {
		files = append(files, matching(pattern)...)
	}
	return files
}

// matching passes over hidden files, such as an editor's copies. The wildcards of the C library do that, and Go's don't.
func matching(pattern string) []string {
	matches, _ := filepath.Glob(pattern)
	return slices.DeleteFunc(matches, func(match string) bool { return isHidden(match) && !isHidden(pattern) })
}

func isHidden(path string) bool { return strings.HasPrefix(filepath.Base(path), ".") }

// A scan is one reading of a tree. It ends at its first refusal.
type scan struct {
	contents map[string]Content
	// patterns are those of the includes in their order, and followed is the same as a set.
	patterns []string
	followed map[string]bool
	garbled  []string
	bytes    int64
	lines    int
	refusal  error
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
	// Libreswan gets past these at once, and it is for Libreswan to say whether they are a mistake.
	if info, err := os.Stat(path); err != nil || info.Mode()&(fs.ModeDir|fs.ModeSocket) != 0 {
		return nil
	}
	text, err := bounded.Included.Read(path)
	defer clear(text)
	if _, refused := errors.AsType[*bounded.Refusal](err); refused {
		return err
	}
	if err != nil {
		return nil
	}
	if err := s.count(path, text); err != nil {
		return err
	}
	s.contents[path] = contentOf(text)
	if number := garbledLine(text); number > 0 {
		s.garbled = append(s.garbled, fmt.Sprintf("%s:%d", path, number))
	}
	for line := range bytes.Lines(text) {
		for _, pattern := range included(path, string(line)) {
			if err := s.follow(pattern); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *scan) follow(pattern string) error {
	if s.followed[pattern] {
		return nil
	}
	s.followed[pattern] = true
	s.patterns = append(s.patterns, pattern)
	matches := slices.DeleteFunc(matching(pattern), s.hasSeen)
	if len(s.contents)+len(matches) > bounded.MostFiles {
		return pastTheLimit(pattern, fmt.Sprint(bounded.MostFiles, " files"))
	}
	for _, match := range matches {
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
