package supervisor

import (
	"context"
	"time"

	"pluto-supervisor/internal/pluto/plutotest"
	"pluto-supervisor/internal/status"
)

// This file plays an operator's maintenance of a tunnel.

// workingTunnel is what was asked of a role, if that is a tunnel which pluto has, alone on its subnets.
func (s *simulation) workingTunnel(r role) (in *asked) {
	s.awaitCalm()
	s.locked(func() {
		in = s.intents[r.name]
		if in == nil || r.kind != plutotest.Tunnel || in.fenced || !s.hasLoaded(in) || !s.world.Daemon.Oriented(r.name) || s.rivalOf(in) != nil {
			in = nil
		}
	})
	return in
}

// suspend leaves the intent as it was, but for the tunnel. In between, pluto must lack the connection whatever happens, and its traffic be closed.
func (s *simulation) suspend(r role, m move) {
	in := s.workingTunnel(r)
	if in == nil {
		return
	}
	s.locked(func() {
		s.change(r.name, in)
		s.suspended = r.name
	})
	order := func(what string, give func(*maintenance, context.Context, string) (status.Maintained, error)) {
		s.untilAnswered(what, func(to *supervisor) error {
			_, err := give(to.maintenance, context.Background(), r.name)
			return err
		})
	}
	order("suspend", (*maintenance).suspend)
	s.locked(func() {
		s.lastFault = time.Now()
		s.happen(r, move{verb: []verb{crash, die, hang, dial}[m.variant%4]})
	})
	s.awaitCalm()
	s.locked(func() {
		if _, loaded := s.world.Daemon.Definition(r.name); loaded {
			s.fail("%q is suspended and loaded", r.name)
		}
		for _, p := range s.probes {
			for _, dir := range directions {
				if in.covers(p.packet) && !p.mayPass && s.world.Kernel.PassesPlain(dir, p.packet) {
					s.fail("%q is suspended, and its traffic with %v passes in the clear (%v)", r.name, p.packet.Dst, dir)
				}
			}
		}
	})
	order("resume", (*maintenance).resume)
	s.locked(func() { s.suspended, s.lastFault = "", time.Now() })
}

// renew must cost nothing, whatever it answers.
func (s *simulation) renew(r role) {
	if s.workingTunnel(r) == nil {
		return
	}
	s.locked(func() { s.lastFault = time.Now() })
	_, _ = s.awaitSupervisor().supervisor.maintenance.renew(context.Background(), r.name, 10*time.Second)
}
