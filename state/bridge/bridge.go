package bridge

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// A Death is a Look for when pluto has gone, or is to let go of some connections.
type Death struct {
	Look
	// Latest may be newer than the list of connections, and is there even if the kernel could never be read.
	Latest *whack.Loaded
	// Observed has the traps and shunts that the last poll has looked into, be they pluto's or not.
	Observed map[ObservedPolicy]bool
	// Adopt allows taking on what the snapshot doesn't know.
	Adopt bool
	// Unexplained has the selectors whose guards an earlier supervisor has left, and for which the intent has no reason.
	Unexplained map[xfrm.Key]bool
}

// A Bridging is what must happen between the death of one pluto and the start of the next.
type Bridging struct {
	Result
	// Fenced names the connections whose policies another process has deleted.
	Fenced []string
	// tunnels has the tunnel that each sequence of the plan is for, if it is for one.
	tunnels map[int]bridgedTunnel
}

// Build makes a dead pluto's tunnels safe from the next one.
func Build(d Death) Bridging {
	b := newBridger(d)
	b.run()
	return b.Bridging
}

// BuildFor is Build for the tunnels of some connections, which a running pluto is about to forget.
func BuildFor(d Death, names map[string]bool) Result {
	b := newBridger(d)
	for _, s := range b.View.Selectors {
		if names[b.Snap.Selectors[s.Key].Name] && b.View.TunnelAt(s).Whole {
			b.selector(s)
		}
	}
	return b.Result
}

type bridger struct {
	Death
	Bridging

	// placed has the SAs whose policies the last poll found.
	placed map[xfrm.SAID]bool
	shared map[netip.Addr]bool
	tags   map[xfrm.SAID]kernel.Tag // of the SAs handled so far; one SA can serve several selectors
	// ranks has each bridge's priority, by the key of the policy that it is a copy of.
	ranks map[xfrm.Key]uint32
	// byRank has all policies but bridges and guards.
	byRank map[rank][]*xfrm.Policy
}

type rank struct {
	dir      xfrm.Dir
	priority uint32
}

func newBridger(d Death) *bridger {
	b := &bridger{Death: d, Bridging: Bridging{Result: d.begin(), tunnels: map[int]bridgedTunnel{}}}
	b.placed = make(map[xfrm.SAID]bool, len(b.Snap.Selectors))
	for _, record := range b.Snap.Selectors {
		for _, id := range record.SAs {
			b.placed[id] = true
		}
	}
	b.shared, b.tags = b.View.SharedPeers(), make(map[xfrm.SAID]kernel.Tag, len(b.View.SAs))
	b.ranks, b.byRank = make(map[xfrm.Key]uint32, len(b.View.Policies)), map[rank][]*xfrm.Policy{}
	for i := range b.View.Policies {
		if p := &b.View.Policies[i]; p.User == kernel.BridgeUser {
			b.ranks[kernel.WithUser(p.Key, 0)] = p.Priority
		} else if p.User != kernel.GuardUser {
			b.byRank[rank{p.Dir, p.Priority}] = append(b.byRank[rank{p.Dir, p.Priority}], p)
		}
	}
	return b
}

func (b *bridger) run() {
	b.View.AddHalfMade()
	for key := range b.Snap.Selectors {
		b.View.Selector(key)
	}
	orphans, polled := slices.AppendSeq(loggedSAs(b.View, b.Hints), maps.Keys(b.Snap.Listed)), len(b.Snap.Selectors) > 0 || b.Loaded != nil
	b.Snap.Listed = map[xfrm.SAID]bool{}
	for _, s := range b.View.Selectors {
		orphans = append(orphans, b.selector(s)...)
	}
	if polled && b.Adopt {
		orphans = append(orphans, b.halfInstalled()...)
	}
	for _, id := range orphans {
		if sa, ok := b.View.SAs[kernel.Unmarked(id)]; ok && kernel.TagOf(sa.Lifetime) == 0 && b.tags[sa.SAID] == 0 {
			b.Plan.Add(kernel.DeleteSA{SAID: sa.SAID})
		}
	}
	for id := range b.View.Kept {
		if b.Adopt {
			b.Snap.Keep(id, "")
		}
	}
}

// halfInstalled finds the SAs that pluto added as it died, ahead of their policies: they have come since the last poll,
// have a reqid of its series, join us to one of its peers, and no policy uses them.
func (b *bridger) halfInstalled() []xfrm.SAID {
	suspects := map[kernel.Flow][]xfrm.SA{}
	for f, sas := range b.View.Flows {
		if kernel.InSeries(f.Reqid) && b.tags[sas[0].SAID] == 0 {
			suspects[f] = sas
		}
	}
	if len(suspects) == 0 {
		return nil
	}
	for _, p := range b.View.Policies {
		if p.User != kernel.BridgeUser && kernel.IsTunnel(p) {
			for _, f := range kernel.FlowsOf(p) {
				delete(suspects, f)
				delete(suspects, f.Reverse())
			}
		}
	}
	peers := map[[2]netip.Addr]bool{}
	for _, sa := range b.View.SAs {
		if kernel.TagOf(sa.Lifetime) != 0 || b.tags[sa.SAID] != 0 {
			peers[[2]netip.Addr{sa.Src, sa.Dst}] = true
		}
	}
	if b.Loaded != nil {
		for _, c := range b.Loaded.Connections {
			peers[[2]netip.Addr{c.Local.Host, c.Remote.Host}] = true
		}
	}
	var found []xfrm.SAID
	for f, sas := range suspects {
		if peers[[2]netip.Addr{f.Src, f.Dst}] || peers[[2]netip.Addr{f.Dst, f.Src}] {
			found = append(found, kernel.IDs(sas)...)
		}
	}
	return found
}

// selector plans for one selector, and returns the SAs that are of no use unless another selector has them.
func (b *bridger) selector(s *kernel.Selector) []xfrm.SAID {
	t := b.View.TunnelAt(s)
	record, recorded := b.Snap.Selectors[s.Key]
	if b.borrows(s, t) {
		return nil
	}
	if record.Name == "" {
		record.Name = b.owner(s, t)
	}
	mark := b.tagFor(s, t)
	b.Clock = b.Within(record.Terms.Lifetime)
	inherited := b.isMarkedByItsGuard(s) || s.Stale != nil || s.Bridge != nil && !kernel.TagOf(s.Bridge.Lifetime).Has(kernel.TagAdopted)
	orphans := slices.Concat(kernel.IDs(t.OutSAs), kernel.IDs(t.InSAs))
	switch {
	case s.Stale != nil && kernel.TagOf(s.Stale.Lifetime).Has(kernel.TagAdopted):
		return nil
	case !recorded && record.Name == "" && (!inherited || !b.Adopt):
		if b.Adopt && t.LooksLikePlutos() {
			b.Plan.Add(b.bridges(s, t, mark|kernel.TagTunnel|kernel.TagAdopted)...)
			b.Snap.Adopt(mark, s.Live, t)
		}
		return nil
	case s.Live == nil && !inherited && (!record.LossExplained || !record.Guarded):
		// Pluto removes SAs along with policies, and never the guard: with the SAs still there, it was someone else.
		if record.Guarded && !record.LossExplained && slices.ContainsFunc(record.SAs, b.View.Has) {
			b.Fenced = append(b.Fenced, record.Name)
		}
		delete(b.Snap.Selectors, s.Key)
		if wasPassthrough := recorded && !record.Guarded && record.Name != ""; wasPassthrough {
			t.Inbound = append(t.Inbound, b.View.InboundPassthroughs(s)...)
		}
		b.Plan.Add(kernel.DeletePolicies(t.Inbound...)...)
		return orphans
	}

	var changes []kernel.Change
	record.Guarded = s.Live == nil && (s.Stale == nil || kernel.IsProtective(*s.Stale)) || s.Live != nil && kernel.IsProtective(*s.Live)
	// A guard alone shows no tunnel, and neither does a record that is older than its connection's delete.
	hasLostItsPolicy := s.Live == nil && s.Stale == nil && slices.ContainsFunc(record.SAs, b.View.Has)
	if s.Bridge != nil || s.Live != nil && kernel.IsTunnel(*s.Live) || hasLostItsPolicy {
		mark |= kernel.TagTunnel
	}
	if t.Whole {
		changes = append(changes, b.bridges(s, t, mark)...)
	}
	if t.Whole || s.Bridge != nil {
		changes = append(changes, b.tagSAs(t, mark)...)
	}
	if t.Whole {
		b.tunnels[len(b.Plan)] = bridgedTunnel{t, mark, s.Live}
	}
	b.Plan.Add(append(changes, b.closures(s, t, mark, record.Expires)...)...)
	b.Snap.Selectors[s.Key] = kernel.SelectorRecord{Name: record.Name, Guarded: record.Guarded, Carries: t.Whole || s.Bridge != nil, Expires: record.Expires}
	// The trap that has come behind a bridge may be that of another connection with the same subnets.
	if earlier := b.Snap.Kept[mark.ID()]; earlier != nil && s.Bridge != nil && !t.Whole {
		record.Name = cmp.Or(earlier.Name, record.Name)
	}
	kept := b.Snap.Keep(mark, record.Name)
	kept.Discarded = kept.Discarded && s.Live == nil
	if t.Whole {
		// Only the supervisor that saw the request to take it down would know which SAs that was for.
		kept.UpSinceDown = b.Loaded != nil && !b.Closing[t.OutSAs[0].SPI]
		kept.Ends = time.Time{}
		kept.Terms = cmp.Or(record.Terms, kept.Terms)
	}
	return orphans
}

// borrows reports whether a selector is an administrator's, which sends more traffic through the SAs of one of pluto's tunnels.
func (b *bridger) borrows(s *kernel.Selector, t kernel.Tunnel) bool {
	_, recorded := b.Snap.Selectors[s.Key]
	if recorded || b.isMarkedByItsGuard(s) || s.Stale != nil || s.Bridge != nil || len(b.Loaded.At(s.Key)) > 0 {
		return false
	}
	return slices.ContainsFunc(t.OutSAs, func(sa xfrm.SA) bool { return b.placed[kernel.Unmarked(sa.SAID)] })
}

// isMarkedByItsGuard reports whether a guard shows that a selector is pluto's. One that the intent has put says nothing of
// a selector where pluto has never had a policy, or of another program's shunt there.
func (b *bridger) isMarkedByItsGuard(s *kernel.Selector) bool {
	_, recorded := b.Snap.Selectors[s.Key]
	isTunnelOrTrap := s.Live != nil && len(s.Live.Templates) > 0
	return s.Guard != nil && !b.LostGuards[s.Key] && (recorded || isTunnelOrTrap || b.Unexplained[s.Key])
}

// owner names the dead pluto's connection for a policy that it made too late for the snapshot.
func (b *bridger) owner(s *kernel.Selector, t kernel.Tunnel) string {
	if s.Live != nil && !b.Observed[Observe(*s.Live)] {
		if name, found := installer(b.Latest, *s.Live); found {
			return name
		}
	}
	for _, sa := range t.OutSAs {
		if hint, ok := b.Hints[sa.SPI]; ok {
			return hint.Name
		}
	}
	if sas := slices.Concat(t.OutSAs, t.InSAs); len(sas) > 0 && kernel.InSeries(sas[0].Reqid) {
		return b.Loaded.Claimant(s.Key, t.Local, t.Peer, "")
	}
	return ""
}

// loggedSAs finds the SAs of the Child SAs in pluto's log.
func loggedSAs(v *kernel.View, hints map[uint32]whack.Established) (found []xfrm.SAID) {
	spis := map[uint32]bool{}
	for _, hint := range hints {
		spis[hint.Out], spis[hint.In] = true, true
	}
	for id, sa := range v.SAs {
		if spis[id.SPI] && kernel.InSeries(sa.Reqid) {
			found = append(found, id)
		}
	}
	return found
}
