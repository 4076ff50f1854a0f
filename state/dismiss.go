package state

import (
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/kernel"
)

// This file ends the kept tunnels of a peer that a client has told pluto to get rid of. The running pluto knows nothing of those.

// Dismissed is what has come of that.
type Dismissed struct {
	// Ended are the kept tunnels that were the peer's. Unknown are those that may be: it is not known who their peer is.
	Ended, Unknown []bridge.Peering
}

// Dismiss removes a peer's bridges and old SAs at once. An error is the kernel's, and the keeper tries again.
func (k *Keeper) Dismiss(d whack.Dismissal) (result Dismissed, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.snap.Kept) == 0 {
		return result, nil
	}
	v, err := k.view()
	if err != nil {
		return result, err
	}

	var removals kernel.Plan
	for id, record := range k.snap.Kept {
		group := v.Kept[id]
		if group == nil || len(group.InSAs)+len(group.OutSAs) == 0 {
			continue
		}
		tunnel := bridge.Peering{Name: record.Name}
		tunnel.Local, tunnel.Peer = group.Hosts()
		switch peer := record.Terms.Peer; {
		case peer.HasID(d.ID), d.User != "" && d.User == peer.User, d.Addr == tunnel.Peer,
			d.Connection != "" && (d.Connection == record.Name || d.Connection == whack.Section(record.Name)):
			removals.Add(record.Discard(group)...)
			result.Ended = append(result.Ended, tunnel)
		case d.ID != "" && peer.ID == "", d.User != "" && peer == whack.Identity{}:
			result.Unknown = append(result.Unknown, tunnel)
		}
	}
	for _, tunnels := range [][]bridge.Peering{result.Ended, result.Unknown} {
		slices.SortFunc(tunnels, func(a, b bridge.Peering) int { return a.Peer.Compare(b.Peer) })
	}
	if len(removals) == 0 {
		return result, nil
	}
	k.outdated++
	k.save()
	return result, k.finish(v, removals)
}
