package libreswan

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// stamp changes when any of the files does, also when a symlink above it is swapped, as Kubernetes does for a Secret.
func stamp(paths []string) string {
	sum := sha256.New()
	for _, path := range paths {
		var st unix.Stat_t
		err := unix.Stat(path, &st)
		fmt.Fprintln(sum, path, err, st.Dev, st.Ino, st.Size, st.Mtim, st.Ctim)
	}
	return string(sum.Sum(nil))
}

// A Tree is a config or secrets file with all that it includes.
//
// It is polled: an inotify watch would miss mounts and swapped symlinks, and a user has only 128 instances,
// where a host may run hundreds of supervisors.
type Tree struct {
	Root string

	patterns []string
	last     string
}

// Stamp changes when any file of the tree does. It reads the files only then.
func (t *Tree) Stamp() string {
	if now := stamp(t.files()); now == t.last {
		return now
	}
	t.patterns = nil
	t.scan(t.Root, map[string]bool{})
	t.last = stamp(t.files())
	return t.last
}

func (t *Tree) files() []string {
	files := []string{t.Root}
	for _, pattern := range t.patterns {
		matches, _ := filepath.Glob(pattern)
		files = append(files, matches...)
	}
	return files
}

func (t *Tree) scan(path string, seen map[string]bool) {
	if info, err := os.Stat(path); seen[path] || err != nil || !info.Mode().IsRegular() {
		return
	}
	seen[path] = true
	text, _ := os.ReadFile(path)
	defer clear(text)
	for line := range strings.Lines(string(text)) {
		for _, pattern := range included(path, line) {
			if !slices.Contains(t.patterns, pattern) {
				t.patterns = append(t.patterns, pattern)
			}
			matches, _ := filepath.Glob(pattern)
			for _, match := range matches {
				t.scan(match, seen)
			}
		}
	}
}
