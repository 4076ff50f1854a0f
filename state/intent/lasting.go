package intent

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/state/guard"
)

// This file stores what the config closes where it outlasts a reboot, so that the guards can stand before any link is up.
// The file has the ledger's format, and only a part of its entries. What clients have declared or asked for ends with the boot.

// lastingEpoch is the epoch of that file, which belongs to no boot.
const lastingEpoch = "lasting"

// A Lasting is the file in the state directory. It is for one goroutine at a time.
type Lasting struct {
	journal journal
	// text is what the file was last known to hold.
	text []byte
}

// LastingIn names the file of a state directory.
func LastingIn(dir string) *Lasting {
	return &Lasting{journal: journal{path: filepath.Join(dir, "guards"), epoch: lastingEpoch}}
}

// Read gives what the guards follow until a pluto has listed its connections, and changes no file.
// With an error, that is as much as could be read.
func (f *Lasting) Read() ([]guard.Connection, error) {
	l := &Ledger{guardsChanged: wait.NewNudge()}
	l.empty()
	records, err := f.records()
	for _, r := range records {
		l.absorb(r)
	}
	return l.Guarded(), err
}

func (f *Lasting) records() ([]record, error) {
	text, err := bounded.State.Read(f.journal.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var records []record
	if err == nil {
		records, err = f.journal.parse(text)
	}
	// We write the file whole, so unlike the ledger's it has no excuse for ending early.
	if err == nil && (!bytes.HasPrefix(text, f.journal.header()) || !bytes.HasSuffix(text, []byte("\n"))) {
		err = errors.New("its beginning or its end is missing")
	}
	if err != nil {
		const remedy = "%s is damaged, so some traffic may have been open from the boot until pluto had loaded its config: %w; " +
			"it is written anew from that config, and lacks what earlier edits had left closed"
		return records, fmt.Errorf(remedy, f.journal.path, err)
	}
	f.text = text
	return records, nil
}

// Restore gives a ledger that knows of no connection, as after a boot, what the file has. An error reports damage.
func (f *Lasting) Restore(l *Ledger) error {
	records, err := f.records()
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.entries)+len(l.closed) == 0 {
		for _, r := range records {
			l.commit(record{Put: r.Put, Closed: r.Closed})
		}
	}
	return err
}

// Save writes the file, if that would change it.
func (f *Lasting) Save(l *Ledger) error {
	text, err := f.journal.encodeAll(l.lastingRecords())
	if err != nil || bytes.Equal(text, f.text) && !rundir.Missing(f.journal.path) {
		return err
	}
	if err := rundir.WriteLasting(f.journal.path, text); err != nil {
		return fmt.Errorf("the guards would not be back after a reboot until pluto has loaded its config: %w: make that directory writable, with room to spare", err)
	}
	f.text = text
	return nil
}

func (l *Ledger) lastingRecords() (records []record) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range l.sorted() {
		if e.Origin == FromConfig && e.isAutomatic() && e.Traffic.Known() {
			lasting := Entry{Name: e.Name, Origin: FromConfig, Serial: uint64(len(records) + 1), Auto: e.Auto, Traffic: e.Traffic}
			records = append(records, record{Put: []Entry{lasting}})
		}
	}
	return append(records, l.closedRecords()...)
}

// Remove is for a teardown.
func (f *Lasting) Remove() error {
	f.text = nil
	if err := os.Remove(f.journal.path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
