package state

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/xfrm"
)

// A bridger plans what must happen between the death of one pluto and the start of the next.
// It enters what it finds in the snapshot.
type bridger struct {
	clock
	view *view
	snap *snapshot
	// roster is the dead pluto's, or nil.
	roster *Roster
	// adopt allows taking on what the snapshot doesn't know.
	adopt bool
	// owner names the dead pluto's connection for a policy that it made too late for the snapshot.
	owner func(*site, tunnel) string
	// condemned has the SPIs of connections that a client has taken down.
	condemned map[uint32]bool
	// logged has the SAs that the dead pluto has told of only in its log.
	logged []xfrm.SAID
	// moved reports whether an SA has carried a packet since we last looked.
	moved func(xfrm.SA) bool
	// placed has the SAs whose policies the last survey found.
	placed map[xfrm.SAID]bool

	plan plan
	// tunnels has the tunnel that each sequence of the plan is for, if it is for one.
	tunnels map[int]bridgedTunnel
	fenced  []string
	shared  map[netip.Addr]bool
	tags    map[xfrm.SAID]tag // of the SAs handled so far; one SA can serve several selectors
	// ranks has each bridge's priority, by the key of the policy that it is a copy of.
	ranks map[xfrm.Key]uint32
	// byRank has all policies but bridges and guards.
	byRank map[rank][]*xfrm.Policy
}

type rank struct {
	dir      xfrm.Dir
	priority uint32
}

func (b *bridger) index() {
	b.shared, b.tags = b.view.sharedPeers(), make(map[xfrm.SAID]tag, len(b.view.sas))
	b.ranks, b.byRank = make(map[xfrm.Key]uint32, len(b.view.policies)), map[rank][]*xfrm.Policy{}
	for i := range b.view.policies {
		if p := &b.view.policies[i]; p.User == bridgeUser {
			b.ranks[withUser(p.Key, 0)] = p.Priority
		} else if p.User != guardUser {
			b.byRank[rank{p.Dir, p.Priority}] = append(b.byRank[rank{p.Dir, p.Priority}], p)
		}
	}
}

func (b *bridger) run() {
	b.index()
	b.tunnels = map[int]bridgedTunnel{}
	b.view.addHalfMade()
	for key := range b.snap.sites {
		b.view.site(key)
	}
	orphans, surveyed := slices.AppendSeq(b.logged, maps.Keys(b.snap.listed)), len(b.snap.sites) > 0 || b.roster != nil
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

// addHalfMade makes a site for each inbound tunnel policy that has none.
func (v *view) addHalfMade() {
	for _, policies := range v.inbound {
		for _, in := range policies {
			if isTunnel(*in) {
				v.site(mirror(in.Key))
			}
		}
	}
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
	inherited := s.guard != nil || s.stale != nil || s.bridge != nil && !tagOf(s.bridge.Lifetime).has(tagPresumed)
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
	if record.guarded && s.guard == nil {
		changes = append(changes, put{guardFor(s.key)})
	}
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
	b.snap.sites[s.key] = siteRecord{name: record.name, guarded: record.guarded, expires: record.expires}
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
	if recorded || s.guard != nil || s.stale != nil || s.bridge != nil || len(b.roster.at(s.key)) > 0 {
		return false
	}
	return slices.ContainsFunc(t.outSAs, func(sa xfrm.SA) bool { return b.placed[unmarked(sa.SAID)] })
}

func (v *view) has(id xfrm.SAID) bool {
	_, ok := v.sas[unmarked(id)]
	return ok
}

func ids(sas []xfrm.SA) []xfrm.SAID {
	var all []xfrm.SAID
	for _, sa := range sas {
		all = append(all, sa.SAID)
	}
	return all
}

func (b *bridger) tagFor(s *site, t tunnel) tag {
	switch {
	case s.bridge != nil:
		return tagOf(s.bridge.Lifetime).id()
	case s.stale != nil:
		return tagOf(s.stale.Lifetime) &^ tagPresumed
	case len(t.outSAs) > 0 && b.tags[t.outSAs[0].SAID] != 0:
		return b.tags[t.outSAs[0].SAID]
	}
	return newTag(s.key)
}

// bridges copies a tunnel's policies to where the next pluto's traps and blocks can't displace them.
func (b *bridger) bridges(s *site, t tunnel, mark tag) []change {
	outSAs, inSAs := t.outSAs, t.inSAs
	if older := b.view.kept[mark.id()]; older != nil {
		outSAs, inSAs = slices.Concat(outSAs, older.outSAs), slices.Concat(inSAs, older.inSAs)
	}
	b.tags[t.outSAs[0].SAID] = mark.id()
	generation, _ := inUse(outSAs, inSAs, b.moved)
	lifetime := mark.lifetime()
	lifetime.HardAdd = b.bridgeSeconds(generationOf(carriers(outSAs), generation))

	var changes []change
	for _, p := range append(slices.Clone(t.inbound), s.live) {
		bridge := *p
		bridge.User, bridge.Lifetime = bridgeUser, lifetime
		if p.Dir == xfrm.Out {
			bridge.Templates = pinned(p.Templates, outSAs, generation)
		} else {
			bridge.Templates = inboundTemplates(p.Templates, inSAs, generation, b.shared[t.peer])
		}
		if existing, ok := b.ranks[p.Key]; ok && existing <= p.Priority {
			bridge.Priority = existing
		} else if p.Priority > 0 && (mark.has(tagPresumed) || !b.tiesAhead(p)) {
			bridge.Priority--
		}
		b.ranks[p.Key] = bridge.Priority
		changes = append(changes, put{bridge})
	}
	return changes
}

// tiesAhead reports whether a copy of p one step ahead would tie with a policy that now takes precedence over it.
func (b *bridger) tiesAhead(p *xfrm.Policy) bool {
	return slices.ContainsFunc(b.byRank[rank{p.Dir, p.Priority - 1}], func(ahead *xfrm.Policy) bool { return p.Overlaps(ahead.Selector) })
}

// inUse says which generation of a tunnel's SAs the peer is known to have, counting back from the newest. That is the newest,
// unless its inbound SA is unused while an older one still receives. It isn't sure if none shows any sign.
func inUse(outSAs, inSAs []xfrm.SA, moved func(xfrm.SA) bool) (generation int, sure bool) {
	for i, in := range carriers(inSAs) {
		if i == 0 && in.Packets > 0 || i > 0 && i < len(carriers(outSAs)) && moved(in) {
			return i, true
		}
	}
	return 0, false
}

func generationOf(sas []xfrm.SA, generation int) xfrm.SA {
	if len(sas) == 0 {
		return xfrm.SA{}
	}
	return sas[min(generation, len(sas)-1)]
}

// pinned ties templates to one generation of SAs by SPI, since the next pluto deals the reqids anew.
func pinned(templates []xfrm.Template, sas []xfrm.SA, generation int) []xfrm.Template {
	templates = slices.Clone(templates)
	for i, t := range templates {
		sa := generationOf(slices.DeleteFunc(slices.Clone(sas), func(sa xfrm.SA) bool { return sa.Proto != t.Proto }), generation)
		if sa.SPI == 0 {
			continue
		}
		templates[i].SPI, templates[i].Reqid = sa.SPI, sa.Reqid
		if !t.Dst.IsUnspecified() {
			templates[i].Src, templates[i].Dst = sa.Src, sa.Dst
		}
	}
	return templates
}

// inboundTemplates lets in any SA from the peer's address, so that the old and the new both pass.
// Where several identities may share that address, they could then spoof each other, so it lets in only the old.
func inboundTemplates(templates []xfrm.Template, inSAs []xfrm.SA, generation int, shared bool) []xfrm.Template {
	if shared {
		return pinned(templates, inSAs, generation)
	}
	templates = slices.Clone(templates)
	for i := range templates {
		templates[i].Reqid = 0
	}
	return templates
}

// tagSAs gives the SAs their tag and time limit, and soft-expires them: the kernel then prefers
// any new SA with the same reqid, whatever the wall clock does.
func (b *bridger) tagSAs(t tunnel, mark tag) []change {
	var changes []change
	for i, sa := range slices.Concat(t.inSAs, t.outSAs) {
		l := b.limit(sa)
		l.SoftAdd, l.SoftPackets, l.SoftUse = 1, 1, uint64(mark.id())
		if i < len(t.inSAs) {
			l.SoftUse |= uint64(tagInbound)
		}
		b.tags[sa.SAID] = mark.id()
		changes = append(changes, limitSA{sa.SAID, l})
	}
	return changes
}

// closures tags the dead pluto's policies as stale. Those of a tunnel become blocks, or their reqid would
// match another connection's new SA. A trap or a shunt does no harm, and stays what it is.
// An opportunistic shunt gets the time limit that its pluto would have kept.
func (b *bridger) closures(s *site, t tunnel, mark tag, expires uint64) []change {
	policies := slices.Clone(t.inbound)
	if s.live != nil {
		policies = append(policies, s.live)
	} else if s.stale == nil {
		policies = append(policies, &xfrm.Policy{Key: s.key, Priority: guardPriority, Block: true})
	}
	var changes []change
	for _, found := range policies {
		p := withoutReqid(*found)
		p.Lifetime = mark.lifetime()
		if isTunnel(p) {
			p.Block, p.Templates = true, nil
		} else if expires != 0 {
			p.Lifetime.HardAdd = uint64(max(1, int64(expires)-b.now.Unix()))
		}
		// Pluto may have put its policy for an edited definition ahead of the bridge from the earlier one.
		if bridge, ok := b.ranks[p.Key]; ok && bridge > p.Priority && protects(p) {
			p.Priority = bridge + 1
		}
		// Among equals with one selector the kernel takes the first, and a replacement inherits its place.
		// So where the bridge could not go a step ahead, the policy leaves and comes back behind it.
		if bridge, ok := b.ranks[p.Key]; ok && bridge == p.Priority {
			changes = append(changes, deletePolicy{p.Key})
		}
		changes = append(changes, put{p})
	}
	return changes
}
