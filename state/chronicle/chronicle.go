// Package chronicle stores what has happened to each connection, and where each stands.
//
// The file "history" has a header line, and then one event in JSON on each line. When it is full it becomes "history.older", in place of
// the last. The file "standings" is one JSON object. Neither is synced: to lose the last seconds with the power costs no traffic.
package chronicle

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
)

const (
	version = 1
	header  = "pluto-supervisor history 1\n"
	// fileLimit is about 15,000 events. mostUnsaved is for a disk that is full.
	fileLimit   = 2 << 20
	mostUnsaved = 15_000
	// standingsPause keeps a tunnel that fails every second from rewriting their file as often.
	standingsPause = 5 * time.Second
)

// A Standing is what the status knows of a connection beyond its present state.
type Standing struct {
	Up        bool      `json:"up"`
	UpChanged time.Time `json:"up_changed"`
	Failures  uint64    `json:"failures,omitempty"`
}

type standingsFile struct {
	Version   int                 `json:"version"`
	Standings map[string]Standing `json:"standings"`
}

// A Chronicle is the files in one directory. Any goroutine may call it.
type Chronicle struct {
	dir string

	mu        sync.Mutex
	unsaved   []status.Event
	standings map[string]Standing

	// files covers the files and the rest. It is taken before mu.
	files   sync.Mutex
	saved   map[string]Standing
	savedAt time.Time
}

// New touches no file.
func New(dir string) *Chronicle { return &Chronicle{dir: dir} }

func (c *Chronicle) path(name string) string { return filepath.Join(c.dir, name) }

// Load reads the standings that an earlier supervisor has stored.
func (c *Chronicle) Load() error {
	text, err := bounded.Evidence.Read(c.path("standings"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var file standingsFile
	if err == nil {
		err = json.Unmarshal(text, &file)
	}
	if err == nil && file.Version != version {
		err = fmt.Errorf("its format is version %d, and this release reads %d", file.Version, version)
	}
	if err != nil {
		return fmt.Errorf("reading %s: %w", c.path("standings"), err)
	}
	c.SetStandings(file.Standings)
	return nil
}

// Standings are by the connections' names in the status. The map must not be changed.
func (c *Chronicle) Standings() map[string]Standing {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.standings
}

// SetStandings replaces them all.
func (c *Chronicle) SetStandings(standings map[string]Standing) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.standings = standings
}

// Add waits for no file.
func (c *Chronicle) Add(event status.Event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unsaved = append(c.unsaved[max(0, len(c.unsaved)+1-mostUnsaved):], event)
}

// Save writes what is new. What it can't write waits for the next call. Only the last call is sure to write the standings.
func (c *Chronicle) Save(isLast bool) error {
	c.files.Lock()
	defer c.files.Unlock()
	c.mu.Lock()
	events, standings := c.unsaved, c.standings
	c.unsaved = nil
	c.mu.Unlock()

	err := c.append(events)
	if err != nil {
		c.mu.Lock()
		c.unsaved = append(events, c.unsaved...)
		c.mu.Unlock()
	}
	if !isLast && time.Since(c.savedAt) < standingsPause || maps.Equal(standings, c.saved) {
		return err
	}
	text, standingsErr := json.Marshal(standingsFile{version, standings})
	if standingsErr == nil {
		standingsErr = rundir.WriteFile(c.path("standings"), text, 0o600)
	}
	if c.savedAt = time.Now(); standingsErr == nil {
		c.saved = standings
	}
	return errors.Join(err, standingsErr)
}

// append adds all events to the file, or none.
func (c *Chronicle) append(events []status.Event) error {
	if len(events) == 0 {
		return nil
	}
	if err := os.MkdirAll(c.dir, 0o700); err != nil {
		return err
	}
	var size int64
	if info, err := os.Stat(c.path("history")); err == nil {
		size = info.Size()
	}
	if size >= fileLimit {
		if err := os.Rename(c.path("history"), c.path("history.older")); err != nil {
			return err
		}
		size = 0
	}
	// A line that was cut short with the power must not take the next one along.
	text := bytes.NewBufferString("\n")
	if size == 0 {
		text = bytes.NewBufferString(header)
	}
	for _, event := range events {
		_ = json.NewEncoder(text).Encode(event) // it has nothing that can't be encoded
	}
	file, err := bounded.Open(c.path("history"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	if _, err = file.Write(text.Bytes()); err != nil {
		err = errors.Join(err, file.Truncate(size))
	}
	return errors.Join(err, file.Close())
}

// Events lists those that are wanted, oldest first. It passes over lines that are damaged.
func (c *Chronicle) Events(wanted func(status.Event) bool) ([]status.Event, error) {
	c.files.Lock()
	defer c.files.Unlock()
	events := []status.Event{}
	for _, name := range []string{"history.older", "history"} {
		text, err := bounded.Evidence.Read(c.path(name))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for line := range bytes.Lines(text) {
			var event status.Event
			if json.Unmarshal(line, &event) == nil && event.Kind != "" && wanted(event) {
				events = append(events, event)
			}
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return append(events, slices.DeleteFunc(slices.Clone(c.unsaved), func(event status.Event) bool { return !wanted(event) })...), nil
}
