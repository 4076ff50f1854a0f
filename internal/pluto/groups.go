package pluto

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/watch"
)

// GroupFiles has a digest of each policy group's file, by the group's name.
func (s Setup) GroupFiles() map[string]string {
	digests := map[string]string{}
	for _, path := range filesIn(s.Policies) {
		text, _ := bounded.Included.Read(path) // to pluto too, a file that is out of reach has no networks
		digests[filepath.Base(path)] = fmt.Sprintf("%x", sha256.Sum256(text))
	}
	return digests
}

func filesIn(dir string) (paths []string) {
	files, _ := os.ReadDir(dir) // one that is not there has none
	for _, file := range files {
		paths = append(paths, filepath.Join(dir, file.Name()))
	}
	return paths
}

// groupFiles are those files as a watcher sees them.
type groupFiles struct{ disk *disk }

func (g groupFiles) Stamp() string { return watch.Stamp(g.Paths()) }

func (g groupFiles) Paths() []string {
	g.disk.mu.Lock()
	defer g.disk.mu.Unlock()
	return filesIn(g.disk.policies)
}
