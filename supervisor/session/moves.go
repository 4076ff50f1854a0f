package session

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
)

// This file gives pluto the connections of a peer that has moved. No request changes an address, so each is defined anew,
// and Libreswan looks the name up itself. That comes only after a lookup of ours has been answered.

var (
	errUnreadable = errors.New("its definition has the old address, and can't be read again: declare it again")
	errEdited     = errors.New("its definition has been edited too: apply that edit")
)

// followMoves carries out all of a plan's moves in one turn, since one definition can stand for several connections.
func (s *Session) followMoves(ctx context.Context, actions []converge.Action) {
	loads := map[string]converge.Action{}
	var restart converge.Action
	for _, a := range actions {
		definitions, err := s.movedDefinitions(ctx, a)
		var confirmed converge.Action
		if err == nil {
			confirmed, err = s.planner.ConfirmMove(a, s.obstacleToMove(a.Name), time.Now())
		}
		if confirmed.Op == status.ActionRestart {
			restart = confirmed
		}
		s.planner.Took(a, time.Now(), err)
		if err != nil {
			s.config.Log.Warn("can't follow a peer to its new address", "connection", a.Name, "reason", a.Reason, "error", err)
			continue
		}
		for name, requests := range definitions {
			a.Name, a.Requests = name, requests
			loads[name] = a
		}
	}
	if restart.Op != "" {
		s.config.Board.Metrics.Repaired(status.ActionRestart)
		s.replacePluto(ctx, restart.Cause, restart.Reason)
		return
	}
	for _, name := range slices.Sorted(maps.Keys(loads)) {
		if err := s.loadMoved(ctx, loads[name]); err != nil {
			s.config.Log.Warn("an action has failed", "action", string(status.ActionLoad), "connection", name, "error", err)
		}
	}
}

// obstacleToMove says why a connection can't be defined anew in this pluto, if it can't.
func (s *Session) obstacleToMove(name string) (reason string) {
	c, _ := s.facts.Loaded.Get(name)
	if !c.Routed {
		return ""
	}
	reason, _ = Turn{s}.Obstacle(converge.Handover{Interrupted: []whack.Connection{c}})
	return reason
}

// movedDefinitions returns the requests, by name, that give a connection its peer's new address. A client's go into the ledger too.
func (s *Session) movedDefinitions(ctx context.Context, a converge.Action) (map[string][][]byte, error) {
	ledger, section := s.config.Store.Ledger, whack.Section(a.Name)
	for _, name := range []string{a.Name, section} {
		if e, _ := ledger.Get(name); len(e.Requests) > 0 {
			requests, err := s.recordAgain(ctx, e, a)
			if err == nil {
				ledger.Update([]string{name}, func(e *intent.Entry) { e.Requests = requests })
			}
			return map[string][][]byte{name: requests}, err
		}
	}
	if e, _ := ledger.Get(a.Name); e.Origin != intent.FromConfig {
		return nil, errUnreadable
	}
	definitions := Turn{s}.Read(ctx, s.start.Setup.Applied, []string{section}).Requests
	if len(definitions) == 0 {
		return nil, errNoDefinition
	}
	if own, ok := definitions[a.Name]; ok {
		return map[string][][]byte{a.Name: own}, nil
	}
	return definitions, nil
}

// recordAgain has whack or addconn repeat what a client had them do, unless they have left the lookup to pluto.
func (s *Session) recordAgain(ctx context.Context, e intent.Entry, a converge.Action) ([][]byte, error) {
	if !(whack.Request{Bytes: e.Requests[0]}).Mentions(a.Addr) {
		return e.Requests, nil
	}
	var fresh [][]byte
	again := refresh{config: s.config, build: s.start.Build, setup: s.start.Setup}
	if e.Origin == intent.FromWhack {
		if request, ok := again.encodeAgain(ctx, e.Args); ok {
			fresh = [][]byte{s.protocol.Definition(request)}
		}
	} else if !e.Elsewhere {
		if source, err := again.sourceOf(e); err == nil {
			fresh = Turn{s}.Read(ctx, source, []string{whack.Section(e.Name)}).Requests[e.Name]
		}
	}
	if len(fresh) == 0 {
		return nil, errUnreadable
	}
	addresses := append([]netip.Addr{a.Addr}, a.MovedTo...)
	if e.Origin == intent.FromAddconn && !s.protocol.Same(blankOut(e.Requests[0], addresses), blankOut(fresh[0], addresses)) {
		return nil, errEdited
	}
	return slices.Concat(fresh[:1], e.Requests[1:]), nil
}

// blankOut is only for comparing: its result is no longer a request.
func blankOut(request []byte, addresses []netip.Addr) []byte {
	for _, addr := range addresses {
		request = bytes.ReplaceAll(request, addr.AsSlice(), make([]byte, addr.BitLen()/8))
	}
	return request
}

// loadMoved leaves the connection only loaded, and its guard keeps it closed until the planner has routed it again.
func (s *Session) loadMoved(ctx context.Context, a converge.Action) error {
	// Unlike addconn's, whack's add doesn't replace a connection of the same name.
	if e, _ := s.config.Store.Ledger.Get(a.Name); e.Origin == intent.FromWhack {
		if _, err := s.submit(ctx, whack.Delete, a.Name); err != nil {
			return err
		}
	}
	if err := s.loadAgain(ctx, a, a.Name, a.Requests); err != nil {
		return err
	}
	return s.reread[a.Name].refusal
}
