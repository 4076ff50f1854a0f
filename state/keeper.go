package state

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// KeeperConfig is what a Keeper needs.
type KeeperConfig struct {
	Kernel Kernel
	// Dir is where the snapshot lives, or empty for a keeper that has only the kernel to go by.
	Dir, Epoch            string
	KeepFor, ClaimTimeout time.Duration
	// OtherIKE reports whether some IKE daemon listens in the namespace. It is asked only while we have no pluto.
	OtherIKE func() bool
	// Hold, which may be nil, is told of the paths of NAT-T tunnels.
	Hold *Hold
}

// A Keeper looks after pluto's part of the kernel, with and without a pluto. Any goroutine may call it.
type Keeper struct {
	config KeeperConfig

	mu   sync.Mutex
	snap *snapshot
	// roster is that of the last survey. The latest may be newer, and is there even if the kernel could never be read.
	roster, latest *Roster
	// packets has the SAs' counters at the last look.
	packets map[xfrm.SAID]uint64
	// condemned has the SPIs of connections that a client took down, while pluto still says goodbye on them.
	condemned map[uint32]bool
	drift     map[Drift]bool
	kept      []Kept
	rules     []Rule
	// groups is what is kept, as of the last summary, or nil if we may have added to that since. Nobody else does.
	groups  map[tag]*kept
	saveErr error
	// outdated counts the events that outdate a dump.
	outdated int
	// sighted has the traps and shunts that the last survey has looked into, be they pluto's or not.
	sighted map[sighting]bool
	// handingOver is set while bridges stand whose SAs have yet to get their tags, and may be missing for a moment.
	handingOver bool
	// lossesSeen is how often events had been lost before the last survey's dump.
	lossesSeen int

	// What pluto's log and the kernel's events say must never wait for the lock above.
	news struct {
		sync.Mutex
		logged
		flushed bool
		losses  int
		deaf    bool
	}
}

// logged is what pluto's log has said of SAs that no listing has shown yet.
type logged struct {
	// hints are by outbound SPI.
	hints      map[uint32]whack.Established
	installing string
}

// initiated reports that our own pluto began the exchange which made this SA, so that the peer is sure to have it.
func (l logged) initiated(name string, sa xfrm.SA) bool {
	return l.hints[sa.SPI].Initiator || name != "" && name == l.installing
}

// Kept is a tunnel, trap or shunt of a dead pluto's that has not been replaced.
type Kept struct {
	Peering
	// Selector is its first one, unless it is Draining.
	Selector xfrm.Selector
	// Bridged is set while it carries traffic. Otherwise its selector is closed, or still a shunt.
	Bridged bool
	// Claimed is set if it was a tunnel and a loaded connection fits it.
	Claimed, Tunnel bool
	// Wanted is set if the last survey found that it stays until pluto has replaced it.
	Wanted bool
	// Draining is set once only its inbound side is left.
	Draining bool
	// Urgent is set if it has used up half of a time that is too short to wait for its turn in.
	Urgent bool
	// Quiet is set if it has carried no packet of late, and so is unlikely to lose one at its handover.
	Quiet bool
	SAs   int
	Usage []Usage
}

// NewKeeper loads the snapshot. An error says that it was of no use; the keeper works all the same.
func NewKeeper(config KeeperConfig) (*Keeper, error) {
	k := &Keeper{config: config, snap: newSnapshot(), condemned: map[uint32]bool{}}
	k.news.hints = map[uint32]whack.Established{}
	var err error
	if config.Dir != "" {
		k.snap, err = loadSnapshot(k.path(), config.Epoch)
	}
	return k, err
}

func (k *Keeper) path() string { return filepath.Join(k.config.Dir, "snapshot") }

// NoteRoster passes on pluto's connections. They explain the traps and shunts that pluto installs after the last survey.
func (k *Keeper) NoteRoster(roster *Roster) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.latest = roster
}

// NoteEstablished passes on what pluto has logged.
func (k *Keeper) NoteEstablished(e whack.Established) {
	k.news.Lock()
	defer k.news.Unlock()
	k.news.hints[e.Out] = e
}

// NoteInstalling names the connection whose SAs pluto is installing as the initiator, or none.
func (k *Keeper) NoteInstalling(name string) {
	k.news.Lock()
	defer k.news.Unlock()
	k.news.installing = name
}

// NoteFlush says that somebody has flushed the policies, which is no sign of a demotion.
func (k *Keeper) NoteFlush() {
	k.news.Lock()
	defer k.news.Unlock()
	k.news.flushed = true
}

// NoteLostEvents says that a flush may have gone unseen.
func (k *Keeper) NoteLostEvents() {
	k.news.Lock()
	defer k.news.Unlock()
	k.news.losses++
}

// NoteDeaf says whether the watcher of events is down.
func (k *Keeper) NoteDeaf(deaf bool) {
	k.news.Lock()
	defer k.news.Unlock()
	k.news.deaf = deaf
}

// losses grows whenever events may have been lost, which without a watcher is between any two calls.
func (k *Keeper) losses() int {
	k.news.Lock()
	defer k.news.Unlock()
	if k.news.deaf {
		k.news.losses++
	}
	return k.news.losses
}

// inferFlush takes a kernel without any guard for flushed, if the event that would have said so may have been lost. A fence needs proof.
func (k *Keeper) inferFlush(v *view) {
	if k.losses() != k.lossesSeen && !v.hasGuard() {
		k.snap.excuseAll()
	}
}

// takeNews enters a flush in the snapshot, and returns a copy of what was logged.
func (k *Keeper) takeNews() logged {
	k.news.Lock()
	defer k.news.Unlock()
	if k.news.flushed {
		k.snap.excuseAll()
		k.news.flushed = false
		k.outdated++
	}
	return logged{maps.Clone(k.news.hints), k.news.installing}
}

func (k *Keeper) look() (*view, error) {
	k.groups = nil
	dump, err := readKernel(k.config.Kernel)
	return newView(dump, k.snap), err
}

func (k *Keeper) moved(sa xfrm.SA) bool {
	before, seen := k.packets[sa.SAID]
	return seen && sa.Packets != before
}

func (k *Keeper) clock() clock { return clock{now: time.Now(), keepFor: k.config.KeepFor} }

// finish applies a plan, and takes stock.
func (k *Keeper) finish(v *view, p plan) error {
	err := p.apply(k.config.Kernel)
	return errors.Join(err, k.takeStock(v, len(p) > 0))
}

// takeStock brings up to date all that follows from the kernel's state. With changed, we have changed that since the view.
func (k *Keeper) takeStock(v *view, changed bool) (err error) {
	k.packets = make(map[xfrm.SAID]uint64, len(v.sas))
	for _, sa := range v.sas {
		k.packets[sa.SAID] = sa.Packets
	}
	if changed && len(k.snap.kept) > 0 {
		if v, err = k.look(); err != nil {
			return err
		}
	}
	return k.summarise(v)
}

// summarise lists what is kept, and tells the hold of the tunnels.
func (k *Keeper) summarise(v *view) error {
	k.kept, k.rules = make([]Kept, 0, len(k.snap.kept)), rulesOf(v, k.snap)
	k.groups = v.kept
	var managed, unmanaged []xfrm.SA
	for id, record := range k.snap.kept {
		if group := v.kept[id]; group == nil {
			delete(k.snap.kept, id)
		} else {
			summary := group.summary(record)
			summary.Quiet = record.progress.quietFor >= quietEnough
			summary.Urgent = !record.ends.IsZero() && time.Until(record.ends) < k.config.ClaimTimeout/2
			k.kept, unmanaged = append(k.kept, summary), appendEncapsulated(unmanaged, group.outSAs...)
		}
	}
	for _, record := range k.snap.sites {
		if len(record.sas) > 0 {
			managed = appendEncapsulated(managed, v.sas[record.sas[0]])
		}
	}
	if k.config.Hold == nil {
		return nil
	}
	return k.config.Hold.serve(managed, unmanaged)
}

func (k *Keeper) save() {
	if k.config.Dir != "" {
		k.saveErr = k.snap.save(k.path(), k.config.Epoch)
	}
}

func (k *kept) summary(record *keptRecord) Kept {
	s := Kept{Bridged: k.bridged(), Claimed: record.claimed && !record.discarded, Wanted: record.wanted, Tunnel: k.tunnel, Draining: len(k.sites) == 0, SAs: len(k.outSAs) + len(k.inSAs)}
	s.Name = record.name
	if s.Local, s.Peer = k.hosts(); !s.Draining {
		s.Selector = k.sites[0].key.Selector
	}
	for _, sa := range carriers(k.outSAs) {
		s.Usage = append(s.Usage, Usage{sa.SPI, false, sa.Bytes})
	}
	for _, sa := range carriers(k.inSAs) {
		s.Usage = append(s.Usage, Usage{sa.SPI, true, sa.Bytes})
	}
	return s
}

// Kept lists what is left of earlier plutos.
func (k *Keeper) Kept() []Kept {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.kept
}

// EnsureStored writes the snapshot's file anew if it is out of date, or if another process has removed or changed it. It returns why it can't.
func (k *Keeper) EnsureStored() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.saveErr != nil || k.snap.disturbed(k.path()) {
		k.snap.saved = nil
		k.save()
	}
	return k.saveErr
}

func (k *Keeper) bridger() (*bridger, error) {
	hints := k.takeNews().hints
	v, err := k.look()
	b := &bridger{clock: k.clock(), view: v, snap: k.snap, roster: k.roster, adopt: !k.config.OtherIKE(), moved: k.moved, condemned: k.condemned}
	if err == nil {
		k.inferFlush(v)
	}
	b.placed = make(map[xfrm.SAID]bool, len(k.snap.sites))
	for _, record := range k.snap.sites {
		for _, id := range record.sas {
			b.placed[id] = true
		}
	}
	b.logged = loggedSAs(v, hints)
	b.owner = func(s *site, t tunnel) string {
		if s.live != nil && !k.sighted[sightingOf(*s.live)] {
			if name, found := k.latest.installer(*s.live); found {
				return name
			}
		}
		for _, sa := range t.outSAs {
			if hint, ok := hints[sa.SPI]; ok {
				return hint.Name
			}
		}
		if sas := slices.Concat(t.outSAs, t.inSAs); len(sas) > 0 && inSeries(sas[0].Reqid) {
			return k.roster.claimant(s.key, t.local, t.peer, "")
		}
		return ""
	}
	return b, err
}

// loggedSAs finds the SAs of the Child SAs in pluto's log.
func loggedSAs(v *view, hints map[uint32]whack.Established) (found []xfrm.SAID) {
	spis := map[uint32]bool{}
	for _, hint := range hints {
		spis[hint.Out], spis[hint.In] = true, true
	}
	for id, sa := range v.sas {
		if spis[id.SPI] && inSeries(sa.Reqid) {
			found = append(found, id)
		}
	}
	return found
}

// Bridge makes a dead pluto's tunnels safe from the next one, and returns the connections that it finds fenced.
func (k *Keeper) Bridge() (fenced []string, err error) {
	// What the next pluto finds untagged counts as foreign from then on, so a kernel that can't be read is worth waiting for.
	const tries, pause = 10, 500 * time.Millisecond
	for try := 1; ; try++ {
		fenced, err = k.tryBridge(try == tries)
		if !errors.Is(err, errUnread) {
			return fenced, err
		}
		time.Sleep(pause)
	}
}

var errUnread = errors.New("the kernel can't be read")

func (k *Keeper) tryBridge(last bool) (fenced []string, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	done, _ := k.config.Kernel.TakeTurn() // the next pluto can't wait longer than that
	defer done()
	k.stopQueueing()
	b, err := k.bridger()
	switch {
	case err == nil:
		b.run()
	case last:
		k.snap.keepUnseen()
	default:
		return nil, errUnread
	}
	k.outdated++
	k.roster, k.latest, k.drift, k.sighted = nil, nil, nil, nil
	clear(k.condemned)
	// Nobody can declare a connection while there is no pluto, so the claim timeout begins again with the next.
	for _, record := range k.snap.kept {
		record.waiting = time.Time{}
	}
	k.news.Lock()
	k.news.logged = logged{hints: map[uint32]whack.Established{}}
	k.news.Unlock()
	k.save() // first: only the file can tell a presumed tunnel's SAs from those that replace them
	if err == nil {
		err = b.plan.applyNoting(k.config.Kernel, b.noteFailure)
	}
	if err != nil {
		k.snap.excuseAll() // a guard may be missing because we could not put it
		k.save()
		return b.fenced, fmt.Errorf("the kernel has refused a part of the bridging, which is tried again: %w", err)
	}
	return b.fenced, k.takeStock(b.view, len(b.plan) > 0)
}

// Busy reports whether Tend has anything to look after.
func (k *Keeper) Busy() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return len(k.snap.kept) > 0
}

// Tend retires what has been replaced. It returns the tunnels whose replacement the peer ignores.
func (k *Keeper) Tend() (retry []Peering, changed bool, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.snap.kept) == 0 || k.handingOver {
		return nil, false, nil
	}
	news, unfinishedErr := k.takeNews(), k.finishBridging()
	v, err := k.look()
	if err != nil {
		return nil, false, err
	}
	r := retirer{clock: k.clock(), logged: news, view: v, moved: k.moved, shared: v.sharedPeers()}
	for id, record := range k.snap.kept {
		if group := v.kept[id]; group != nil && record.unfinished == nil {
			r.tunnel(group, record)
		}
	}
	before := len(k.kept)
	err = errors.Join(unfinishedErr, k.finish(v, r.plan))
	return r.retry, len(r.plan) > 0 || len(k.kept) != before, err
}
