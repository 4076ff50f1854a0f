package state

import (
	"errors"
	"net/netip"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// Release removes at once what was kept for connections that a client has deleted or taken down, and forgets their selectors.
// With stayClosed, only the bridges and SAs go. The guards follow when the ledger has the request too.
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
	return k.release(func(name string) bool { return named[name] || named[whack.Section(name)] }, stayClosed)
}

func (k *Keeper) release(released func(name string) bool, stayClosed bool) error {
	k.outdated++
	for _, hint := range k.takeNews().Hints {
		if released(hint.Name) {
			k.closing[hint.Out] = true
		}
	}
	var removals kernel.Plan
	orphans := map[xfrm.Key]string{}
	for key, record := range k.snap.Selectors {
		if !released(record.Name) {
			continue
		}
		for _, id := range record.SAs {
			k.closing[id.SPI] = true
		}
		if stayClosed {
			continue
		}
		// If pluto keeps a trap there, the next poll finds it again.
		delete(k.snap.Selectors, key)
		// That poll also decides whether another connection with the same subnets keeps them closed.
		for _, c := range k.latest.At(key) {
			if record.Guarded && !c.Shunt && !released(c.Name) && c.Name != record.Name {
				k.snap.Selectors[key] = kernel.SelectorRecord{Name: c.Name, Guarded: true}
			}
		}
		if record.MayBeOrphan { // then pluto has not removed it, and the next poll must still know whose it is
			k.snap.Selectors[key] = kernel.SelectorRecord{Name: record.Name, MayBeOrphan: true}
		}
		if record.Unaccounted != nil {
			orphans[key] = record.Name
			removals.Add(kernel.DeleteUnchangedAll(record.Unaccounted)...)
		}
	}
	err := errors.Join(k.releaseKept(released, stayClosed), removals.Apply(k.config.Kernel))
	if err != nil {
		k.snap.NoteOrphans(orphans)
		k.save()
	}
	return err
}

// DoubtPolicies notes that pluto may have forgotten any of its selectors, and left a trap or shunt there.
// The next poll finds out which.
func (k *Keeper) DoubtPolicies() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for key, record := range k.snap.Selectors {
		if !record.NoPolicy && record.Expires == 0 {
			record.MayBeOrphan = true
			k.snap.Selectors[key] = record
		}
	}
}

func (k *Keeper) releaseKept(released func(name string) bool, stayClosed bool) error {
	var ids []kernel.Tag
	for id, record := range k.snap.Kept {
		if released(record.Name) {
			ids = append(ids, id)
			record.UpSinceDown = false
			record.Discarded = record.Discarded || !stayClosed // which lasts even if the kernel can't be read now
		}
	}
	if ids == nil {
		return nil
	}
	// A controller may delete a thousand connections in a row, so each must not cost a dump. To remove what has gone meanwhile does no harm.
	if k.groups == nil {
		v, err := k.view()
		if err != nil {
			return err
		}
		k.groups = v.Kept
	}
	var removals kernel.Plan
	for _, id := range ids {
		switch group := k.groups[id]; {
		case group == nil:
		case stayClosed:
			removals.Add(group.Dismantle()...)
		default:
			removals.Add(k.snap.Kept[id].Discard(group)...)
		}
	}
	if err := removals.Apply(k.config.Kernel); err != nil {
		return err
	}
	k.kept = withoutReleased(k.kept, released, stayClosed)
	return nil
}

// withoutReleased is the summary until Retire has looked again.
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
