package supervisor

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/pluto/plutotest"
	"pluto-supervisor/internal/status"
)

// This file plays the moves that edit the config and reload it.

// stepsOfAReload is more than pluto and the supervisor take for most reloads.
const stepsOfAReload = 80

// mishaps are what may come in the midst of a reload.
var mishaps = []verb{crash, crash, die, die, hang, netlinkFails, socketFails, reloadEdit, initiate, restart}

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
	s.untilAnswered("reload", func(to *supervisor) error {
		return to.reloader.Reload(context.Background(), status.ReloadOptions{}).Err()
	})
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
		s.noteHandover(r)
	})
	var others sync.WaitGroup
	if m.verb == reloadAmid {
		s.prepareMishap(r, m, &others)
	}
	s.orderReload()
	others.Wait()
	s.locked(func() {
		if m.verb == reloadEdit {
			s.checkNoStrayPassthrough()
			s.checkDefinition(r)
			s.noteLoaded()
		}
	})
}

// noteHandover comes before a running pluto lets go of a section's definition.
func (s *simulation) noteHandover(r role) {
	s.lastFault = time.Now()
	s.editedAt[r.name] = append(s.editedAt[r.name], time.Now())
	// Their peers are told, and call again.
	if r.kind == plutotest.Pool || r.kind == plutotest.Group {
		s.change(r.name, s.intents[r.name])
	}
	if r.kind == plutotest.Group {
		s.forgiveOpportunistic()
	}
	if in := s.intents[r.name]; in != nil && in.meantUp() {
		s.allowUp(r.name)
	}
}

// keepFiles returns a function that makes the config's files what they are now.
func (s *simulation) keepFiles() (restore func()) {
	var config map[string]plutotest.Definition
	s.locked(func() { config = maps.Clone(s.world.Config) })
	return func() {
		s.locked(func() { s.world.Config, s.world.Typo, s.world.Edits = config, false, s.world.Edits+1 })
	}
}

// crashOverDraft changes no intent. The operator then takes the edit back.
func (s *simulation) crashOverDraft(r role, m move) {
	s.awaitCalm()
	defer s.keepFiles()()
	s.locked(func() {
		s.world.Edits++
		s.world.Config[r.name], s.world.Typo = r.definition(m.variant), m.step%2 == 0
		if m.variant%6 == leftOut {
			delete(s.world.Config, r.name)
		}
		s.lastFault = time.Now()
		if m.step%3 == 0 {
			s.current.kill()
		}
		s.world.Daemon.Kill()
	})
	s.awaitCalm()
}

// reloadOrRevert makes an edit that the peer doesn't notice, unless it is away. What is taken back stays so through a crash.
func (s *simulation) reloadOrRevert(r role, m move) {
	s.awaitCalm()
	restore, isTheConfigs, wasAbsent := s.keepFiles(), false, false
	s.locked(func() {
		in := s.intents[r.name]
		if isTheConfigs = in != nil && !in.ofClient && r.kind == plutotest.Tunnel; !isTheConfigs {
			return
		}
		edited := s.world.Config[r.name]
		edited.Revision++
		s.world.Config[r.name], s.world.Edits = edited, s.world.Edits+1
		s.noteHandover(r)
		wasAbsent = s.world.Absent[r.peerAddr()]
		s.world.Absent[r.peerAddr()] = wasAbsent || m.variant%2 == 0
	})
	if !isTheConfigs {
		return
	}
	result := s.awaitSupervisor().supervisor.reloader.Reload(context.Background(), status.ReloadOptions{Wait: 5 * time.Second, Revert: true})
	s.locked(func() {
		s.world.Absent[r.peerAddr()], s.lastFault = wasAbsent, time.Now()
		if err := result.Err(); err != nil || len(result.Failed) == 0 && len(result.Reverted) > 0 {
			s.fail("a reload with a revert says %+v", result)
		}
		if len(result.Reverted) == 0 {
			s.takeSection(r)
			s.noteLoaded()
		} else if m.step%2 == 0 {
			s.world.Daemon.Kill()
		}
	})
	if len(result.Reverted) > 0 {
		s.awaitCalm()
		restore()
	}
}

func (s *simulation) prepareMishap(r role, m move, others *sync.WaitGroup) {
	steps := m.step
	switch m.mishap {
	case reloadEdit:
		others.Go(s.orderReload)
	case initiate:
		others.Go(func() { s.ask(cast[(m.role+1)%len(cast)], initiate) })
	case restart: // which an edit of "config setup" calls for
		s.locked(func() { s.world.Setup = fmt.Sprintf("edits=%d\n", s.world.Edits) })
	case socketFails:
		s.locked(func() { s.fuse, s.fault = 1+steps, func() { s.world.Unreachable = 1 } })
	case netlinkFails:
		s.locked(func() { s.fuse, s.fault = 1+steps, func() { s.netlinkErrors = 1 } })
	case flush:
		s.locked(func() { s.fuse, s.fault = 1+steps, func() { s.flushNow(true, false, false) } })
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
		if s.world.NoNamespaces { // pluto lets go of the last definition before it rejects this one
			s.noteHandover(r)
		}
	})
	result := s.awaitSupervisor().supervisor.reloader.Reload(context.Background(), status.ReloadOptions{})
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
