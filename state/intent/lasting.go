package intent

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/guard"
)

// This file stores what the config closes where it outlasts a reboot, so that the guards can stand before any link is up.
// The file has the ledger's format, and only a part of its entries. What clients have declared or asked for ends with the boot.
// Its last record is an empty one, which shows that no line is missing before it.

// lastingEpoch is the epoch of that file, which belongs to no boot.
const lastingEpoch = "lasting"

// A Lasting is the file in the state directory. Any goroutine may call Save, and the rest is for one at a time.
type Lasting struct {
	saving  sync.Mutex
	journal journal
	// text is what the file was last known to hold, and traffic what that says of each connection.
	text    []byte
	traffic map[string]guard.Traffic
	damage  error
}

// LastingIn names the file of a state directory.
func LastingIn(dir string) *Lasting {
	return &Lasting{journal: journal{path: filepath.Join(dir, "guards"), epoch: lastingEpoch}}
}

// HasLedger reports whether a supervisor has run in this epoch, and has not torn down. Its ledger then knows better than a Lasting.
func HasLedger(dir, epoch string) bool {
	text, _ := bounded.State.Read(ledgerPath(dir)) // one that can't be read knows nothing
	header, _, _ := bytes.Cut(text, []byte("\n"))
	return bytes.HasSuffix(header, []byte(" "+epoch))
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
	end, _ := f.journal.encode(record{}) // which has nothing that could fail
	if err == nil && !bytes.HasSuffix(text, end) {
		err = errors.New("its end is missing")
	}
	if err != nil {
		return records, fmt.Errorf("%s is damaged, so after a boot some traffic may be open until pluto has loaded its config: %w", f.journal.path, err)
	}
	f.text = text
	return records, nil
}

// Restore gives a ledger that knows of no connection, as after a boot, what the file has. It sets a damaged file aside.
func (f *Lasting) Restore(l *Ledger) {
	records, err := f.records()
	if err != nil {
		aside := f.journal.path + ".damaged"
		const remedy = "%w; it is set aside as %s and written anew, perhaps without what earlier edits had left closed: check the disk"
		f.damage = errors.Join(fmt.Errorf(remedy, err, aside), os.RemoveAll(aside), os.Rename(f.journal.path, aside))
	}
	f.noteTraffic(records)
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.entries)+len(l.closed) == 0 {
		for _, r := range records {
			l.commit(record{Put: r.Put, Closed: r.Closed})
		}
	}
}

// Damage is what Restore has found. A new file doesn't undo that, since packets may have left meanwhile.
func (f *Lasting) Damage() error { return f.damage }

func (f *Lasting) noteTraffic(records []record) {
	f.traffic = make(map[string]guard.Traffic, len(records))
	for _, r := range records {
		for _, e := range r.Put {
			f.traffic[e.Name] = e.Traffic
		}
	}
}

// Save writes the file, if that would change it.
func (f *Lasting) Save(l *Ledger) error {
	f.saving.Lock()
	defer f.saving.Unlock()
	records := l.lastingRecords(f.traffic)
	f.noteTraffic(records)
	text, err := f.journal.encodeAll(append(records, record{}))
	if err != nil || bytes.Equal(text, f.text) && !rundir.Missing(f.journal.path) {
		return err
	}
	if err := rundir.WriteLasting(f.journal.path, text); err != nil {
		return fmt.Errorf("the guards would not be back after a reboot until pluto has loaded its config: %w: make that directory writable, with room to spare", err)
	}
	f.text = text
	return nil
}

// lastingRecords has the connections that the next boot's pluto will route or start, or that are suspended. That goes by their sections, even if a client has
// since replaced or deleted them. Where such an entry doesn't have its section's traffic, the one that was stored before stands in.
func (l *Ledger) lastingRecords(before map[string]guard.Traffic) (records []record) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range l.sorted() {
		lasting := Entry{Name: e.Name, Origin: FromConfig, Serial: uint64(len(records) + 1), Auto: e.Auto, Traffic: e.Traffic}
		if e.Deleted || e.Origin != FromConfig {
			lasting.Auto = l.sections[whack.Section(e.Name)].Auto()
		}
		isUnlisted := !e.Traffic.Known() || e.Origin != FromConfig && len(e.Traffic.Selectors) == 0
		if isUnlisted || e.Origin == FromWhack || e.Elsewhere {
			lasting.Traffic = before[e.Name]
			if lasting.Traffic.Passthrough { // its section may have been edited since, and a gap in the wrong place would leak
				continue
			}
		}
		lasting.Suspended = e.Suspended && e.Origin != FromWhack && !e.Elsewhere
		if lasting.Suspended || lasting.isAutomatic() && lasting.Traffic.Known() {
			records = append(records, record{Put: []Entry{lasting}})
		}
	}
	return append(records, l.closedRecords()...)
}

// Remove is for a host that is no gateway any more.
func (f *Lasting) Remove() error {
	f.text = nil
	if err := os.Remove(f.journal.path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
