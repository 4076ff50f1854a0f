package supervisor

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/xfrm"
)

// The second order comes at each step of the first in turn.
func TestARestartDuringAnotherIsCarriedOut(t *testing.T) {
	for _, version := range []libreswan.Version{"4.10", "5.2"} {
		for step, reached := 1, true; reached; step++ {
			var failure string
			dir := t.TempDir()
			synctest.Test(t, func(*testing.T) { reached, failure = removeAmidRestart(version, dir, step) })
			if failure != "" {
				t.Errorf("on %s at step %d: %s", version, step, failure)
			}
		}
	}
}

// removeAmidRestart removes a section and restarts, at that step of an earlier restart. It reports whether that has so many.
func removeAmidRestart(version libreswan.Version, dir string, step int) (reached bool, failure string) {
	s := newSimulation(version, dir, history{sections: []section{{site, autoStart}, {second, autoStart}}, traffic: true})
	s.startSupervisor(dir)
	s.awaitCalm()
	orders := s.awaitSupervisor().supervisor.orders
	subnet := cast[second].definition(autoStart).RemoteSubnet
	var others sync.WaitGroup
	removeAndRestart := func() {
		err := orders.restart(context.Background())
		s.locked(func() {
			policy := s.world.Kernel.Lookup(xfrm.Out, packetTo(subnet.Addr().Next()))
			if carries := policy != nil && !policy.Block && len(policy.Templates) > 0; err != nil || carries {
				s.fail("the restart returns %v, and the removed section has the policy %v", err, policy)
			}
		})
	}
	s.locked(func() {
		s.fuse, s.fault = step, func() {
			reached = true
			s.editSection(cast[second], leftOut)
			s.takeConfig()
			others.Go(removeAndRestart)
		}
	})
	s.restart(cast[site], move{verb: restart})
	s.locked(func() { s.fuse = 0 })
	others.Wait()
	s.awaitCalm()
	s.shutDown()
	return reached, s.failure
}

// Pluto's socket fails at each step of a reload in turn.
func TestAReloadThatCannotBeFinishedHasItsOwnCause(t *testing.T) {
	causes := map[status.Cause]int{}
	for step := range stepsOfAReload {
		dir := t.TempDir()
		synctest.Test(t, func(t *testing.T) {
			s := newSimulation("5.2", dir, history{sections: []section{{site, autoStart}}, traffic: true})
			s.startSupervisor(dir)
			s.play(move{verb: reloadAmid, role: site, variant: secondSubnet, mishap: socketFails, step: step})
			s.awaitCalm()
			for _, r := range s.status().Recoveries {
				causes[r.Cause]++
			}
			if s.shutDown(); s.failure != "" {
				t.Errorf("at step %d: %s", step, s.failure)
			}
		})
	}
	if len(causes) != 1 || causes[status.CauseReloadFailed] == 0 {
		t.Errorf("have the causes %v", causes)
	}
}

// A flush outdates a poll that is under way, as does a tunnel that comes up or is rekeyed while the kernel is read.
func TestAnOutdatedPollCostsAReloadNoRestart(t *testing.T) {
	for step := range stepsOfAReload {
		dir := t.TempDir()
		synctest.Test(t, func(t *testing.T) {
			s := newSimulation("5.2", dir, history{sections: []section{{site, autoStart}}})
			s.startSupervisor(dir)
			s.play(move{verb: reloadAmid, role: site, variant: secondSubnet, mishap: flush, step: step})
			s.awaitCalm()
			if recoveries := s.status().Recoveries; len(recoveries) > 0 {
				t.Errorf("a flush at step %d restarts pluto: %s", step, recoveries[0].Detail)
			}
			if s.shutDown(); s.failure != "" {
				t.Errorf("at step %d: %s", step, s.failure)
			}
		})
	}
}
