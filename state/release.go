package state

import (
	"errors"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

// Release removes at once what was kept for connections that a client has deleted or taken down, and their guards.
// With stayClosed, only the bridges and SAs go.
func (k *Keeper) Release(names []string, stayClosed bool) error {
	if len(names) == 0 {
		return nil
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	named := map[string]bool{}
	for _, name := range names {
		named[name] = true
	}
	// The ledger may not have the connections yet that pluto makes of a section.
	return k.release(func(name string) bool { return named[name] || named[Section(name)] }, stayClosed)
}

func (k *Keeper) release(released func(name string) bool, stayClosed bool) error {
	k.outdated++
	for _, hint := range k.takeNews().hints {
		if released(hint.Name) {
			k.condemned[hint.Out] = true
		}
	}
	var openings plan
	forgotten := map[xfrm.Key]siteRecord{}
	for key, record := range k.snap.sites {
		if !released(record.name) {
			continue
		}
		for _, id := range record.sas {
			k.condemned[id.SPI] = true
		}
		if !stayClosed {
			// If pluto keeps a trap there, the next survey guards it again.
			forgotten[key] = record
			delete(k.snap.sites, key)
			if record.mayBeLeft { // then pluto has not removed it, and the next survey must still know whose it is
				k.snap.sites[key] = siteRecord{name: record.name, mayBeLeft: true}
			}
			openings.add(append(deleteUnchangedAll(record.unaccounted), deletePolicy{withUser(key, guardUser)})...)
		}
	}
	err := k.releaseKept(released, stayClosed)
	if err = errors.Join(err, openings.apply(k.config.Kernel)); err != nil {
		k.snap.takeBack(forgotten)
		k.save()
	}
	return err
}

// DoubtPolicies notes that pluto may have forgotten any of its selectors, and left a trap or shunt there.
// The next survey finds out which.
func (k *Keeper) DoubtPolicies() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for key, record := range k.snap.sites {
		if !record.vacant && record.expires == 0 {
			record.mayBeLeft = true
			k.snap.sites[key] = record
		}
	}
}

func (k *Keeper) releaseKept(released func(name string) bool, stayClosed bool) error {
	var ids []tag
	for id, record := range k.snap.kept {
		if released(record.name) {
			ids = append(ids, id)
			record.upSinceDown = false
			record.discarded = record.discarded || !stayClosed // which lasts even if the kernel can't be read now
		}
	}
	if ids == nil {
		return nil
	}
	// A controller may delete a thousand connections in a row, so each must not cost a dump. To remove what has gone meanwhile does no harm.
	if k.groups == nil {
		v, err := k.look()
		if err != nil {
			return err
		}
		k.groups = v.kept
	}
	var removals plan
	for _, id := range ids {
		switch group := k.groups[id]; {
		case group == nil:
		case stayClosed:
			removals.add(group.dismantle()...)
		default:
			removals.add(k.snap.kept[id].discard(group)...)
		}
	}
	if err := removals.apply(k.config.Kernel); err != nil {
		return err
	}
	k.kept = withoutReleased(k.kept, released, stayClosed)
	return nil
}

// withoutReleased is the summary until Tend has looked again.
func withoutReleased(all []Kept, released func(name string) bool, stayClosed bool) []Kept {
	left := make([]Kept, 0, len(all))
	for _, k := range all {
		if released(k.Name) {
			if !stayClosed || k.Draining {
				continue
			}
			k.Bridged, k.SAs, k.Usage, k.Local, k.Peer = false, 0, nil, netip.Addr{}, netip.Addr{}
		}
		left = append(left, k)
	}
	return left
}

// Limit is for a pluto that has no successor. Its SAs get their time limit; its policies stay, with their guards, so it fails closed.
func (k *Keeper) Limit() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	b, err := k.bridger()
	if err != nil {
		return err
	}
	var p plan
	for _, s := range b.view.sites {
		t := b.view.tunnelAt(s)
		if b.borrows(s, t) {
			continue
		}
		record, recorded := k.snap.sites[s.key]
		if record.name == "" {
			record.name = b.owner(s, t)
		}
		if !t.whole || !recorded && record.name == "" && (s.guard == nil || !b.adopt) {
			continue
		}
		if record.guarded = true; s.guard == nil {
			p.add(put{guardFor(s.key)})
		}
		k.snap.sites[s.key] = record
		p.add(b.within(record.terms.lifetime).limitAll(t)...)
	}
	k.save()
	return p.apply(k.config.Kernel)
}

func (c clock) limitAll(t tunnel) []change {
	var changes []change
	for _, sa := range slices.Concat(t.outSAs, t.inSAs) {
		if l := c.limit(sa); l != sa.Lifetime {
			changes = append(changes, limitSA{sa.SAID, l})
		}
	}
	return changes
}

// Teardown removes all that a stopped pluto and we have left in the kernel, and says what that was. With dryRun it only says.
func (k *Keeper) Teardown(dryRun bool) ([]string, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !dryRun {
		k.stopQueueing()
	}
	b, err := k.bridger()
	if err != nil {
		return nil, err
	}
	var p plan
	for id, group := range b.view.kept {
		if k.snap.kept[id] != nil || b.adopt {
			p.add(k.snap.keep(id, "").discard(group)...)
		}
	}
	for id := range k.snap.listed {
		if sa, ok := b.view.sas[id]; ok {
			p.add(deleteSA{sa.SAID})
		}
	}
	b.view.addHalfMade()
	for _, s := range b.view.sites {
		t := b.view.tunnelAt(s)
		if b.borrows(s, t) {
			continue
		}
		if _, recorded := k.snap.sites[s.key]; recorded || b.adopt && s.guard != nil || b.owner(s, t) != "" {
			p.add(s.clear(t)...)
		} else if b.adopt && s.live != nil && isNeighbourHole(*s.live) {
			p.add(deletePolicy{s.key})
		}
	}
	for _, policies := range b.view.inbound {
		if b.adopt {
			p.add(deletePolicies(slices.DeleteFunc(policies, func(p *xfrm.Policy) bool { return !isNeighbourHole(*p) })...)...)
		}
	}
	var removed []string
	for _, c := range slices.Concat(p...) {
		removed = append(removed, c.String())
	}
	slices.Sort(removed)
	if removed = slices.Compact(removed); dryRun {
		return removed, nil
	}
	k.snap, k.kept = newSnapshot(), nil
	if k.config.Dir != "" {
		_ = os.Remove(k.path()) // it says nothing that the kernel doesn't contradict
	}
	return removed, p.apply(k.config.Kernel)
}

// clear removes SAs first and the guard last, so that traffic is dropped until the end.
func (s *site) clear(t tunnel) []change {
	changes := append(deleteSAs(t.outSAs, t.inSAs), deletePolicies(t.inbound...)...)
	for _, p := range []*xfrm.Policy{s.live, s.guard} {
		if p != nil {
			changes = append(changes, deletePolicy{p.Key})
		}
	}
	return changes
}

// isNeighbourHole recognises the policies by which every pluto lets IPv6 neighbour discovery pass.
// It leaves them to the flush at its exit.
func isNeighbourHole(p xfrm.Policy) bool {
	const solicitation, advertisement = 135, 136
	everything := netip.PrefixFrom(netip.IPv6Unspecified(), 0)
	return p.Src == everything && p.Dst == everything && p.Proto == unix.IPPROTO_ICMPV6 && p.Priority == 1 && !protects(p) &&
		(p.SrcPort == solicitation || p.SrcPort == advertisement)
}

// GuardAgain closes the selectors of those keys that were our guards' or bridges', after a flush has removed all of them.
func (k *Keeper) GuardAgain(keys []xfrm.Key) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	var p plan
	for _, key := range keys {
		if key.User == guardUser || key.User == bridgeUser {
			p.add(put{guardFor(key)})
		}
	}
	return p.apply(k.config.Kernel)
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
