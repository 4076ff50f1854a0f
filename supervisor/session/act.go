package session

import (
	"context"
	"slices"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/supervisor/converge"
)

// longestTurn is how long we keep clients waiting with actions that can wait themselves.
const longestTurn = 250 * time.Millisecond

// carryOut takes actions for one turn at the gate. With othersUnderWay, it leaves the initiates that take turns to the next poll.
// It returns the initiates for which the turn was too short, if the facts that they were planned by still serve.
func (s *Session) carryOut(ctx context.Context, actions []converge.Action, othersUnderWay bool) (left []converge.Action) {
	if len(actions) == 0 {
		return nil
	}
	began := time.Now()
	// All else was planned by facts that this outdates.
	if at := slices.IndexFunc(actions, func(a converge.Action) bool { return a.Op == status.ActionContact }); at >= 0 {
		s.contact(ctx, actions[at])
		return nil
	}
	var rereads, moves, initiates []converge.Action
	holdInitiates := false
	for _, a := range actions {
		switch {
		case ctx.Err() != nil:
		case a.MovedTo != nil:
			moves = append(moves, a)
		case a.Op == status.ActionLoad && a.Requests == nil:
			rereads = append(rereads, a)
		case a.Op == status.ActionInitiate:
			if !othersUnderWay || !s.takesTurn(a) {
				initiates = append(initiates, a)
			}
		case time.Since(began) <= longestTurn || a.Op == status.ActionRenegotiate:
			s.take(ctx, a)
			// After these, the states that the initiates were planned by are out of date.
			holdInitiates = holdInitiates || a.Op == status.ActionRenegotiate || a.Op == status.ActionListen
		}
	}
	if !holdInitiates {
		left = s.initiateUntil(ctx, initiates, began.Add(longestTurn))
	}
	s.rereadConfig(ctx, rereads)
	s.followMoves(ctx, moves)
	return left
}

var announcements = map[status.Action]string{
	status.ActionDelete: "deleting the connection", status.ActionLoad: "loading the connection", status.ActionListen: "telling pluto to listen",
	status.ActionDown: "taking the connection down", status.ActionUnroute: "unrouting the connection", status.ActionRoute: "routing the connection",
	status.ActionInitiate: "initiating the connection", status.ActionRekey: "rekeying", status.ActionDemote: "sending on the tunnel's other SA",
	status.ActionRenegotiate: "negotiating all IKE SAs with the peer again", status.ActionRestart: "restarting pluto",
	status.ActionContact: "negotiating again with INITIAL_CONTACT",
}

// announce comes before each action on a pluto that is ready.
func (s *Session) announce(a converge.Action) {
	fields := []any{"connection", a.Name, "reason", a.Reason}
	if a.Repair || a.Op == status.ActionContact || a.Op == status.ActionRenegotiate {
		s.config.Report.NoteAction(a.Name, a.Op, a.Reason)
	}
	switch {
	case a.Repair:
		s.config.Board.Metrics.Repaired(a.Op)
		s.config.Log.Warn("repairing: "+announcements[a.Op], fields...)
	case a.Op == status.ActionInitiate: // there is one for each tunnel, and pluto logs it
		s.config.Log.Debug("recovering: "+announcements[a.Op], fields...)
	default:
		s.config.Log.Info("recovering: "+announcements[a.Op], fields...)
	}
}

// take carries out any action but an initiate or a reading of the config.
func (s *Session) take(ctx context.Context, a converge.Action) {
	if a.Op == status.ActionListen {
		_ = s.listen(ctx, a) // the next poll finds the connection waiting, and says why
		return
	}
	s.announce(a)
	var err error
	switch a.Op {
	case status.ActionRekey:
		err = s.whack(ctx, "--name", a.Name, s.start.Build.Quirks.RekeyOption, "--asynchronous")
	case status.ActionRenegotiate:
		err = s.whack(ctx, "--crash", a.Addr.String())
	case status.ActionDemote:
		err = s.config.Store.Keeper.Demote(a.Child)
	case status.ActionRestart:
		s.start.Restart(a.Cause, a.Reason)
	default:
		if a.Op == status.ActionLoad {
			s.start.Process.BeforeLoad()
			defer s.start.Process.AfterLoad()
		}
		if err = s.runOne(ctx, a); err == nil {
			return // which has told the planner of pluto's reply
		}
	}
	if err != nil {
		s.config.Log.Warn("an action has failed", "action", string(a.Op), "connection", a.Name, "error", err)
	}
	s.planner.Took(a, time.Now(), err)
}

func (s *Session) whack(ctx context.Context, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, s.config.RequestTimeout)
	defer cancel()
	_, err := s.pluto.Whack(ctx, args...)
	return err
}

// listen is the only way in which we tell a pluto to listen again. It fails unless pluto has done so.
func (s *Session) listen(ctx context.Context, a converge.Action) error {
	listing, err := s.listAll(ctx)
	if err != nil {
		return err
	}
	s.readAddresses(true)
	s.facts.Host.SecretsErr = s.start.Process.Secrets().Check()
	s.facts.Groups.Files = s.start.Setup.GroupFiles()
	fresh := s.facts
	fresh.States = listing.States
	if a, err = fresh.ConfirmListen(a); err != nil {
		return err
	}
	s.announce(a)
	if a.Op == status.ActionRestart {
		s.replacePluto(ctx, a.Cause, a.Reason)
		return ctx.Err()
	}
	// The planner must get to see which connections are without their address, or it would never start them once they have it.
	s.plan()
	s.loadedStale, s.toldSincePlan = true, true
	if _, err := s.submit(ctx, whack.Listen, ""); err != nil {
		return err
	}
	s.facts.Host.NoteListen()
	if _, err := s.listAll(ctx); err != nil {
		return err
	}
	s.facts.NoteGroups()
	s.loadedStale = true // pluto goes on to route and initiate what it has oriented
	return nil
}

// fillGroups has pluto make the connections of those that are policy groups.
func (s *Session) fillGroups(ctx context.Context, names ...string) error {
	if a, needed := s.facts.ListenForGroups(names...); needed {
		return s.listen(ctx, a)
	}
	return nil
}
