package libreswan

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"pluto-supervisor/internal/watch"
)

// A Tree is a config or secrets file with all that it includes. Any goroutine may call it.
type Tree struct {
	Root string

	mu       sync.Mutex
	patterns []string
	// scanned is the stamp from before the files were last read for their includes.
	scanned string
}

// Stamp changes when any file of the tree does. It reads the files only then.
func (t *Tree) Stamp() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := watch.Stamp(t.files())
	if now == t.scanned {
		return now
	}
	t.scanned, t.patterns = now, nil
	t.scan(t.Root, map[string]bool{})
	return watch.Stamp(t.files())
}

// Paths lists the files and the patterns of their includes, as of the last Stamp.
func (t *Tree) Paths() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return append(t.files(), t.patterns...)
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
