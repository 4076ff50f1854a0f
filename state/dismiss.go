package state

import (
	"slices"

	"pluto-supervisor/internal/whack"
)

// This file ends the kept tunnels of a peer that a client has told pluto to get rid of. The running pluto knows nothing of those.

// Dismissed is what has come of that.
type Dismissed struct {
	// Ended are the kept tunnels that were the peer's. Unknown are those that may be: it is not known who their peer is.
	Ended, Unknown []Peering
}

// Dismiss removes a peer's bridges and old SAs at once. An error is the kernel's, and the keeper tries again.
func (k *Keeper) Dismiss(d whack.Dismissal) (result Dismissed, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.snap.kept) == 0 {
		return result, nil
	}
	v, err := k.view()
	if err != nil {
		return result, err
	}

	var removals plan
	for id, record := range k.snap.kept {
		group := v.kept[id]
		if group == nil || len(group.inSAs)+len(group.outSAs) == 0 {
			continue
		}
		tunnel := Peering{Name: record.name}
		tunnel.Local, tunnel.Peer = group.hosts()
		switch peer := record.terms.peer; {
		case peer.HasID(d.ID), d.User != "" && d.User == peer.User, d.Addr == tunnel.Peer,
			d.Connection != "" && (d.Connection == record.name || d.Connection == Section(record.name)):
			removals.add(record.discard(group)...)
			result.Ended = append(result.Ended, tunnel)
		case d.ID != "" && peer.ID == "", d.User != "" && peer == whack.Identity{}:
			result.Unknown = append(result.Unknown, tunnel)
		}
	}
	for _, tunnels := range [][]Peering{result.Ended, result.Unknown} {
		slices.SortFunc(tunnels, func(a, b Peering) int { return a.Peer.Compare(b.Peer) })
	}
	if len(removals) == 0 {
		return result, nil
	}
	k.outdated++
	k.save()
	return result, k.finish(v, removals)
}
