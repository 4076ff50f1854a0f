package state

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
		Version  int         `json:"version"`
		Epoch    string      `json:"epoch"`
		Sites    []siteEntry `json:"sites"`
		Kept     []keptEntry `json:"kept"`
		Listed   []xfrm.SAID `json:"listed"`
		Foreign  []xfrm.SAID `json:"foreign"`
		Queueing bool        `json:"queueing,omitempty"`
	}
	siteEntry struct {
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
		Tag         tag             `json:"tag"`
		Name        string          `json:"name,omitempty"`
		Presumed    presumedObjects `json:"presumed,omitzero"`
		Discarded   bool            `json:"discarded,omitempty"`
		UpSinceDown bool            `json:"up_since_down,omitempty"`
		Ends        time.Time       `json:"ends,omitzero"`
		Terms       termsEntry      `json:"terms,omitzero"`
	}
)

func (t terms) entry() termsEntry {
	return termsEntry{jsontext.Escape(t.peer.ID), jsontext.Escape(t.peer.User), t.lifetime}
}

func (e termsEntry) terms() terms {
	return terms{whack.Identity{ID: jsontext.Unescape(e.ID), User: jsontext.Unescape(e.User)}, e.Lifetime}
}

// loadSnapshot always returns a snapshot, which is empty if the file is missing, of another epoch or unreadable.
func loadSnapshot(path, epoch string) (*snapshot, error) {
	s := newSnapshot()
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
	s.queueing = file.Queueing
	for _, e := range file.Sites {
		if e.Key.Src.IsValid() && e.Key.Dst.IsValid() {
			s.sites[e.Key] = siteRecord{name: jsontext.Unescape(e.Name), sas: e.SAs, guarded: e.Guarded, mayBeLeft: e.Untagged, expires: e.Expires, terms: e.Terms.terms()}
		}
	}
	for _, e := range file.Kept {
		s.kept[e.Tag] = &keptRecord{name: jsontext.Unescape(e.Name), presumed: e.Presumed, discarded: e.Discarded, upSinceDown: e.UpSinceDown, ends: e.Ends, terms: e.Terms.terms()}
	}
	for _, id := range file.Listed {
		s.listed[id] = true
	}
	for _, id := range file.Foreign {
		s.foreign[id] = true
	}
	return s, nil
}

// save writes the file, if that would change it.
func (s *snapshot) save(path, epoch string) error {
	file := snapshotFile{Version: snapshotVersion, Epoch: epoch, Sites: make([]siteEntry, 0, len(s.sites)), Kept: make([]keptEntry, 0, len(s.kept))}
	file.Queueing = s.queueing
	for key, r := range s.sites {
		file.Sites = append(file.Sites, siteEntry{key, jsontext.Escape(r.name), r.sas, r.guarded, r.mayBeLeft, r.expires, r.terms.entry()})
	}
	slices.SortFunc(file.Sites, func(a, b siteEntry) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), a.Key.Dst.Compare(b.Key.Dst), a.Key.Src.Compare(b.Key.Src))
	})
	for _, id := range slices.Sorted(maps.Keys(s.kept)) {
		r := s.kept[id]
		file.Kept = append(file.Kept, keptEntry{id, jsontext.Escape(r.name), r.presumed, r.discarded, r.upSinceDown, r.ends, r.terms.entry()})
	}
	bySPI := func(a, b xfrm.SAID) int { return cmp.Or(cmp.Compare(a.SPI, b.SPI), a.Dst.Compare(b.Dst)) }
	file.Listed, file.Foreign = slices.SortedFunc(maps.Keys(s.listed), bySPI), slices.SortedFunc(maps.Keys(s.foreign), bySPI)
	text, err := json.Marshal(file)
	sum := sha256.Sum256(text)
	if err != nil || bytes.Equal(sum[:], s.saved) {
		return err
	}
	if err := rundir.WriteFile(path, text, 0o600); err != nil {
		_ = os.Remove(path) // an old snapshot would mislead, where none only leaves out the names
		s.saved = nil
		return err
	}
	s.saved, s.savedSize = sum[:], int64(len(text))
	return nil
}

// disturbed reports whether the file that we wrote has been removed or cut.
func (s *snapshot) disturbed(path string) bool {
	if s.saved == nil {
		return false
	}
	info, err := os.Stat(path)
	return err != nil || info.Size() != s.savedSize
}
