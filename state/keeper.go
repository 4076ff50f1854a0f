// Package state keeps the kernel and the stored intent in step, with and without a pluto.
//
// The packages below it decide: intent has what was asked for, guard says what must be closed, and bridge what to keep and retire.
// The Keeper gives them what they need to know, and has package kernel carry out their plans.
// All that we keep in the kernel is tagged there, so any step can be cut short and begun again,
// also by a process that has nothing but the kernel to go by.
//
// What can't be told from another program's is left alone. That is half a tunnel, if pluto dies while it installs or removes its first with a peer.
// And it is what pluto installs just before the supervisor is killed, unless the next pluto lists a connection for it: an opportunistic shunt,
// the trap of a group that lacks its address, or the one that Libreswan 4 puts in the place of a tunnel that has come and gone unseen.
// In the same way, a flush that no supervisor sees looks like a client's deletes, and fences its connections.
package state

import (
	"cmp"
	"errors"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/guard"
	"pluto-supervisor/state/kernel"
	"pluto-supervisor/state/natt"
)

// KeeperConfig is what a Keeper needs.
type KeeperConfig struct {
	Kernel kernel.Kernel
	// Dir is where the snapshot lives, or empty for a keeper that has only the kernel to go by.
	Dir, Epoch            string
	KeepFor, ClaimTimeout time.Duration
	// OtherIKE reports whether some IKE daemon listens in the namespace. It is asked only while we have no pluto.
	OtherIKE func() bool
	// Intent, which may be nil, gives the connections that the guards follow.
	Intent func() []guard.Connection
	// Hold, which may be nil, is told of the paths of NAT-T tunnels.
	Hold *natt.Hold
	// Keepalives, which may be nil, go through idle bridges.
	Keepalives *natt.Keepalives
	// Questions, which may be nil, hears which peers of bridges are waiting for an answer.
	Questions *natt.Questions
}

// A Keeper looks after pluto's part of the kernel, with and without a pluto. Any goroutine may call it.
type Keeper struct {
	config KeeperConfig

	mu   sync.Mutex
	snap *kernel.Snapshot
	// conns is that of the last poll. The latest may be newer, and is there even if the kernel could never be read.
	conns, latest *whack.Loaded
	// packets has the SAs' counters at the last look.
	packets map[xfrm.SAID]uint64
	// keepaliveBytes has what our own keepalives have added to the counters of kept SAs, by SPI.
	keepaliveBytes map[uint32]uint64
	// closing has the SPIs of connections that a client took down, while pluto still says goodbye on them.
	closing map[uint32]bool
	drift   map[bridge.Drift]bool
	kept    []Kept
	rules   []kernel.Rule
	// groups is what is kept, as of the last summary, or nil if we may have added to that since. Nobody else does.
	groups  map[kernel.Tag]*kernel.Kept
	saveErr error
	guards  guards
	// outdated counts the events that outdate a dump, and looks the dumps. Each change of ours to what is kept follows one or the other.
	outdated, looks int
	// observed has the traps and shunts that the last poll has looked into, be they pluto's or not.
	observed map[bridge.ObservedPolicy]bool
	// handingOver is set while bridges stand whose SAs have yet to get their tags, and may be missing for a moment.
	handingOver bool
	// lossesSeen is how often events had been lost before the last poll's dump.
	lossesSeen int

	// What pluto's log and the kernel's events say must never wait for the lock above.
	news struct {
		sync.Mutex
		bridge.Logged
		flushed bool
		losses  int
		deaf    bool
	}
}

// Kept is a tunnel, trap or shunt of a dead pluto's that has not been replaced.
type Kept struct {
	bridge.Peering
	// Selector is its first one, unless it is Draining.
	Selector xfrm.Selector
	// Bridged is set while it carries traffic. Otherwise its selector is closed, or still a shunt.
	Bridged bool
	// Claimed is set if it was a tunnel and a loaded connection fits it.
	Claimed, Tunnel bool
	// Wanted is set if the last poll found that it stays until pluto has replaced it.
	Wanted bool
	// Draining is set once only its inbound side is left.
	Draining bool
	// Urgent is set if it has used up half of a time that is too short to wait for its turn in.
	Urgent bool
	// Quiet is set if it has carried no packet of late, and so is unlikely to lose one at its handover.
	Quiet bool
	// Identity is its peer's, as far as that is known. Added is when its SAs were installed, in seconds of the wall clock.
	Identity whack.Identity
	Added    uint64
	// Since is when this supervisor began to keep it.
	Since time.Time
	// Asked is when its peer was first heard with a request that no pluto can answer, or zero.
	Asked time.Time
	// Ignored is set if its peer goes on sending on it long after there were new SAs.
	Ignored bool
	Contact kernel.Contact
	SAs     int
	Usage   []bridge.Usage
}

// NewKeeper loads the snapshot. An error says that it was of no use; the keeper works all the same.
func NewKeeper(config KeeperConfig) (*Keeper, error) {
	k := &Keeper{config: config, snap: kernel.NewSnapshot(), closing: map[uint32]bool{}, keepaliveBytes: map[uint32]uint64{}}
	k.guards.inKernel, k.guards.lost = guard.Set{}, map[xfrm.Key]time.Time{}
	k.news.Hints = map[uint32]whack.Established{}
	var err error
	if config.Dir != "" {
		k.snap, err = kernel.LoadSnapshot(k.path(), config.Epoch)
	}
	return k, err
}

func (k *Keeper) path() string { return filepath.Join(k.config.Dir, "snapshot") }

// NoteLoaded passes on pluto's connections. They explain the traps and shunts that pluto installs after the last poll.
func (k *Keeper) NoteLoaded(conns *whack.Loaded) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.latest = conns
}

// read is the only way in which the keeper gets a dump.
func (k *Keeper) read() (xfrm.Dump, error) {
	k.looks++
	dump, err := kernel.Read(k.config.Kernel)
	if err != nil {
		return dump, err
	}
	hadGuards := len(k.guards.inKernel) > 0
	k.guards.note(dump.Policies)
	// A flush is inferred now, since any guard that we put again would hide it.
	// A poll that is under way has a dump from before it, and would take back its explanation.
	if k.inferFlush(dump) && hadGuards {
		k.outdated++
	}
	return dump, nil
}

// view is for a caller that is about to change what is kept.
func (k *Keeper) view() (*kernel.View, error) {
	k.groups = nil
	dump, err := k.read()
	return kernel.NewView(dump, k.snap), err
}

// lookAt adds to a dump all that the keeper knows.
func (k *Keeper) lookAt(dump xfrm.Dump, news bridge.Logged) bridge.Look {
	k.groups = nil
	return bridge.Look{
		Clock: kernel.Clock{Now: time.Now(), KeepFor: k.config.KeepFor}, Dump: dump, Snapshot: k.snap, Loaded: k.conns,
		Logged: news, Closing: k.closing, Packets: k.packets, LostGuards: k.guards.lostOfLate(),
	}
}

// finish applies a plan that was made from a view, and takes stock.
func (k *Keeper) finish(v *kernel.View, p kernel.Plan) error {
	k.noteCounters(v)
	return k.takeStock(v, p, p.Apply(k.config.Kernel))
}

func (k *Keeper) noteCounters(v *kernel.View) {
	k.packets = make(map[xfrm.SAID]uint64, len(v.SAs))
	for _, sa := range v.SAs {
		k.packets[sa.SAID] = sa.Packets
	}
}

// takeStock brings up to date all that follows from the kernel's state, after a plan. Only if the kernel has refused some of that
// does it take another dump. It returns the refusal too.
func (k *Keeper) takeStock(v *kernel.View, p kernel.Plan, refusal error) error {
	if refusal != nil {
		return errors.Join(refusal, k.lookAgain())
	}
	return k.summarise(v.After(p, k.snap))
}

func (k *Keeper) lookAgain() error {
	v, err := k.view()
	if err != nil {
		return err
	}
	return k.summarise(v)
}

// summarise lists what is kept, and tells the hold of the tunnels.
func (k *Keeper) summarise(v *kernel.View) error {
	k.kept, k.rules = make([]Kept, 0, len(k.snap.Kept)), kernel.RulesOf(v, k.snap)
	k.groups = v.Kept
	if len(v.Kept) == 0 {
		clear(k.keepaliveBytes)
	}
	var managed, unmanaged []xfrm.SA
	for id, record := range k.snap.Kept {
		if group := v.Kept[id]; group == nil {
			delete(k.snap.Kept, id)
		} else {
			record.Since = cmp.Or(record.Since, time.Now())
			summary := k.summaryOf(group, record)
			summary.Quiet = record.Progress.QuietFor >= bridge.QuietEnough
			summary.Urgent = !record.Ends.IsZero() && time.Until(record.Ends) < k.config.ClaimTimeout/2
			k.kept, unmanaged = append(k.kept, summary), natt.AppendEncapsulated(unmanaged, group.OutSAs...)
		}
	}
	k.noteQuestions()
	for _, record := range k.snap.Selectors {
		if len(record.SAs) > 0 {
			managed = natt.AppendEncapsulated(managed, v.SAs[record.SAs[0]])
		}
	}
	if k.config.Hold == nil {
		return nil
	}
	return k.config.Hold.Serve(managed, unmanaged)
}

func (k *Keeper) save() {
	if k.config.Dir != "" {
		k.saveErr = k.snap.Save(k.path(), k.config.Epoch)
	}
}

func (k *Keeper) summaryOf(group *kernel.Kept, record *kernel.KeptRecord) Kept {
	s := Kept{
		Bridged: group.Bridged(), Claimed: record.Claimed && !record.Discarded, Wanted: record.Wanted, Tunnel: group.Tunnel,
		Draining: len(group.Selectors) == 0, SAs: len(group.OutSAs) + len(group.InSAs),
		Identity: record.Terms.Peer, Since: record.Since, Ignored: record.Progress.Ignored, Contact: record.Progress.Contact,
	}
	s.Name = record.Name
	if s.Local, s.Peer = group.Hosts(); !s.Draining {
		s.Selector = group.Selectors[0].Key.Selector
	}
	for _, sa := range kernel.Carriers(group.OutSAs) {
		s.Added = sa.Added
		s.Usage = append(s.Usage, bridge.Usage{SPI: sa.SPI, Inbound: false, Bytes: sa.Bytes - min(sa.Bytes, k.keepaliveBytes[sa.SPI])})
	}
	for _, sa := range kernel.Carriers(group.InSAs) {
		s.Usage = append(s.Usage, bridge.Usage{SPI: sa.SPI, Inbound: true, Bytes: sa.Bytes})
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
	if k.saveErr != nil || k.snap.Disturbed(k.path()) {
		k.snap.Saved = nil
		k.save()
	}
	return k.saveErr
}

// Pause runs f while the keeper does nothing: in the midst of a flush and a restore, the kernel would mislead it.
func (k *Keeper) Pause(f func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	f()
	k.news.Lock()
	defer k.news.Unlock()
	k.news.flushed = false
}

// Epoch names this boot and this network namespace. State from any other is void.
func Epoch() (string, error) {
	boot, bootErr := proc.BootID()
	namespace, namespaceErr := xfrm.NamespaceID()
	return boot + "/" + namespace, errors.Join(bootErr, namespaceErr)
}

// Rules lists the outbound policies as of the last look at the kernel. The guards change between two looks, and are as they are now.
func (k *Keeper) Rules() []kernel.Rule {
	k.mu.Lock()
	defer k.mu.Unlock()
	var outbound []xfrm.Policy
	for key := range k.guards.inKernel {
		if key.Dir == xfrm.Out {
			outbound = append(outbound, k.guards.inKernel[key])
		}
	}
	guards := kernel.RulesOf(&kernel.View{Policies: outbound}, k.snap)
	others := slices.DeleteFunc(slices.Clone(k.rules), func(r kernel.Rule) bool { return r.User == kernel.GuardUser })
	return append(others, guards...)
}

// ReadRules looks at the kernel for Rules alone.
func (k *Keeper) ReadRules() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	v, err := k.view()
	if err == nil {
		k.rules = kernel.RulesOf(v, k.snap)
	}
	return err
}
