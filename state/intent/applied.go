package intent

import (
	"bytes"
	"crypto/sha256"
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/rundir"
)

// The file of the applied config is a header line with the SHA-256 of the rest, which is a libreswan.Config in gob.
// Unlike JSON, that keeps the bytes of names and texts that are not UTF-8.
const appliedHeader = "pluto-supervisor config 1 %x\n"

// Applied is the config in force, from which every pluto starts. It is stored beside the ledger, and once a pluto has been ready
// with it, in the state directory too. Any goroutine may call it.
type Applied struct {
	mu     sync.Mutex
	config *libreswan.Config
	// lastingDir is empty if there is none.
	dir, lastingDir string
	// stored and kept are the configs that the two files are known to have.
	stored, kept *libreswan.Config
	damage       error
}

func appliedPath(dir string) string { return filepath.Join(dir, "config") }

// OpenApplied loads the one whose main file is root. An error reports damage in dir; it works all the same.
func OpenApplied(dir, lastingDir, root string) (*Applied, error) {
	a := &Applied{dir: dir, lastingDir: lastingDir}
	var err error
	a.stored, err = readApplied(dir, root)
	if lastingDir != "" {
		a.kept, a.damage = readApplied(lastingDir, root)
	}
	if a.config = a.stored; a.config == nil {
		a.config = a.kept
	}
	return a, err
}

// readApplied returns nil if there is none, or one of another main file.
func readApplied(dir, root string) (*libreswan.Config, error) {
	text, err := bounded.State.Read(appliedPath(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil //nolint:nilnil // to have none is usual
	}
	config := &libreswan.Config{}
	if err == nil {
		header, body, _ := bytes.Cut(text, []byte("\n"))
		err = errors.New("it is damaged, or from a later release")
		if string(header)+"\n" == fmt.Sprintf(appliedHeader, sha256.Sum256(body)) {
			err = gob.NewDecoder(bytes.NewReader(body)).Decode(config)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("the applied config in %s can't be read, so this start had only the config's files to go by: %w", appliedPath(dir), err)
	}
	if config.Root != root {
		return nil, nil //nolint:nilnil // as above
	}
	return config, nil
}

func encodeApplied(config *libreswan.Config) []byte {
	var body bytes.Buffer
	_ = gob.NewEncoder(&body).Encode(config) // it has nothing that can't be encoded
	return append(fmt.Appendf(nil, appliedHeader, sha256.Sum256(body.Bytes())), body.Bytes()...)
}

// Config is nil until a pluto has been ready.
func (a *Applied) Config() *libreswan.Config {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.config
}

// Replace puts next in the place of before, and reports false if another has taken that meanwhile.
// If the file can't be written, the change lives on in memory and EnsureStored says so.
func (a *Applied) Replace(before, next *libreswan.Config) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.config != before {
		return false
	}
	a.config = next
	_ = a.store()
	return true
}

// EnsureStored writes the file anew if it is out of date, or if another process has removed it. It returns why it can't.
func (a *Applied) EnsureStored() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.store()
}

func isUpToDate(dir string, has, wanted *libreswan.Config) bool {
	return wanted == nil || has != nil && has.Digest() == wanted.Digest() && !rundir.Missing(appliedPath(dir))
}

func (a *Applied) store() error {
	if isUpToDate(a.dir, a.stored, a.config) {
		return nil
	}
	err := rundir.WriteFile(appliedPath(a.dir), encodeApplied(a.config), 0o600)
	if err == nil {
		a.stored = a.config
	}
	return err
}

// Keep writes it to the state directory, if it has that digest.
func (a *Applied) Keep(digest string) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.lastingDir == "" || isUpToDate(a.lastingDir, a.kept, a.config) || a.config.Digest() != digest {
		return nil
	}
	if err := rundir.WriteLasting(appliedPath(a.lastingDir), encodeApplied(a.config)); err != nil {
		return fmt.Errorf("after a reboot, a fault in the config's files would leave no pluto or an earlier config: %w: make that directory writable, with room to spare", err)
	}
	a.kept = a.config
	return nil
}

// Damage is what OpenApplied has found in the state directory.
func (a *Applied) Damage() error { return a.damage }

// Clear forgets it, for a teardown. What the state directory has stays.
func (a *Applied) Clear() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.config = nil
	return RemoveApplied(a.dir)
}

// RemoveApplied removes the one that is stored in a directory, if there is one.
func RemoveApplied(dir string) error {
	if err := os.Remove(appliedPath(dir)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
