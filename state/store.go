package state

import (
	"errors"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
)

// A Store keeps the ledger and the kernel in step. What is kept goes first: if the supervisor is killed between
// the two, the client has heard no success, and the connection comes back as it was. The guards follow the ledger, and so go last.
type Store struct {
	Ledger *intent.Ledger
	Keeper *Keeper
	// Applied is the config that the ledger's entries from the config go by.
	Applied *intent.Applied
}

// Enact releases what a request has ended, and records the request. An error is the kernel's, and the keeper tries again.
func (s Store) Enact(t intent.Request) error {
	var err error
	unrouted := t.Ops.Has(whack.Unroute) && t.Reply.Err() == nil
	if (t.Ops.Has(whack.Delete|whack.Down) || unrouted) && !t.Ops.Has(whack.Add) {
		var opened, stillRouted []string
		reached := s.Ledger.Reach(t.Name)
		// An unroute leaves tunnels alone. To release a section is to release all that was made of it, so it counts as up if any of that is.
		up := map[string]bool{}
		for _, e := range reached {
			if len(e.Peers) > 0 {
				up[e.Name], up[whack.Section(e.Name)] = true, true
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
	if t.Ops.Has(whack.Delete | whack.Down | whack.Unroute | whack.Replace) {
		done, guardErr := s.Keeper.GuardUnlessBusy()
		err = errors.Join(err, s.guardLaterUnless(done, guardErr))
	}
	return err
}

// Guard makes the guards follow the ledger before it returns. An error is the kernel's.
func (s Store) Guard() error { return s.guardLaterUnless(s.Keeper.Guard(false)) }

func (s Store) guardLaterUnless(done bool, err error) error {
	if !done {
		s.Ledger.GuardsChanged().Send()
	}
	return err
}

// Enrol enters pluto's connections in the ledger, and closes those that are to be.
func (s Store) Enrol(conns *whack.Loaded, autos map[string]libreswan.Auto) error {
	s.Keeper.NoteLoaded(conns)
	s.Ledger.Enrol(conns, autos)
	return s.Guard()
}

// Open lets the traffic pass that an edit has left closed of a connection or a section, and says what that was.
func (s Store) Open(name string) ([]intent.Closed, error) {
	// If a crash has found the edit, the connection's bridge still waits to be claimed, and would go on taking its packets.
	var gone []string
	for _, c := range s.Ledger.ClosedOf(name) {
		if _, stays := s.Ledger.Get(c.Name); !stays {
			gone = append(gone, c.Name)
		}
	}
	err := s.Keeper.Release(gone, false)
	opened := s.Ledger.Open(name)
	return opened, errors.Join(err, s.Guard())
}

// Forget drops connections that the config no longer has from the ledger, and with release, what is kept for them from the kernel.
// What they had closed stays so.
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
	s.Ledger.KeepClosed(func(name string) bool { return gone[name] })
	if release {
		err = s.Keeper.Release(reached, false)
	}
	s.Ledger.Revise(func(e *intent.Entry) bool { return !gone[e.Name] })
	return errors.Join(err, s.Guard())
}

// Fence holds back connections whose policies another process has deleted, and returns those for which that is news.
// What the config says, it says again at every start, so its connections are never fenced.
func (s Store) Fence(names []string) (fenced []string) {
	s.Ledger.Update(names, func(e *intent.Entry) {
		if e.Origin != intent.FromConfig && !e.Fenced {
			e.Fenced = true
			fenced = append(fenced, e.Name)
		}
	})
	if fenced != nil {
		_ = s.Guard() // which is tried again
	}
	return fenced
}
