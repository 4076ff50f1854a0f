package libreswan

import (
	"cmp"
	"slices"
	"sync"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/watch"
)

// A Tree is a config or secrets file on the disk, with all that it includes. Any goroutine may call it.
type Tree struct {
	// Root is the main file's path.
	Root string

	mu    sync.Mutex
	rules rules
	last  scan
	// scanned is the stamp from before the files were last read.
	scanned string
}

// rules say how a tree is read.
type rules struct {
	// areSecrets is set for files whose text must not be kept.
	areSecrets    bool
	expandsBraces bool
	// workDir is where a relative pattern in a config starts.
	workDir string
	// The file at replacement, if there is one, is read in place of the one at replaced, which need not exist.
	replaced, replacement string
}

// ConfigTree is a config's. Its root must be absolute.
func ConfigTree(root string) *Tree { return &Tree{Root: root, rules: rules{workDir: rundir.Default}} }

// SecretsTree is that of a secrets file.
func SecretsTree(root string) *Tree { return &Tree{Root: root, rules: rules{areSecrets: true}} }

// Replacing returns the tree that there would be if the file at replacement were moved to an absolute path.
func (t *Tree) Replacing(path, replacement string) *Tree {
	t.mu.Lock()
	defer t.mu.Unlock()
	other := &Tree{Root: t.Root, rules: t.rules}
	other.rules.replaced, other.rules.replacement = path, replacement
	return other
}

// Config is what the files of a config's tree have in them now. It is the same value until they change, and fails as Check does.
// Pluto's addconn runs in pluto's dumpdir, so that is where a relative pattern starts.
func (t *Tree) Config(quirks Quirks, args Args) (*Config, error) {
	t.setRules(func(r *rules) { r.expandsBraces = quirks.ExpandsBraces })
	now := t.current()
	if now.refusal == nil {
		dumpDir := cmp.Or(now.config.Text().Setup.values()["dumpdir"], args.Value(optDumpDir, rundir.Default))
		t.setRules(func(r *rules) { r.workDir = dumpDir })
		now = t.current()
	}
	if now.refusal != nil {
		return nil, now.refusal
	}
	return now.config, nil
}

func (t *Tree) setRules(change func(*rules)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	before := t.rules
	if change(&t.rules); t.rules != before {
		t.scanned = ""
	}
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
	t.scanned, t.last = now, newScan(t.Root, t.rules)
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

// Has reports whether the file at an absolute path is in the tree, under that name or another.
func (t *Tree) Has(path string) bool {
	for file := range t.Contents() {
		if file == path || proc.SameFile(file, path) {
			return true
		}
	}
	return false
}

func (t *Tree) files() []string {
	files := []string{t.Root}
	for _, pattern := range t.last.patterns {
		files = append(files, matching(pattern)...)
	}
	return files
}
