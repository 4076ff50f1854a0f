package kernel

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// A Snapshot says which kernel objects are whose. It holds no key.
// Without its file, the guards and tags in the kernel say nearly as much, but for the names.
type Snapshot struct {
	Selectors map[xfrm.Key]SelectorRecord
	Kept      map[Tag]*KeptRecord
	// Listed has the SAs that pluto last listed, and Foreign those that were there and that it didn't. They are replaced, never changed.
	Listed, Foreign map[xfrm.SAID]bool
	// Queueing is set while we have the kernel queue outbound packets without an SA, which it is otherwise to drop.
	Queueing bool

	// Saved and savedSize are the checksum and the length of what we last wrote.
	Saved     []byte
	savedSize int64
}

// A SelectorRecord is an outbound selector of pluto's.
type SelectorRecord struct {
	Name  string
	SAs   []xfrm.SAID
	Terms Terms
	// Guarded is set if it is to be closed, as it is unless pluto has a passthrough there. Carries is set while it has SAs or a bridge.
	Guarded, Carries bool
	// Expires is when pluto would remove an opportunistic shunt, in seconds of the wall clock. Such a record has no name.
	Expires uint64

	// MayBeOrphan is set if a policy there may be one that no pluto knows of: a dead pluto's, whose tag the kernel refused,
	// or one that the running pluto has forgotten.
	MayBeOrphan bool
	// NoPolicy is set if the last poll found no policy there but the guard.
	NoPolicy bool
	// LossExplained is set if there is another explanation for a missing policy or guard than that somebody has deleted the connection's.
	LossExplained bool
	// Unaccounted are the policies there, if they are ours and pluto doesn't know of them. It would not remove them with their connection.
	Unaccounted []xfrm.Policy
}

// A KeptRecord is a tunnel, trap or shunt of a dead pluto's.
type KeptRecord struct {
	Name  string
	Terms Terms
	// Adopted are its objects that have no tag in the kernel: they only look like pluto's, or the kernel refused the tag.
	Adopted adoptedObjects

	// Unfinished are the steps of its bridging that the kernel has refused so far.
	Unfinished []Change
	// UpSinceDown is set if the tunnel is known to be younger than any client's request to take its connection down.
	UpSinceDown bool

	// Claimed is set if it is a tunnel that a loaded connection fits, and Wanted if it stays until pluto has replaced it.
	Claimed, Wanted bool
	// Wider says, for each of its selectors, where its connection's policy for that traffic will be.
	Wider map[xfrm.Key]xfrm.Key
	// Since is when this supervisor began to keep it.
	Since time.Time
	// Waiting is since when the present pluto has been ready and had no connection for it.
	Waiting time.Time
	// Ends is when its SAs go whatever else happens, or zero.
	Ends time.Time
	// Discarded is set once it is to go.
	Discarded bool
	Progress  Progress
}

// Terms are what a tunnel was negotiated with, and only its pluto knew. What is not known is zero.
type Terms struct {
	Peer whack.Identity
	// Lifetime is that of its SAs, in seconds from their creation.
	Lifetime uint64
}

type adoptedObjects struct {
	Out      []xfrm.SAID   `json:"out,omitempty"`
	In       []xfrm.SAID   `json:"in,omitempty"`
	Policies []PolicyStamp `json:"policies,omitempty"`
}

// A PolicyStamp tells a policy from one that replaces it.
type PolicyStamp struct {
	Key   xfrm.Key `json:"key"`
	Added uint64   `json:"added"`
}

func NewSnapshot() *Snapshot {
	return &Snapshot{Selectors: map[xfrm.Key]SelectorRecord{}, Kept: map[Tag]*KeptRecord{}, Listed: map[xfrm.SAID]bool{}, Foreign: map[xfrm.SAID]bool{}}
}

func (s *Snapshot) Keep(t Tag, name string) *KeptRecord {
	record := s.Kept[t.ID()]
	if record == nil {
		record = &KeptRecord{}
		s.Kept[t.ID()] = record
	}
	record.Name, record.Progress = cmp.Or(name, record.Name), Progress{}
	return record
}

func (s *Snapshot) Adopt(mark Tag, out *xfrm.Policy, t Tunnel) {
	p := &s.Keep(mark, "").Adopted
	p.Out, p.In = append(p.Out, IDs(t.OutSAs)...), append(p.In, IDs(t.InSAs)...)
	for _, policy := range append(slices.Clone(t.Inbound), out) {
		p.Policies = append(p.Policies, PolicyStamp{policy.Key, policy.Added})
	}
}

// ExplainLosses is for when policies and guards may be missing by no client's will, as after a flush.
func (s *Snapshot) ExplainLosses() {
	for key, record := range s.Selectors {
		record.LossExplained = true
		s.Selectors[key] = record
	}
}

// NoteOrphans is for when the kernel may have refused to remove policies that no pluto knows of. The next poll finds them again.
func (s *Snapshot) NoteOrphans(names map[xfrm.Key]string) {
	for key, name := range names {
		s.Selectors[key] = SelectorRecord{Name: name, MayBeOrphan: true}
	}
}

// Clone returns a snapshot that can be changed apart from this one.
func (s *Snapshot) Clone() *Snapshot {
	c := *s
	c.Selectors, c.Kept = maps.Clone(s.Selectors), make(map[Tag]*KeptRecord, len(s.Kept))
	for id, record := range s.Kept {
		r, p := *record, record.Adopted
		r.Adopted = adoptedObjects{slices.Clip(p.Out), slices.Clip(p.In), slices.Clip(p.Policies)}
		r.Unfinished = slices.Clip(r.Unfinished)
		c.Kept[id] = &r
	}
	return &c
}

// adopted gives the tags that the objects of adopted tunnels would have.
func (s *Snapshot) adopted() (map[xfrm.SAID]Tag, map[PolicyStamp]Tag) {
	sas, policies := map[xfrm.SAID]Tag{}, map[PolicyStamp]Tag{}
	for id, record := range s.Kept {
		for _, sa := range record.Adopted.Out {
			sas[Unmarked(sa)] = id
		}
		for _, sa := range record.Adopted.In {
			sas[Unmarked(sa)] = id | TagInbound
		}
		for _, policy := range record.Adopted.Policies {
			policies[policy] = id | TagTunnel | TagAdopted
		}
	}
	return sas, policies
}

// KeepSAs enters a tunnel's SAs, the outbound one first, as kept without a bridge. They go at the next opportunity.
func (s *Snapshot) KeepSAs(key xfrm.Key, name string, sas []xfrm.SAID) {
	p := &s.Keep(NewTag(key), name).Adopted
	for _, id := range sas {
		if id.Dst == sas[0].Dst {
			p.Out = append(p.Out, id)
		} else {
			p.In = append(p.In, id)
		}
	}
}

func (s *Snapshot) NoteUntagged(key xfrm.Key) {
	if record, recorded := s.Selectors[key]; recorded {
		record.MayBeOrphan = true
		s.Selectors[key] = record
	}
}

// KeepUnseen is for when the kernel can't even be read.
func (s *Snapshot) KeepUnseen() {
	for key, record := range s.Selectors {
		if len(record.SAs) > 0 {
			s.KeepSAs(key, record.Name, record.SAs)
		}
		s.NoteUntagged(key)
	}
}

// EndBy reports whether that brings the end of the SAs forward.
func (r *KeptRecord) EndBy(latest time.Time) (sooner bool) {
	if sooner = r.Ends.IsZero() || latest.Before(r.Ends); sooner {
		r.Ends = latest
	}
	return sooner
}

// Progress is what we have seen of a kept tunnel's handover.
type Progress struct {
	// Received is when an old inbound SA last carried a packet, or when the outbound side was retired if that is later.
	Received time.Time
	// Used is when any of the old SAs last did, and QuietFor how long they had been without one at the last look.
	Used     time.Time
	QuietFor time.Duration
	// Successor is the new outbound SA, and Since is when it appeared or was last given up on.
	Successor xfrm.SAID
	Since     time.Time
	// SuccessorAt is the selector of the new tunnel, which stays the same through its rekeys.
	SuccessorAt xfrm.Key
	Retries     int
	// Heard is when an old inbound SA was last seen to carry a packet, and Moved when the outbound side was retired. Either may be zero.
	Heard, Moved time.Time
	// Widened is set if its successor has wider selectors, and Ignored if the peer goes on sending on the old SAs long after Moved.
	Widened, Ignored bool
	Contact          Contact
}

// A Contact is where INITIAL_CONTACT stands for a kept tunnel. That is the only way to end its old SAs at the peer without their IKE keys.
type Contact int

// The stages. With the zero one, nothing has shown that the old SAs do harm.
const (
	ContactDue Contact = iota + 1
	// ContactMade is from when its connection's next IKE SA will bear it.
	ContactMade
	ContactImpossible
)
