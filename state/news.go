package state

import (
	"maps"
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/guard"
)

// This file takes in what pluto's log and the kernel's events say.

// NoteEstablished passes on what pluto has logged.
func (k *Keeper) NoteEstablished(e whack.Established) {
	k.news.Lock()
	defer k.news.Unlock()
	k.news.Hints[e.Out] = e
}

// NoteInstalling names the connection whose SAs pluto is installing as the initiator, or none.
func (k *Keeper) NoteInstalling(name string) {
	k.news.Lock()
	defer k.news.Unlock()
	k.news.Installing = name
}

// NoteFlush says that somebody has flushed the policies, which is no sign of a demotion.
func (k *Keeper) NoteFlush() {
	k.news.Lock()
	defer k.news.Unlock()
	k.news.flushed = true
}

// NoteLostEvents says that a flush may have gone unseen.
func (k *Keeper) NoteLostEvents() {
	k.news.Lock()
	defer k.news.Unlock()
	k.news.losses++
}

// NoteDeaf says whether the watcher of events is down.
func (k *Keeper) NoteDeaf(deaf bool) {
	k.news.Lock()
	defer k.news.Unlock()
	k.news.deaf = deaf
}

// losses grows whenever events may have been lost, which without a watcher is between any two calls.
func (k *Keeper) losses() int {
	k.news.Lock()
	defer k.news.Unlock()
	if k.news.deaf {
		k.news.losses++
	}
	return k.news.losses
}

// inferFlush takes a kernel without any guard for flushed, if the event that would have said so may have been lost. A fence needs proof.
func (k *Keeper) inferFlush(dump xfrm.Dump) (flushed bool) {
	flushed = k.losses() != k.lossesSeen && !slices.ContainsFunc(dump.Policies, func(p xfrm.Policy) bool { return p.User == guard.User })
	if flushed {
		k.explainLosses()
	}
	return flushed
}

// takeNews enters a flush in the snapshot, and returns a copy of what was logged.
func (k *Keeper) takeNews() bridge.Logged {
	k.news.Lock()
	defer k.news.Unlock()
	if k.news.flushed {
		k.explainLosses()
		k.news.flushed, k.guards.flushed = false, true
		k.outdated++
	}
	return bridge.Logged{Hints: maps.Clone(k.news.Hints), Installing: k.news.Installing}
}
