package bridge

import (
	"math"
	"slices"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// This file makes a tunnel's bridges: the copies of its policies, the tags of its SAs, and what becomes of the originals.

func (b *bridger) tagFor(s *kernel.Selector, t kernel.Tunnel) kernel.Tag {
	switch {
	case s.Bridge != nil:
		return kernel.TagOf(s.Bridge.Lifetime).ID()
	case s.Stale != nil:
		return kernel.TagOf(s.Stale.Lifetime) &^ kernel.TagAdopted
	case len(t.OutSAs) > 0 && b.tags[t.OutSAs[0].SAID] != 0:
		return b.tags[t.OutSAs[0].SAID]
	}
	// A tunnel that was narrowed keeps the tag of its first selector, where another connection may have a policy by now.
	mark := kernel.NewTag(s.Key)
	for isElsewhere(b.View.Kept[mark], s) {
		mark = mark.Next()
	}
	return mark
}

func isElsewhere(k *kernel.Kept, s *kernel.Selector) bool {
	return k != nil && len(k.Selectors) > 0 && !slices.Contains(k.Selectors, s)
}

// bridges copies a tunnel's policies to where the next pluto's traps and blocks can't displace them.
func (b *bridger) bridges(s *kernel.Selector, t kernel.Tunnel, mark kernel.Tag) []kernel.Change {
	outSAs, inSAs := t.OutSAs, t.InSAs
	if older := b.View.Kept[mark.ID()]; older != nil {
		outSAs, inSAs = slices.Concat(outSAs, older.OutSAs), slices.Concat(inSAs, older.InSAs)
	}
	b.tags[t.OutSAs[0].SAID] = mark.ID()
	generation, _ := inUse(outSAs, inSAs, b.moved)
	lifetime := mark.Lifetime()
	lifetime.HardAdd = b.BridgeSeconds(generationOf(kernel.Carriers(outSAs), generation))

	var changes []kernel.Change
	for _, p := range append(slices.Clone(t.Inbound), s.Live) {
		bridge := *p
		bridge.User, bridge.Lifetime = kernel.BridgeUser, lifetime
		if p.Dir == xfrm.Out {
			bridge.Templates = pinned(p.Templates, outSAs, generation)
		} else {
			bridge.Templates = inboundTemplates(p.Templates, inSAs, generation, b.shared[t.Peer])
		}
		if existing, ok := b.ranks[p.Key]; ok && existing <= p.Priority {
			bridge.Priority = existing
		} else if p.Priority > 0 && (mark.Has(kernel.TagAdopted) || !b.tiesAhead(p)) {
			bridge.Priority--
		}
		b.ranks[p.Key] = bridge.Priority
		changes = append(changes, kernel.Put{Policy: bridge})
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
	for i, in := range kernel.Carriers(inSAs) {
		if i == 0 && in.Packets > 0 || i > 0 && i < len(kernel.Carriers(outSAs)) && moved(in) {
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
func (b *bridger) tagSAs(t kernel.Tunnel, mark kernel.Tag) []kernel.Change {
	var changes []kernel.Change
	for i, sa := range slices.Concat(t.InSAs, t.OutSAs) {
		l := b.Limit(sa)
		l.SoftAdd, l.SoftPackets, l.SoftUse = 1, 1, uint64(mark.ID())
		if i < len(t.InSAs) {
			l.SoftUse |= uint64(kernel.TagInbound)
		}
		b.tags[sa.SAID] = mark.ID()
		changes = append(changes, kernel.LimitSA{SAID: sa.SAID, Lifetime: l})
	}
	return changes
}

// closures tags the dead pluto's policies as stale. Those of a tunnel become blocks, or their reqid would
// match another connection's new SA. A trap or a shunt does no harm, and stays what it is.
// An opportunistic shunt gets the time limit that its pluto would have kept.
func (b *bridger) closures(s *kernel.Selector, t kernel.Tunnel, mark kernel.Tag, expires uint64) []kernel.Change {
	policies := slices.Clone(t.Inbound)
	if s.Live != nil {
		policies = append(policies, s.Live)
	} else if s.Stale == nil {
		policies = append(policies, &xfrm.Policy{Key: s.Key, Priority: math.MaxUint32 - 1, Block: true})
	}
	var changes []kernel.Change
	for _, found := range policies {
		p := kernel.WithoutReqid(*found)
		p.Lifetime = mark.Lifetime()
		if kernel.IsTunnel(p) {
			p.Block, p.Templates = true, nil
		} else if expires != 0 {
			p.Lifetime.HardAdd = uint64(max(1, int64(expires)-b.Now.Unix()))
		}
		// Pluto may have put its policy for an edited definition ahead of the bridge from the earlier one.
		if bridge, ok := b.ranks[p.Key]; ok && bridge > p.Priority && kernel.IsProtective(p) {
			p.Priority = bridge + 1
		}
		// Among equals with one selector the kernel takes the first, and a replacement inherits its place.
		// So where the bridge could not go a step ahead, the policy leaves and comes back behind it.
		if bridge, ok := b.ranks[p.Key]; ok && bridge == p.Priority {
			changes = append(changes, kernel.DeletePolicy{Key: p.Key})
		}
		changes = append(changes, kernel.Put{Policy: p})
	}
	return changes
}
