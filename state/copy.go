package state

import (
	"math"
	"slices"

	"pluto-supervisor/internal/xfrm"
)

// This file makes a tunnel's bridges: the copies of its policies, the tags of its SAs, and what becomes of the originals.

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
		policies = append(policies, &xfrm.Policy{Key: s.key, Priority: math.MaxUint32 - 1, Block: true})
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
