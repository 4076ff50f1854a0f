package supervisor

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/pluto/plutotest"
)

// This file plays the moves that edit the config and reload it.

// stepsOfAReload is more than pluto and the supervisor take for most reloads.
const stepsOfAReload = 80

// mishaps are what may come in the midst of a reload.
var mishaps = []verb{crash, crash, die, die, hang, netlinkFails, socketFails, reload, initiate, restart}

// editSection gives a section another definition, or takes it out of the config. It reports whether that is a change.
func (s *simulation) editSection(r role, variant int) (changed bool) {
	before := s.world.Config[r.name]
	s.world.Edits++
	s.world.Config[r.name] = r.definition(variant)
	if variant%6 == leftOut {
		delete(s.world.Config, r.name)
	}
	if changed = s.world.Config[r.name] != before; changed {
		s.editedAt[r.name] = append(s.editedAt[r.name], time.Now())
	}
	return changed
}

// isOutdated reports whether the old SAs of an edited section may be coming to their end, which faults can put off.
func (s *simulation) isOutdated(name string) bool {
	return slices.ContainsFunc(s.editedAt[name], func(at time.Time) bool {
		return time.Since(at) > simulatedClaimTimeout-time.Second && time.Since(at) < simulatedClaimTimeout+time.Minute
	})
}

func (s *simulation) orderReload() {
	s.untilAnswered("reload", func(to *supervisor) error { return to.reloader.reload(context.Background(), false).Err() })
}

// reload changes the intent of the edited section alone.
func (s *simulation) reload(r role, m move) {
	s.awaitCalm()
	s.locked(func() {
		s.lastFault = time.Now()
		if !s.editSection(r, m.variant) {
			return
		}
		s.takeSection(r)
		// Their peers are told, and call again.
		if r.kind == plutotest.Pool || r.kind == plutotest.Group {
			s.change(r.name, s.intents[r.name])
		}
	})
	var others sync.WaitGroup
	if m.verb == reloadAmid {
		s.prepareMishap(r, m, &others)
	}
	s.orderReload()
	others.Wait()
	s.locked(func() {
		if m.verb == reload {
			s.checkNoStrayPassthrough()
			s.checkDefinition(r)
			s.noteLoaded()
		}
	})
}

func (s *simulation) prepareMishap(r role, m move, others *sync.WaitGroup) {
	steps := m.step
	switch m.mishap {
	case reload:
		others.Go(s.orderReload)
	case initiate:
		others.Go(func() { s.ask(cast[(m.role+1)%len(cast)], initiate) })
	case restart: // which an edit of "config setup" calls for
		s.locked(func() { s.world.Setup = fmt.Sprintf("edits=%d\n", s.world.Edits) })
	case socketFails:
		s.locked(func() { s.fuse, s.fault = 1+steps, func() { s.world.Unreachable = 1 } })
	case netlinkFails:
		s.locked(func() { s.fuse, s.fault = 1+steps, func() { s.netlinkErrors = 1 } })
	default:
		s.locked(func() {
			s.happen(r, move{verb: m.mishap, variant: 1}) // which arms the fault, and leaves it to come
			s.fuse = 1 + steps
		})
	}
}

// checkDefinition comes when a reload has returned.
func (s *simulation) checkDefinition(r role) {
	in := s.intents[r.name]
	have, loaded := s.world.Daemon.Definition(r.name)
	if in == nil && loaded || in != nil && have.RemoteSubnet != in.definition.RemoteSubnet {
		s.fail("after the reload, pluto has %q as %v", r.name, have)
	}
}

// reloadFaulty must cost nothing. The operator then takes the edit back.
func (s *simulation) reloadFaulty(r role, m move) {
	s.awaitCalm()
	var before plutotest.Definition
	var there, isTheConfigs bool
	s.locked(func() {
		before, there = s.world.Config[r.name]
		isTheConfigs = s.intents[r.name] == nil || s.intents[r.name].fromConfig
	})
	if !isTheConfigs {
		return
	}
	s.locked(func() {
		faulty := r.definition(m.variant)
		faulty.Faulty = true
		s.world.Edits++
		s.world.Config[r.name] = faulty
	})
	result := s.awaitSupervisor().supervisor.reloader.reload(context.Background(), false)
	s.locked(func() {
		if len(result.Refused) != 1 || result.Refused[0].Name != r.name {
			s.fail("a reload of a faulty section says %+v", result)
		}
		s.world.Edits++
		s.world.Config[r.name] = before
		if !there {
			delete(s.world.Config, r.name)
		}
	})
}
