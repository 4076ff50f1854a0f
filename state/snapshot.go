package state

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// A snapshot says which kernel objects are whose. It holds no key.
// Without its file, the guards and tags in the kernel say nearly as much, but for the names.
type snapshot struct {
	sites map[xfrm.Key]siteRecord
	kept  map[tag]*keptRecord
	// listed has the SAs that pluto last listed, and foreign those that were there and that it didn't. They are replaced, never changed.
	listed, foreign map[xfrm.SAID]bool
	// queueing is set while we have the kernel queue outbound packets without an SA, which it is otherwise to drop.
	queueing bool

	// saved and savedSize are the checksum and the length of what we last wrote.
	saved     []byte
	savedSize int64
}

// A siteRecord is an outbound selector of pluto's.
type siteRecord struct {
	name  string
	sas   []xfrm.SAID
	terms terms
	// guarded is set if it is to be closed, as it is unless pluto has a passthrough there. carries is set while it has SAs or a bridge.
	guarded, carries bool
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

// noteOrphans is for when the kernel may have refused to remove policies that no pluto knows of. The next survey finds them again.
func (s *snapshot) noteOrphans(names map[xfrm.Key]string) {
	for key, name := range names {
		s.sites[key] = siteRecord{name: name, mayBeLeft: true}
	}
}

// clone returns a snapshot that can be changed apart from this one.
func (s *snapshot) clone() *snapshot {
	c := *s
	c.sites, c.kept = maps.Clone(s.sites), make(map[tag]*keptRecord, len(s.kept))
	for id, record := range s.kept {
		r, p := *record, record.presumed
		r.presumed = presumedObjects{slices.Clip(p.Out), slices.Clip(p.In), slices.Clip(p.Policies)}
		r.unfinished = slices.Clip(r.unfinished)
		c.kept[id] = &r
	}
	return &c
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

// keepSAs enters a tunnel's SAs, the outbound one first, as kept without a bridge. They go at the next opportunity.
func (s *snapshot) keepSAs(key xfrm.Key, name string, sas []xfrm.SAID) {
	p := &s.keep(newTag(key), name).presumed
	for _, id := range sas {
		if id.Dst == sas[0].Dst {
			p.Out = append(p.Out, id)
		} else {
			p.In = append(p.In, id)
		}
	}
}

func (s *snapshot) noteUntagged(key xfrm.Key) {
	if record, recorded := s.sites[key]; recorded {
		record.mayBeLeft = true
		s.sites[key] = record
	}
}

// keepUnseen is for when the kernel can't even be read.
func (s *snapshot) keepUnseen() {
	for key, record := range s.sites {
		if len(record.sas) > 0 {
			s.keepSAs(key, record.name, record.sas)
		}
		s.noteUntagged(key)
	}
}

// endBy reports whether that brings the end of the SAs forward.
func (r *keptRecord) endBy(latest time.Time) (sooner bool) {
	if sooner = r.ends.IsZero() || latest.Before(r.ends); sooner {
		r.ends = latest
	}
	return sooner
}
