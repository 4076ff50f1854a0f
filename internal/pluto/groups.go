package pluto

import (
	"os"
	"path/filepath"

	"pluto-supervisor/internal/watch"
)

// GroupFiles has a stamp of each policy group's file, by the group's name.
func (s Setup) GroupFiles() map[string]string {
	files, _ := os.ReadDir(s.Policies) // to pluto too, a file that is out of reach has no networks
	stamps := map[string]string{}
	for _, file := range files {
		stamps[file.Name()] = watch.Stamp([]string{filepath.Join(s.Policies, file.Name())})
	}
	return stamps
}
