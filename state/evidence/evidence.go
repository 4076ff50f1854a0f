// Package evidence stores what a bug report needs and would otherwise end with the supervisor: the recoveries, and the end of the log.
package evidence

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

const (
	recoveriesVersion = 1
	// logLimit is the size from which the log's file becomes the older of the two.
	logLimit = 128 << 10
)

type recoveriesFile struct {
	Version    int               `json:"version"`
	Recoveries []status.Recovery `json:"recoveries"`
}

// A Store is the evidence in one run directory. Any goroutine may call it.
type Store struct {
	dir string

	mu sync.Mutex
	// unsaved is the log since the last Save.
	unsaved []byte

	// saving covers the files, and saved, which is what was last written of the recoveries.
	saving sync.Mutex
	saved  []status.Recovery
}

// In touches no file.
func In(dir rundir.Dir) *Store { return &Store{dir: dir.State()} }

func (s *Store) path(name string) string { return filepath.Join(s.dir, name) }

// Write takes whole lines of the log. It waits for no file.
func (s *Store) Write(lines []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unsaved = append(s.unsaved, lines...)
	if len(s.unsaved) > 2*logLimit {
		_, s.unsaved, _ = bytes.Cut(s.unsaved[len(s.unsaved)-logLimit:], []byte("\n"))
	}
	return len(lines), nil
}

// Save is for the owner of the run directory. What can't be written of the log is lost.
func (s *Store) Save(recoveries []status.Recovery) error {
	s.saving.Lock()
	defer s.saving.Unlock()
	return errors.Join(s.saveRecoveries(recoveries), s.saveLog())
}

func (s *Store) saveRecoveries(recoveries []status.Recovery) error {
	if slices.Equal(recoveries, s.saved) {
		return nil
	}
	text, err := json.Marshal(recoveriesFile{recoveriesVersion, recoveries})
	if err == nil {
		err = rundir.WriteFile(s.path("recoveries"), text, 0o600)
	}
	if err == nil {
		s.saved = recoveries
	}
	return err
}

func (s *Store) saveLog() error {
	s.mu.Lock()
	lines := s.unsaved
	s.unsaved = nil
	s.mu.Unlock()
	if len(lines) == 0 {
		return nil
	}
	if info, err := os.Stat(s.path("log")); err == nil && info.Size() >= logLimit {
		if err := os.Rename(s.path("log"), s.path("log.older")); err != nil {
			return err
		}
	}
	file, err := bounded.Open(s.path("log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(whack.WithoutSecrets(string(lines)))
	return errors.Join(err, file.Close())
}

// Recoveries returns those that are stored.
func (s *Store) Recoveries() ([]status.Recovery, error) {
	text, err := bounded.Evidence.Read(s.path("recoveries"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var file recoveriesFile
	if err == nil {
		err = json.Unmarshal(text, &file)
	}
	if err == nil && file.Version != recoveriesVersion {
		err = fmt.Errorf("its format is version %d, and this release reads %d", file.Version, recoveriesVersion)
	}
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", s.path("recoveries"), err)
	}
	return file.Recoveries, nil
}

// Log returns what is stored of it.
func (s *Store) Log() (string, error) {
	older, _ := bounded.Evidence.Read(s.path("log.older")) // there is one only after a while
	newer, err := bounded.Evidence.Read(s.path("log"))
	return string(older) + string(newer), err
}
