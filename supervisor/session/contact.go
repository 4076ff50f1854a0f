package session

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/state/kernel"
	"pluto-supervisor/supervisor/converge"
)

// This file has pluto send INITIAL_CONTACT. No request asks for that, so the connection is defined anew with initial-contact=yes,
// under traffic, as by a reload. Neither the ledger nor the applied config has that definition, and it ends with this pluto.

// contact carries out the action of that name. If it fails in the midst of the work, it ends pluto.
func (s *Session) contact(ctx context.Context, a converge.Action) {
	keeper, section := s.config.Store.Keeper, whack.Section(a.Name)
	var affected []whack.Connection
	if a.Withdraws {
		delete(s.facts.Contacting, section)
		affected = s.facts.Loaded.MadeOf(section)
	} else {
		affected = s.facts.Namesakes(a.Name)
	}
	handover := s.facts.PlanRenewal(section, affected)
	definitions, err := s.definitionsAgain(ctx, a.Name, !a.Withdraws)
	if err == nil {
		var others pluto.Definitions
		others, err = s.presentDefinitions(ctx, slices.DeleteFunc(slices.Clone(handover.Ending), func(other string) bool { return other == section }))
		definitions = others.With(definitions)
	}
	if err != nil {
		if ctx.Err() == nil {
			s.config.Log.Warn("can't send INITIAL_CONTACT: delete the old SAs at the peer if it goes on using them", "connection", a.Name, "reason", a.Reason, "error", err)
			keeper.NoteContact(map[string]bool{a.Name: true}, kernel.ContactImpossible)
		}
		return
	}
	if !a.Withdraws {
		s.announce(a)
	}
	if obstacle, _ := (Turn{s}).Obstacle(handover); obstacle != "" {
		if !a.Withdraws {
			s.config.Inbox.contact.Store(&a.Name)
		}
		s.replacePluto(ctx, status.CauseStuck, fmt.Sprintf("connection %q must be defined anew, since %s, and %s", a.Name, a.Reason, obstacle))
		return
	}
	err = s.renew(ctx, handover, func() error { return s.loadForContact(ctx, a.Name, definitions, !a.Withdraws) })
	if err != nil {
		s.abandon(ctx, err)
	}
}

// renew has pluto forget tunnels that go on over bridges, calls meanwhile, and leaves them to the planner.
func (s *Session) renew(ctx context.Context, handover converge.Handover, meanwhile func() error) error {
	s.loadedStale, s.toldSincePlan = true, true
	if err := (Turn{s}).LetGo(ctx, handover); err != nil {
		return err
	}
	if err := meanwhile(); err != nil {
		return err
	}
	s.loadedStale = true
	return s.resume(ctx, slices.Collect(maps.Keys(handover.Bridged)))
}

// loadForContact comes when pluto has let go of the connection's section.
func (s *Session) loadForContact(ctx context.Context, name string, definitions pluto.Definitions, contacting bool) error {
	section := whack.Section(name)
	rejected, err := Turn{s}.Load(ctx, definitions)
	if err != nil {
		return err
	}
	// The sections that shared its IKE SA are among the definitions. Only a new pluto would give one of those back.
	if names := slices.Sorted(maps.Keys(rejected)); len(names) > 0 {
		return fmt.Errorf("pluto no longer takes connection %q: %s", names[0], rejected[names[0]])
	}
	if _, err := s.listAll(ctx); err != nil || !contacting {
		return err
	}
	s.facts.Contacting[section] = true
	namesakes := map[string]bool{}
	for _, c := range s.facts.Namesakes(name) {
		namesakes[c.Name] = true
	}
	s.config.Store.Keeper.NoteContact(namesakes, kernel.ContactMade)
	return nil
}

// loadContact is a stage of the start of a pluto that has come for a contact.
func (s *Session) loadContact(ctx context.Context) error {
	name := s.config.Inbox.contact.Swap(nil)
	if name == nil {
		return nil
	}
	if _, err := s.listAll(ctx); err != nil {
		return err
	}
	definitions, err := s.definitionsAgain(ctx, *name, true)
	if err != nil { // so it has been edited or deleted meanwhile
		return ctx.Err()
	}
	if _, err := s.submit(ctx, whack.Delete, whack.Section(*name)); err != nil {
		return err
	}
	return s.loadForContact(ctx, *name, definitions, true)
}

// definitionsAgain has whack or addconn encode a connection's section as pluto has it, with or without initial-contact=yes.
func (s *Session) definitionsAgain(ctx context.Context, name string, contacting bool) (pluto.Definitions, error) {
	section, again := whack.Section(name), refresh{config: s.config, build: s.start.Build, setup: s.start.Setup}
	c, _ := s.facts.Loaded.Get(name)
	e, _ := s.config.Store.Ledger.Get(name)
	if len(e.Requests) == 0 {
		e, _ = s.config.Store.Ledger.Get(section)
	}
	switch {
	case !converge.IsCallable(c) || !s.protocol.Calibrated():
		return pluto.Definitions{}, errors.New("this gateway can't call its peer")
	case e.Elsewhere, e.Origin == intent.FromWhack && (len(e.Args) == 0 || c.XAuth):
		return pluto.Definitions{}, errors.New("its definition can't be read again")
	case e.Origin == intent.FromWhack:
		args := slices.Clone(e.Args)
		if contacting {
			args = append(args, "--initialcontact")
		}
		request, err := s.config.Installation.Encode(ctx, s.start.Build, args)
		return pluto.DefinitionsIn(s.protocol, [][]byte{request.Bytes}), err
	}

	source, err := s.start.Setup.Applied, error(nil)
	if len(e.Requests) > 0 {
		if source, err = again.sourceOf(e); err != nil {
			return pluto.Definitions{}, err
		}
		if own := (Turn{s}).Read(ctx, source, []string{section}).Requests[e.Name]; len(own) == 0 || !s.protocol.Same(own[0], e.Requests[0]) {
			return pluto.Definitions{}, errors.New("its file has been edited")
		}
	}
	if contacting {
		if source, err = source.Adding(section, "initial-contact", "yes"); err != nil {
			return pluto.Definitions{}, err
		}
	}
	definitions := Turn{s}.Read(ctx, source, []string{section})
	if len(definitions.Names) == 0 {
		return definitions, errNoDefinition
	}
	return definitions, nil
}
