package kernel

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"time"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/jsontext"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// This file stores the snapshot.

const snapshotVersion = 1

type (
	snapshotFile struct {
		Version   int             `json:"version"`
		Epoch     string          `json:"epoch"`
		Selectors []selectorEntry `json:"sites"`
		Kept      []keptEntry     `json:"kept"`
		Listed    []xfrm.SAID     `json:"listed"`
		Foreign   []xfrm.SAID     `json:"foreign"`
		Queueing  bool            `json:"queueing,omitempty"`
	}
	selectorEntry struct {
		Key      xfrm.Key    `json:"key"`
		Name     string      `json:"name"`
		SAs      []xfrm.SAID `json:"sas,omitempty"`
		Guarded  bool        `json:"guarded,omitempty"`
		Untagged bool        `json:"untagged,omitempty"`
		Expires  uint64      `json:"expires,omitempty"`
		Terms    termsEntry  `json:"terms,omitzero"`
	}
	termsEntry struct {
		ID       string `json:"id,omitempty"`
		User     string `json:"user,omitempty"`
		Lifetime uint64 `json:"lifetime,omitempty"`
	}
	keptEntry struct {
		Tag         Tag            `json:"tag"`
		Name        string         `json:"name,omitempty"`
		Adopted     adoptedObjects `json:"presumed,omitzero"`
		Discarded   bool           `json:"discarded,omitempty"`
		UpSinceDown bool           `json:"up_since_down,omitempty"`
		Ends        time.Time      `json:"ends,omitzero"`
		Terms       termsEntry     `json:"terms,omitzero"`
	}
)

func (t Terms) entry() termsEntry {
	return termsEntry{jsontext.Escape(t.Peer.ID), jsontext.Escape(t.Peer.User), t.Lifetime}
}

func (e termsEntry) terms() Terms {
	return Terms{whack.Identity{ID: jsontext.Unescape(e.ID), User: jsontext.Unescape(e.User)}, e.Lifetime}
}

// LoadSnapshot always returns a snapshot, which is empty if the file is missing, of another epoch or unreadable.
func LoadSnapshot(path, epoch string) (*Snapshot, error) {
	s := NewSnapshot()
	text, err := bounded.State.Read(path)
	if errors.Is(err, fs.ErrNotExist) {
		return s, nil
	}
	var file snapshotFile
	if err == nil {
		err = json.Unmarshal(text, &file)
	}
	if err == nil && file.Version != snapshotVersion {
		err = fmt.Errorf("its format is version %d, and this release reads %d", file.Version, snapshotVersion)
	}
	if err != nil {
		return s, fmt.Errorf("the snapshot %s is unusable, so the guards in the kernel say what is pluto's: %w", path, err)
	}
	if file.Epoch != epoch {
		return s, nil
	}
	s.Queueing = file.Queueing
	for _, e := range file.Selectors {
		if e.Key.Src.IsValid() && e.Key.Dst.IsValid() {
			s.Selectors[e.Key] = SelectorRecord{Name: jsontext.Unescape(e.Name), SAs: e.SAs, Guarded: e.Guarded, MayBeOrphan: e.Untagged, Expires: e.Expires, Terms: e.Terms.terms()}
		}
	}
	for _, e := range file.Kept {
		s.Kept[e.Tag] = &KeptRecord{Name: jsontext.Unescape(e.Name), Adopted: e.Adopted, Discarded: e.Discarded, UpSinceDown: e.UpSinceDown, Ends: e.Ends, Terms: e.Terms.terms()}
	}
	for _, id := range file.Listed {
		s.Listed[id] = true
	}
	for _, id := range file.Foreign {
		s.Foreign[id] = true
	}
	return s, nil
}

// Save writes the file, if that would change it.
func (s *Snapshot) Save(path, epoch string) error {
	file := snapshotFile{Version: snapshotVersion, Epoch: epoch, Selectors: make([]selectorEntry, 0, len(s.Selectors)), Kept: make([]keptEntry, 0, len(s.Kept))}
	file.Queueing = s.Queueing
	for key, r := range s.Selectors {
		file.Selectors = append(file.Selectors, selectorEntry{key, jsontext.Escape(r.Name), r.SAs, r.Guarded, r.MayBeOrphan, r.Expires, r.Terms.entry()})
	}
	slices.SortFunc(file.Selectors, func(a, b selectorEntry) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), a.Key.Dst.Compare(b.Key.Dst), a.Key.Src.Compare(b.Key.Src))
	})
	for _, id := range slices.Sorted(maps.Keys(s.Kept)) {
		r := s.Kept[id]
		file.Kept = append(file.Kept, keptEntry{id, jsontext.Escape(r.Name), r.Adopted, r.Discarded, r.UpSinceDown, r.Ends, r.Terms.entry()})
	}
	bySPI := func(a, b xfrm.SAID) int { return cmp.Or(cmp.Compare(a.SPI, b.SPI), a.Dst.Compare(b.Dst)) }
	file.Listed, file.Foreign = slices.SortedFunc(maps.Keys(s.Listed), bySPI), slices.SortedFunc(maps.Keys(s.Foreign), bySPI)
	text, err := json.Marshal(file)
	sum := sha256.Sum256(text)
	if err != nil || bytes.Equal(sum[:], s.Saved) {
		return err
	}
	if err := rundir.WriteFile(path, text, 0o600); err != nil {
		_ = os.Remove(path) // an old snapshot would mislead, where none only leaves out the names
		s.Saved = nil
		return err
	}
	s.Saved, s.savedSize = sum[:], int64(len(text))
	return nil
}

// Disturbed reports whether the file that we wrote has been removed or cut.
func (s *Snapshot) Disturbed(path string) bool {
	if s.Saved == nil {
		return false
	}
	info, err := os.Stat(path)
	return err != nil || info.Size() != s.savedSize
}
