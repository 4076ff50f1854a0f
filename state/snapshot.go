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
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// A snapshot says which kernel objects are whose. It holds no key.
// Without its file, the guards and tags in the kernel say nearly as much, but for the names.
type snapshot struct {
	sites map[xfrm.Key]siteRecord
	kept  map[tag]*keptRecord
	// listed has the SAs that pluto last listed, and foreign those that were there and that it didn't.
	listed, foreign map[xfrm.SAID]bool
	// queueing is set while we have the kernel queue outbound packets without an SA, which it is otherwise to drop.
	queueing bool

	// saved and savedSize are the checksum and the length of what we last wrote.
	saved     []byte
	savedSize int64
}

// A siteRecord is an outbound selector of pluto's.
type siteRecord struct {
	name    string
	sas     []xfrm.SAID
	terms   terms
	guarded bool
	// expires is when pluto would remove an opportunistic shunt, in seconds of the wall clock. Such a record has no name.
	expires uint64

	// mayBeLeft is set if a policy there may be one that no pluto knows of: a dead pluto's, whose tag the kernel refused,
	// or one that the running pluto has forgotten.
	mayBeLeft bool
	// vacant is set if the last survey found no policy there but the guard.
	vacant bool
	// excused is set if there is another explanation for a missing policy or guard than that somebody has deleted the connection's.
	excused bool
	// unaccounted are the policies there, if they are ours and pluto doesn't know of them. It would not remove them with their connection.
	unaccounted []xfrm.Policy
}

// A keptRecord is a tunnel, trap or shunt of a dead pluto's.
type keptRecord struct {
	name  string
	terms terms
	// presumed are its objects that have no tag in the kernel: they only look like pluto's, or the kernel refused the tag.
	presumed presumedObjects

	// unfinished are the steps of its bridging that the kernel has refused so far.
	unfinished []change
	// upSinceDown is set if the tunnel is known to be younger than any client's request to take its connection down.
	upSinceDown bool

	// claimed is set if it is a tunnel that a loaded connection fits, and wanted if it stays until pluto has replaced it.
	claimed, wanted bool
	// wider says, for each of its selectors, where its connection's policy for that traffic will be.
	wider map[xfrm.Key]xfrm.Key
	// waiting is since when the present pluto has been ready and had no connection for it.
	waiting time.Time
	// ends is when its SAs go whatever else happens, or zero.
	ends time.Time
	// discarded is set once it is to go.
	discarded bool
	progress  progress
}

// terms are what a tunnel was negotiated with, and only its pluto knew. What is not known is zero.
type terms struct {
	peer whack.Identity
	// lifetime is that of its SAs, in seconds from their creation.
	lifetime uint64
}

type presumedObjects struct {
	Out      []xfrm.SAID   `json:"out,omitempty"`
	In       []xfrm.SAID   `json:"in,omitempty"`
	Policies []policyStamp `json:"policies,omitempty"`
}

// A policyStamp tells a policy from one that replaces it.
type policyStamp struct {
	Key   xfrm.Key `json:"key"`
	Added uint64   `json:"added"`
}

func newSnapshot() *snapshot {
	return &snapshot{sites: map[xfrm.Key]siteRecord{}, kept: map[tag]*keptRecord{}, listed: map[xfrm.SAID]bool{}, foreign: map[xfrm.SAID]bool{}}
}

func (s *snapshot) keep(t tag, name string) *keptRecord {
	record := s.kept[t.id()]
	if record == nil {
		record = &keptRecord{}
		s.kept[t.id()] = record
	}
	record.name, record.progress = cmp.Or(name, record.name), progress{}
	return record
}

func (s *snapshot) presume(mark tag, out *xfrm.Policy, t tunnel) {
	p := &s.keep(mark, "").presumed
	p.Out, p.In = append(p.Out, ids(t.outSAs)...), append(p.In, ids(t.inSAs)...)
	for _, policy := range append(slices.Clone(t.inbound), out) {
		p.Policies = append(p.Policies, policyStamp{policy.Key, policy.Added})
	}
}

// excuseAll is for when policies and guards may be missing by no client's will, as after a flush.
func (s *snapshot) excuseAll() {
	for key, record := range s.sites {
		record.excused = true
		s.sites[key] = record
	}
}

// takeBack is for when the kernel may have refused to remove the guards of forgotten selectors. The next survey forgets them again.
func (s *snapshot) takeBack(forgotten map[xfrm.Key]siteRecord) {
	for key, record := range forgotten {
		s.sites[key] = siteRecord{name: record.name, mayBeLeft: record.mayBeLeft || record.unaccounted != nil}
	}
}

// presumed gives the tags that the objects of presumed tunnels would have.
func (s *snapshot) presumed() (map[xfrm.SAID]tag, map[policyStamp]tag) {
	sas, policies := map[xfrm.SAID]tag{}, map[policyStamp]tag{}
	for id, record := range s.kept {
		for _, sa := range record.presumed.Out {
			sas[unmarked(sa)] = id
		}
		for _, sa := range record.presumed.In {
			sas[unmarked(sa)] = id | tagInbound
		}
		for _, policy := range record.presumed.Policies {
			policies[policy] = id | tagTunnel | tagPresumed
		}
	}
	return sas, policies
}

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
	return termsEntry{escape(t.peer.ID), escape(t.peer.User), t.lifetime}
}

func (e termsEntry) terms() terms {
	return terms{whack.Identity{ID: unescape(e.ID), User: unescape(e.User)}, e.Lifetime}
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
			s.sites[e.Key] = siteRecord{name: unescape(e.Name), sas: e.SAs, guarded: e.Guarded, mayBeLeft: e.Untagged, expires: e.Expires, terms: e.Terms.terms()}
		}
	}
	for _, e := range file.Kept {
		s.kept[e.Tag] = &keptRecord{name: unescape(e.Name), presumed: e.Presumed, discarded: e.Discarded, upSinceDown: e.UpSinceDown, ends: e.Ends, terms: e.Terms.terms()}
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
		file.Sites = append(file.Sites, siteEntry{key, escape(r.name), r.sas, r.guarded, r.mayBeLeft, r.expires, r.terms.entry()})
	}
	slices.SortFunc(file.Sites, func(a, b siteEntry) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), a.Key.Dst.Compare(b.Key.Dst), a.Key.Src.Compare(b.Key.Src))
	})
	for _, id := range slices.Sorted(maps.Keys(s.kept)) {
		r := s.kept[id]
		file.Kept = append(file.Kept, keptEntry{id, escape(r.name), r.presumed, r.discarded, r.upSinceDown, r.ends, r.terms.entry()})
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
