package supervisor

import (
	"slices"
	"time"

	"pluto-supervisor/internal/pluto/plutotest"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/internal/xfrm/xfrmtest"
)

// This file plays the moves in which another process, a slow peer or a reboot meets the supervisor at a bad moment.

// flush is another process's, of the policies, the SAs or both. Its event may be lost.
func (s *simulation) flush(variant int) {
	// A supervisor that is killed before it has seen a flush takes it for a fence.
	s.awaitCalm()
	s.locked(func() { s.flushNow(variant%3 != 0, variant%3 != 1, variant%2 == 1) })
	s.checkAMomentLater()
	time.Sleep(settleTime)
}

func (s *simulation) flushNow(policies, sas, eventsLost bool) {
	s.note("another process flushes")
	kernel := &s.world.Kernel
	s.forgiveTunnels()
	s.eventsLost, s.lastFault = eventsLost, time.Now()
	if policies {
		kernel.Policies = nil
		s.excuseForAMoment()
		s.tellKernelEvent(xfrm.Event{Kind: xfrm.PoliciesFlushed})
	}
	if sas {
		kernel.SAs = nil
		s.tellKernelEvent(xfrm.Event{Kind: xfrm.SAsFlushed})
	}
	s.placeForeignState()
	s.eventsLost = false
}

func (s *simulation) checkAMomentLater() {
	time.Sleep(time.Millisecond)
	s.locked(s.checkPackets)
}

// flushAmid flushes the policies while pluto is frozen, or can't start, or at some step of the recovery from its crash.
func (s *simulation) flushAmid(m move) {
	s.awaitCalm()
	w := s.world
	flush := func() { s.flushNow(true, m.variant/3%3 == 0, m.variant >= 9) }
	s.locked(func() {
		s.lastFault = time.Now()
		switch m.variant % 3 {
		case 0:
			w.Daemon.Frozen, s.frozenAt = true, time.Now()
		case 1:
			w.Broken = true
			w.Daemon.Kill()
		case 2:
			s.fuse, s.fault = 1+m.step, flush
			w.Daemon.Kill()
		}
	})
	time.Sleep(time.Second)
	if m.variant%3 != 2 {
		s.locked(flush)
	}
	s.checkAMomentLater()
	s.locked(func() { w.Broken = false })
	s.awaitCalm()
}

// deleteTrap is another process's delete of a tunnel's trap, which leaves its guard.
func (s *simulation) deleteTrap(r role) {
	s.awaitCalm()
	s.locked(func() {
		in := s.intents[r.name]
		if in == nil || r.kind != plutotest.Tunnel || !in.routed() {
			return
		}
		key := xfrm.Key{Selector: in.definition.Selector(), Dir: xfrm.Out}
		isItsTrap := func(p xfrm.Policy) bool {
			return p.Key == key && len(p.Templates) > 0 && p.Templates[0].Dst.IsUnspecified()
		}
		if slices.ContainsFunc(s.world.Kernel.Policies, isItsTrap) {
			s.lastFault = time.Now()
			s.forgiveTunnels()
			_ = s.world.Kernel.DeletePolicy(key) // it is there
		}
	})
	time.Sleep(settleTime)
}

// demote is another process's delete of all the policies of a connection that is up, ours among them. That fences a client's connection
// for longer than its pluto lasts. The client then deletes it or asks for it again, or an operator restarts.
func (s *simulation) demote(r role, m move) {
	if r.kind != plutotest.Tunnel {
		return
	}
	if m.variant%2 == 0 {
		s.declare(r, move{verb: declare, variant: m.variant})
		s.ask(r, route)
	}
	s.ask(r, initiate)
	s.awaitCalm()
	var fenced bool
	isAlone := s.status().BridgedSAs == 0
	s.locked(func() {
		in := s.intents[r.name]
		if in != nil && isAlone && s.world.Daemon.HasTunnel(r.name) && s.rivalOf(in) == nil {
			fenced = in.ofClient
			s.deletePoliciesOf(in)
		}
	})
	s.awaitCalm()
	if !fenced {
		return
	}
	s.locked(func() { s.world.Daemon.Kill() })
	s.awaitCalm()
	switch m.variant % 3 {
	case 0:
		s.ask(r, remove)
	case 1:
		s.ask(r, initiate)
	case 2:
		s.restart(r, move{verb: restart})
	}
}

func (s *simulation) deletePoliciesOf(in *asked) {
	s.note("another process deletes the policies of %s", in.role.name)
	after, selector := *in, in.definition.Selector()
	after.fenced = in.ofClient
	s.forgiveTunnels()
	s.forgive(in.role.name)
	s.intents[in.role.name], s.lastFault, s.guardsHindered = &after, time.Now(), time.Now()
	s.excuseForAMoment()
	s.world.Kernel.Policies = slices.DeleteFunc(s.world.Kernel.Policies, func(p xfrm.Policy) bool {
		subnets := xfrm.Selector{Src: p.Src, Dst: p.Dst, Proto: p.Proto}
		isIts := subnets == selector || subnets == xfrmtest.Reverse(selector)
		if isIts {
			s.tellKernelEvent(xfrm.Event{Kind: xfrm.PolicyDeleted, Selector: p.Selector})
		}
		return isIts
	})
}

// crashAndDial has a peer call the next pluto before that has a tunnel of its own. Until the answer gets there, only the old SAs work.
func (s *simulation) crashAndDial(r role) {
	const answerTime = time.Second
	s.awaitCalm()
	w := s.world
	var dead *plutotest.Daemon
	done := false
	s.locked(func() {
		dead, done, s.lastFault = w.Daemon, !w.Daemon.Oriented(r.name), time.Now()
		dead.Kill()
	})
	for began := time.Now(); !done && time.Since(began) < 15*time.Second; time.Sleep(10 * time.Millisecond) {
		s.locked(func() {
			if done = w.Daemon != dead && w.Daemon.Oriented(r.name); done && !w.Daemon.HasTunnel(r.name) && r.kind == plutotest.Tunnel {
				s.allowUp(r.name)
				w.Daemon.DialFromAfar(r.name, r.peerAddr(), answerTime)
			}
		})
	}
	time.Sleep(answerTime)
}

// open is an operator's order for what edits have left closed.
func (s *simulation) open(r role) {
	s.locked(func() { s.openRemnants(r.name) })
	s.untilAnswered("open", func(to *supervisor) error {
		_, err := to.host.store.Open(r.name)
		return err
	})
}

// reboot leaves only the config and the state directory. With an odd variant, pluto can't start for a while after it.
func (s *simulation) reboot(variant int) {
	s.awaitCalm()
	w := s.world
	s.locked(func() {
		s.forgiveAll()
		s.current.killWith("guards", "config")
		w.Kernel.Policies, w.Kernel.SAs, w.Broken, s.lastFault = nil, nil, variant%2 == 1, time.Now()
		s.placeForeignState()
		s.excuseForAMoment()
		s.guardsHindered = time.Now().Add(restartTime + time.Millisecond - retryTime) // the next supervisor gets a moment, and no more
		clear(w.LeftRouted)
		for name, in := range s.intents {
			s.intents[name] = &asked{role: in.role, definition: in.definition, fromConfig: true}
			if in.ofClient {
				s.change(name, nil)
			}
		}
		for _, r := range s.shadowing {
			s.leaveShadowedRemnants(r)
		}
		clear(s.shadowing)
		s.takeConfig()
	})
	time.Sleep(restartTime + time.Millisecond)
	s.checkAMomentLater()
	s.locked(func() { w.Broken = false })
	s.awaitCalm()
}

// endRivalry leaves one of two connections with the same subnets, since pluto can't serve both. The other must then get its turn.
func (s *simulation) endRivalry(loser role) {
	var in *asked
	s.locked(func() {
		if in = s.intents[loser.name]; in != nil && s.rivalOf(in) == nil {
			in = nil
		}
	})
	switch {
	case in == nil:
	case in.fromConfig:
		s.reload(loser, move{verb: reloadEdit, variant: leftOut})
	default:
		s.ask(loser, remove)
	}
}

func (s *simulation) rivalOf(in *asked) *asked {
	for _, other := range s.intents {
		if other != in && other.definition.Selector() == in.definition.Selector() {
			return other
		}
	}
	return nil
}
