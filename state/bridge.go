package state

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// A Death is a Look for when pluto has gone, or is to let go of some connections.
type Death struct {
	Look
	// latest may be newer than the roster, and is there even if the kernel could never be read.
	latest *Roster
	// sighted has the traps and shunts that the last survey has looked into, be they pluto's or not.
	sighted map[sighting]bool
	// adopt allows taking on what the snapshot doesn't know.
	adopt bool
	// unexplained has the selectors whose guards an earlier supervisor has left, and for which the intent has no reason.
	unexplained map[xfrm.Key]bool
}

// A Bridging is what must happen between the death of one pluto and the start of the next.
type Bridging struct {
	Result
	// fenced names the connections whose policies another process has deleted.
	fenced []string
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
	for _, s := range b.view.sites {
		if names[b.snap.sites[s.key].name] && b.view.tunnelAt(s).whole {
			b.site(s)
		}
	}
	return b.Result
}

type bridger struct {
	Death
	Bridging

	// placed has the SAs whose policies the last survey found.
	placed map[xfrm.SAID]bool
	shared map[netip.Addr]bool
	tags   map[xfrm.SAID]tag // of the SAs handled so far; one SA can serve several selectors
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
	b.placed = make(map[xfrm.SAID]bool, len(b.snap.sites))
	for _, record := range b.snap.sites {
		for _, id := range record.sas {
			b.placed[id] = true
		}
	}
	b.shared, b.tags = b.view.sharedPeers(), make(map[xfrm.SAID]tag, len(b.view.sas))
	b.ranks, b.byRank = make(map[xfrm.Key]uint32, len(b.view.policies)), map[rank][]*xfrm.Policy{}
	for i := range b.view.policies {
		if p := &b.view.policies[i]; p.User == bridgeUser {
			b.ranks[withUser(p.Key, 0)] = p.Priority
		} else if p.User != guardUser {
			b.byRank[rank{p.Dir, p.Priority}] = append(b.byRank[rank{p.Dir, p.Priority}], p)
		}
	}
	return b
}

func (b *bridger) run() {
	b.view.addHalfMade()
	for key := range b.snap.sites {
		b.view.site(key)
	}
	orphans, surveyed := slices.AppendSeq(loggedSAs(b.view, b.hints), maps.Keys(b.snap.listed)), len(b.snap.sites) > 0 || b.roster != nil
	b.snap.listed = map[xfrm.SAID]bool{}
	for _, s := range b.view.sites {
		orphans = append(orphans, b.site(s)...)
	}
	if surveyed && b.adopt {
		orphans = append(orphans, b.halfInstalled()...)
	}
	for _, id := range orphans {
		if sa, ok := b.view.sas[unmarked(id)]; ok && tagOf(sa.Lifetime) == 0 && b.tags[sa.SAID] == 0 {
			b.plan.add(deleteSA{sa.SAID})
		}
	}
	for id := range b.view.kept {
		if b.adopt {
			b.snap.keep(id, "")
		}
	}
}

// halfInstalled finds the SAs that pluto added as it died, ahead of their policies: they have come since the last survey,
// have a reqid of its series, join us to one of its peers, and no policy uses them.
func (b *bridger) halfInstalled() []xfrm.SAID {
	suspects := map[flow][]xfrm.SA{}
	for f, sas := range b.view.flows {
		if inSeries(f.reqid) && b.tags[sas[0].SAID] == 0 {
			suspects[f] = sas
		}
	}
	if len(suspects) == 0 {
		return nil
	}
	for _, p := range b.view.policies {
		if p.User != bridgeUser && isTunnel(p) {
			for _, f := range flowsOf(p) {
				delete(suspects, f)
				delete(suspects, f.reverse())
			}
		}
	}
	peers := map[[2]netip.Addr]bool{}
	for _, sa := range b.view.sas {
		if tagOf(sa.Lifetime) != 0 || b.tags[sa.SAID] != 0 {
			peers[[2]netip.Addr{sa.Src, sa.Dst}] = true
		}
	}
	if b.roster != nil {
		for _, c := range b.roster.Connections {
			peers[[2]netip.Addr{c.Local.Host, c.Remote.Host}] = true
		}
	}
	var found []xfrm.SAID
	for f, sas := range suspects {
		if peers[[2]netip.Addr{f.src, f.dst}] || peers[[2]netip.Addr{f.dst, f.src}] {
			found = append(found, ids(sas)...)
		}
	}
	return found
}

// site plans for one selector, and returns the SAs that are of no use unless another selector has them.
func (b *bridger) site(s *site) []xfrm.SAID {
	t := b.view.tunnelAt(s)
	record, recorded := b.snap.sites[s.key]
	if b.borrows(s, t) {
		return nil
	}
	if record.name == "" {
		record.name = b.owner(s, t)
	}
	mark := b.tagFor(s, t)
	b.clock = b.within(record.terms.lifetime)
	inherited := b.isMarkedByItsGuard(s) || s.stale != nil || s.bridge != nil && !tagOf(s.bridge.Lifetime).has(tagPresumed)
	orphans := slices.Concat(ids(t.outSAs), ids(t.inSAs))
	switch {
	case s.stale != nil && tagOf(s.stale.Lifetime).has(tagPresumed):
		return nil
	case !recorded && record.name == "" && (!inherited || !b.adopt):
		if b.adopt && t.looksLikePlutos() {
			b.plan.add(b.bridges(s, t, mark|tagTunnel|tagPresumed)...)
			b.snap.presume(mark, s.live, t)
		}
		return nil
	case s.live == nil && !inherited && (!record.excused || !record.guarded):
		// Pluto removes SAs along with policies, and never the guard: with the SAs still there, it was someone else.
		if record.guarded && !record.excused && slices.ContainsFunc(record.sas, b.view.has) {
			b.fenced = append(b.fenced, record.name)
		}
		delete(b.snap.sites, s.key)
		b.plan.add(deletePolicies(t.inbound...)...)
		return orphans
	}

	var changes []change
	record.guarded = s.live == nil && (s.stale == nil || protects(*s.stale)) || s.live != nil && protects(*s.live)
	if s.bridge != nil || s.live != nil && isTunnel(*s.live) || s.live == nil && s.stale == nil && (!recorded || len(record.sas) > 0) {
		mark |= tagTunnel
	}
	if t.whole {
		changes = append(changes, b.bridges(s, t, mark)...)
	}
	if t.whole || s.bridge != nil {
		changes = append(changes, b.tagSAs(t, mark)...)
	}
	if t.whole {
		b.tunnels[len(b.plan)] = bridgedTunnel{t, mark, s.live}
	}
	b.plan.add(append(changes, b.closures(s, t, mark, record.expires)...)...)
	b.snap.sites[s.key] = siteRecord{name: record.name, guarded: record.guarded, carries: t.whole || s.bridge != nil, expires: record.expires}
	kept := b.snap.keep(mark, record.name)
	kept.discarded = kept.discarded && s.live == nil
	if t.whole {
		// Only the supervisor that saw the request to take it down would know which SAs that was for.
		kept.upSinceDown = b.roster != nil && !b.condemned[t.outSAs[0].SPI]
		kept.ends = time.Time{}
		kept.terms = cmp.Or(record.terms, kept.terms)
	}
	return orphans
}

// borrows reports whether a site is an administrator's, which sends more traffic through the SAs of one of pluto's tunnels.
func (b *bridger) borrows(s *site, t tunnel) bool {
	_, recorded := b.snap.sites[s.key]
	if recorded || b.isMarkedByItsGuard(s) || s.stale != nil || s.bridge != nil || len(b.roster.at(s.key)) > 0 {
		return false
	}
	return slices.ContainsFunc(t.outSAs, func(sa xfrm.SA) bool { return b.placed[unmarked(sa.SAID)] })
}

// isMarkedByItsGuard reports whether a guard shows that a selector is pluto's. One that the intent has put says nothing of
// a selector where pluto has never had a policy, or of another program's shunt there.
func (b *bridger) isMarkedByItsGuard(s *site) bool {
	_, recorded := b.snap.sites[s.key]
	isTunnelOrTrap := s.live != nil && len(s.live.Templates) > 0
	return s.guard != nil && !b.lostGuards[s.key] && (recorded || isTunnelOrTrap || b.unexplained[s.key])
}

// owner names the dead pluto's connection for a policy that it made too late for the snapshot.
func (b *bridger) owner(s *site, t tunnel) string {
	if s.live != nil && !b.sighted[sightingOf(*s.live)] {
		if name, found := installer(b.latest, *s.live); found {
			return name
		}
	}
	for _, sa := range t.outSAs {
		if hint, ok := b.hints[sa.SPI]; ok {
			return hint.Name
		}
	}
	if sas := slices.Concat(t.outSAs, t.inSAs); len(sas) > 0 && inSeries(sas[0].Reqid) {
		return b.roster.claimant(s.key, t.local, t.peer, "")
	}
	return ""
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
