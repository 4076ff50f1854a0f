package session

import (
	"context"
	"fmt"
	"slices"
	"time"

	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/supervisor/converge"
)

// This file sends a plan's initiates, at the pace that the planner sets.

// takesTurn reports whether an initiate waits until no other exchange is under way.
func (s *Session) takesTurn(a converge.Action) bool {
	return a.Turn.Rank == converge.Busy && !s.pacer.Overlaps(a.Turn, time.Now())
}

// initiateUntil returns the initiates that it has had no time for. It returns none if only a look at pluto's states can tell how to go on.
func (s *Session) initiateUntil(ctx context.Context, initiates []converge.Action, end time.Time) (left []converge.Action) {
	for len(initiates) > 0 && time.Now().Before(end) {
		first := initiates[0]
		s.pacer.awaitTurn(ctx, first.Turn)
		if s.mayHaveCalled(first) {
			initiates = initiates[1:]
			continue
		}
		began := time.Now()
		overlaps, n := s.pacer.Overlaps(first.Turn, began), s.pacer.Together(initiates, began)
		if at := slices.IndexFunc(initiates[:n], s.mayHaveCalled); at >= 0 {
			n = at
		}
		if at := slices.IndexFunc(initiates[:n], s.isOpportunistic); at >= 0 {
			n = max(at, 1) // such a one takes a run of whack, and goes alone
		}
		if ctx.Err() != nil || s.sendInitiates(ctx, initiates[:n], overlaps) != nil {
			return nil
		}
		initiates = initiates[n:]
		switch {
		case overlaps:
		case first.Turn.Rank == converge.Stopped:
			wait.Sleep(ctx, converge.LeastPace)
		default:
			goOn := s.pacer.awaitSA(ctx, first.Addr)
			if s.pacer.TookTurn(time.Since(began)); !goOn {
				return nil
			}
		}
	}
	return initiates
}

// sendInitiates doesn't wait for one answer before it sends the next request. A busy pluto takes a request only between its other
// work, so the window would never fill.
func (s *Session) sendInitiates(ctx context.Context, initiates []converge.Action, overlap bool) (err error) {
	tried, answered := time.Now(), 0
	took := func(i int, reply whack.Reply) {
		// Whatever else goes wrong leaves pluto trying by its own rules.
		var refusal error
		if reply.HasCode(whack.CodeNotListening) || reply.HasCode(whack.CodeUnknownName) {
			refusal = reply.Err()
		}
		s.planner.Took(initiates[i], tried, refusal)
		if overlap {
			s.pacer.takeNews() // the window goes by how long each exchange has taken
		}
		tried, answered = time.Now(), i+1
	}
	var requests []whack.Request
	for _, a := range initiates {
		s.announce(a)
		if overlap {
			s.pacer.Began(a.Addr, tried)
		}
		host := ""
		if c, _ := s.facts.Loaded.Get(a.Name); c.Template() {
			host = a.Addr.String()
		}
		requests = append(requests, s.protocol.Request(whack.Initiate, a.Name, host))
	}
	if !s.isOpportunistic(initiates[0]) {
		err = s.pluto.DoAll(ctx, requests, took)
	} else if err = s.whack(ctx, opportunisticInitiate(initiates[0])...); err == nil {
		took(0, "")
	}
	if err != nil {
		s.planner.Took(initiates[answered], tried, err)
	}
	return err
}

// mayHaveCalled reports whether an initiate is left to the next poll, because a template's peer may have brought its tunnel up since the last.
// Pluto would make a second instance for the same traffic. Libreswan 5 revives that for good, and each try removes policies of the first.
func (s *Session) mayHaveCalled(a converge.Action) bool {
	c, _ := s.facts.Loaded.Get(a.Name)
	return c.Template() && s.pacer.sincePoll[a.Addr]
}

func (s *Session) isOpportunistic(a converge.Action) bool {
	c, _ := s.facts.Loaded.Get(a.Name)
	return c.Opportunistic
}

// opportunisticInitiate gives whack's arguments for acting as if a packet had met the group's trap. Initiated by name,
// the connection would ask the peer for its whole subnet.
func opportunisticInitiate(a converge.Action) []string {
	t := a.Traffic
	args := []string{"--oppohere", t.Src.Addr().String(), "--oppothere", t.Dst.Addr().String(), "--asynchronous"}
	if t.Proto != 0 {
		args = append(args, "--oppoproto", fmt.Sprint(t.Proto), "--opposport", fmt.Sprint(t.SrcPort), "--oppodport", fmt.Sprint(t.DstPort))
	}
	return args
}
