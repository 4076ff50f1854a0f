package state

import (
	"errors"

	"pluto-supervisor/internal/whack"
)

// A Store keeps the ledger and the kernel in step. The kernel always comes first: if the supervisor is killed between
// the two, the client has heard no success, and the connection comes back as it was.
type Store struct {
	Ledger *Ledger
	Keeper *Keeper
}

// Enact releases what a request has ended, and records the request. An error is the kernel's, and the keeper tries again.
func (s Store) Enact(t Told) error {
	var err error
	unrouted := t.Ops.Has(whack.Unroute) && t.Reply.Err() == nil
	if (t.Ops.Has(whack.Delete|whack.Down) || unrouted) && !t.Ops.Has(whack.Add) {
		var opened, stillRouted []string
		reached := s.Ledger.Reach(t.Name)
		// An unroute leaves tunnels alone. To release a section is to release all that was made of it, so it counts as up if any of that is.
		up := map[string]bool{}
		for _, e := range reached {
			if len(e.Peers) > 0 {
				up[e.Name], up[Section(e.Name)] = true, true
			}
		}
		for _, e := range reached {
			if e.WantsRoute() && !t.Ops.Has(whack.Delete) && !unrouted {
				stillRouted = append(stillRouted, e.Name)
			} else if t.Ops.Has(whack.Delete|whack.Down) || !up[e.Name] {
				opened = append(opened, e.Name)
			}
		}
		err = errors.Join(s.Keeper.Release(opened, false), s.Keeper.Release(stillRouted, true))
	}
	s.Ledger.Record(t)
	return err
}

// Forget drops connections from the ledger, and with release, what is kept for them from the kernel.
func (s Store) Forget(names []string, release bool) (err error) {
	gone := map[string]bool{}
	var reached []string
	for _, name := range names {
		for _, e := range s.Ledger.Reach(name) {
			gone[e.Name] = true
			reached = append(reached, e.Name)
		}
	}
	if len(gone) == 0 {
		return nil
	}
	if release {
		err = s.Keeper.Release(reached, false)
	}
	s.Ledger.Revise(func(e *Entry) bool { return !gone[e.Name] })
	return err
}

// Fence holds back connections whose policies another process has deleted, and returns those for which that is news.
// What the config says, it says again at every start, so its connections are never fenced.
func (s Store) Fence(names []string) (fenced []string) {
	s.Ledger.Update(names, func(e *Entry) {
		if e.Origin != FromConfig && !e.Fenced {
			e.Fenced = true
			fenced = append(fenced, e.Name)
		}
	})
	return fenced
}
