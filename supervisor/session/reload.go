package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/supervisor/converge"
)

// This file applies an edited config to a running pluto.
//
// The ledger says that a reload is under way, so any next pluto ends in the config's state. That is the answer to every failure in
// the midst of the work too: this pluto is ended, and the recovery does the rest.

// A ReloadOrder asks whichever session is next to apply a config. Its Done gets one value, and must have room for that.
type ReloadOrder struct {
	Review pluto.Review
	Done   chan Reloaded
}

// Reloaded is what has come of a ReloadOrder.
type Reloaded struct {
	// Result is nil if the work has not begun.
	Result *health.Reload
	// Again is set if the order must be given again: pluto has ended, or the files have changed since their review.
	Again bool
}

func (s *Session) serveReloads(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case order := <-s.config.Inbox.Reloads:
			out := Reloaded{Again: true}
			err := s.config.Exclusive(ctx, func() (err error) {
				out, err = s.reload(ctx, order.Review)
				if err != nil {
					s.abandon(ctx, err)
				}
				return err
			})
			out.Again = out.Again || err != nil
			order.Done <- out
			s.config.Inbox.survey.Send()
		}
	}
}

// abandon ends a pluto that may have a part of an edit. If it is dying by itself, that is the cause to be recorded.
func (s *Session) abandon(ctx context.Context, why error) {
	select {
	case <-ctx.Done():
	case <-time.After(time.Second):
		s.restartForReload(ctx, fmt.Sprint("a reload could not be finished: ", why))
	}
}

// restartForReload returns once the session is ending, so that no client gets its turn with this pluto any more.
func (s *Session) restartForReload(ctx context.Context, reason string) {
	s.start.Restart(health.CauseOperator, reason)
	<-ctx.Done()
}

// reload is for whoever has the gate's turn.
func (s *Session) reload(ctx context.Context, review pluto.Review) (Reloaded, error) {
	ledger, config := s.config.Store.Ledger, configOf(review)
	ledger.UpdateGlobals(func(g *state.Globals) { g.Applying = true }) // this pluto's start may have ended an earlier mark
	if _, err := s.survey(ctx); err != nil {
		wait.Sleep(ctx, time.Second) // nothing has been touched, so the same pluto may get the order again
		return Reloaded{Again: true}, ctx.Err()
	}
	edit, _ := compare(ledger, config, s.facts.Roster)
	if !edit.Empty() && !edit.Setup && s.config.Installation.Successor(ctx, s.start.Build) != nil {
		result := Refused(errUpgraded)
		return Reloaded{Result: &result}, nil
	}
	t := s.readForTrial(ctx, review, edit.Defined())
	if s.config.Installation.Text().Stamp != review.Text.Stamp {
		return Reloaded{Again: true}, nil
	}
	if err := s.try(ctx, &t, s.hasTraffic(edit.Removed)); err != nil {
		return Reloaded{}, err
	}
	// Reading and trying take a while, in which tunnels may have come up.
	if _, err := s.survey(ctx); err != nil {
		wait.Sleep(ctx, time.Second)
		return Reloaded{Again: true}, ctx.Err()
	}
	s.holdBackRemovals(edit, t)
	wouldBeLost := slices.ContainsFunc(slices.Concat(edit.Changed, edit.Removed), t.refused)
	edit = edit.Without(t.refused)
	handover := converge.PlanHandover(edit, s.facts, state.NewHeirs(t.listed))
	result := describe(ledger, edit, review.Text)
	if result.Restart == "" {
		result.Restart = s.needForRestart(handover)
	}
	if result.Restart != "" && wouldBeLost {
		result = Refused(fmt.Errorf("nothing is applied: pluto must be restarted because %s, and would lose a connection whose section it rejects", result.Restart))
		edit, handover = converge.Edit{}, converge.Handover{}
	}
	for _, section := range slices.Sorted(maps.Keys(t.refusals)) {
		message := fmt.Sprintf("%s: conn %s: %s", cmp.Or(review.Text.Places[section], review.Config), section, t.refusals[section])
		result.Refused = append(result.Refused, health.Refusal{Name: health.Text(section), Message: health.Text(message)})
	}
	return Reloaded{Result: &result, Again: result.Restart != ""}, s.apply(ctx, review, edit, t, handover, &result)
}

// holdBackRemovals is for a rename with a mistake in it. A section that pluto rejects has no subnets to tell whose traffic it was to take
// over, so it may be that of any removed one.
func (s *Session) holdBackRemovals(edit converge.Edit, t trial) {
	rejected := slices.IndexFunc(edit.Added, t.refused)
	for _, section := range edit.Removed {
		if rejected >= 0 && s.hasTraffic([]string{section}) {
			t.refusals[section] = fmt.Sprintf("it is not removed, since %q may be its new name: mend that section or take it out", edit.Added[rejected])
		}
	}
}

// hasTraffic reports whether pluto has a tunnel or a trap for any of the sections.
func (s *Session) hasTraffic(sections []string) bool {
	return slices.ContainsFunc(sections, func(section string) bool {
		return slices.ContainsFunc(s.facts.Roster.MadeOf(section), func(c whack.Connection) bool { return s.facts.Found.Connections[c.Name] != nil })
	})
}

// needForRestart is for connections whose routes the updown script removes when pluto lets go of them. No policy could keep their
// traffic from taking another route, in the clear. A pluto that is killed runs no script.
func (s *Session) needForRestart(handover converge.Handover) (reason string) {
	for _, c := range handover.Interrupted {
		if settings, _ := s.config.Store.Ledger.Section(state.Section(c.Name)); c.IfID != 0 || settings.HasOwnRoutes() {
			return fmt.Sprintf("the routes of connection %q would go with its old definition", c.Name)
		}
	}
	return ""
}

func (s *Session) apply(ctx context.Context, review pluto.Review, edit converge.Edit, t trial, handover converge.Handover, result *health.Reload) error {
	refusals, err := s.reloadSecrets(ctx)
	if err != nil {
		return err
	}
	result.Refused = append(result.Refused, refusals...)
	if edit.Empty() && len(edit.Moot) == 0 {
		return nil
	}
	s.rosterStale, s.toldSincePlan = true, true
	s.config.Board.Update(func(f *health.Facts) { f.Unsurveyed = true })
	if err := s.submitEach(ctx, whack.Down, handover.Told); err != nil {
		return err
	}
	if result.Restart != "" {
		s.restartForReload(ctx, "a reload needs a new pluto, because "+result.Restart)
		return nil
	}
	if err := s.letGo(ctx, handover); err != nil {
		return err
	}
	if err := s.define(ctx, review, edit, t); err != nil {
		return err
	}
	s.settleEdit(edit)
	s.noteSections(review, edit)
	return s.resume(ctx, slices.Concat(edit.Defined(), handover.Siblings))
}

// reloadSecrets fails if pluto can't be reached.
func (s *Session) reloadSecrets(ctx context.Context) (refusals []health.Refusal, err error) {
	if err := s.start.Process.Secrets().Check(); err != nil {
		return Refused(fmt.Errorf("pluto keeps the secrets that it has, because %w", err)).Refused, nil
	}
	reply, err := s.submit(ctx, whack.RereadSecrets, "")
	for _, place := range reply.BadSecrets() {
		refusals = append(refusals, Refused(fmt.Errorf(`%s: pluto can't read this secret: "ipsec whack --rereadsecrets" says why`, place)).Refused...)
	}
	return refusals, err
}

func (s *Session) noteSections(review pluto.Review, edit converge.Edit) {
	got, gone := map[string]libreswan.Settings{}, slices.Clone(edit.Removed)
	for _, section := range edit.Defined() {
		got[section] = review.Text.Of(section)
	}
	for _, section := range edit.Moot {
		if review.Autos[section] == "" {
			gone = append(gone, section)
		} else {
			got[section] = review.Text.Of(section)
		}
	}
	s.config.Store.Ledger.NoteSections(got, gone)
}

func (s *Session) submitEach(ctx context.Context, op whack.Op, names []string) error {
	for _, name := range names {
		if _, err := s.submit(ctx, op, name); err != nil {
			return err
		}
	}
	return nil
}

// letGo has pluto forget the old definitions, and leaves the tunnels that are to go on with their SAs at both ends.
func (s *Session) letGo(ctx context.Context, handover converge.Handover) error {
	if len(handover.Bridged) == 0 {
		return s.submitEach(ctx, whack.Delete, handover.Ending)
	}
	// This is the only way to keep pluto from telling the peers, and every version has it.
	const silence = "send-no-delete"
	if _, err := s.pluto.Whack(ctx, "--impair", silence); err != nil {
		return err
	}
	err := s.config.Store.Keeper.HandOver(handover.Bridged, func() error {
		if err := s.submitEach(ctx, whack.Delete, handover.Ending); err != nil {
			return err
		}
		// Libreswan 4 goes on listing their Child SAs. Libreswan 5 would revive them all at once.
		return s.submitEach(ctx, whack.Down, handover.Siblings)
	})
	if err != nil {
		return err
	}
	if _, err := s.pluto.Whack(ctx, "--no-impair", silence); err != nil {
		return err
	}
	for _, setting := range s.config.Store.Ledger.Settings() {
		if setting.Option == "impair "+silence && setting.Build == s.protocol.Build { // a client has its own use for it
			_, err = s.pluto.Submit(ctx, whack.Request{Ops: whack.Set, Bytes: setting.Requests[0]})
		}
	}
	return err
}

// define gives pluto and the ledger the new definitions.
func (s *Session) define(ctx context.Context, review pluto.Review, edit converge.Edit, t trial) error {
	edited := edit.Sections()
	maps.DeleteFunc(t.definitions, func(name string, _ [][]byte) bool { return !edited[state.Section(name)] })
	var requests []whack.Request
	for _, name := range slices.Sorted(maps.Keys(t.definitions)) {
		requests = append(requests, s.requestsFor(converge.Action{Op: health.ActionLoad, Name: name, Requests: t.definitions[name]})...)
	}
	s.start.Process.BeforeLoad()
	err := s.pluto.DoAll(ctx, requests, func(int, whack.Reply) {}) // one that pluto rejects after all shows as stuck
	s.start.Process.AfterLoad()
	if err != nil {
		return err
	}

	// A section that was refused stays as pluto has it.
	autos := maps.Clone(review.Autos)
	for section := range t.refusals {
		delete(autos, section)
		if before := s.start.Setup.Autos[section]; before != "" {
			autos[section] = before
		}
	}
	s.start.Setup.Autos = autos
	refresh{config: s.config, build: s.start.Build, setup: s.start.Setup, edited: edited}.takeDefinitions(t.definitions)
	isEdited := func(name string) bool { return edited[state.Section(name)] }
	maps.DeleteFunc(s.replayed, func(name string, _ whack.Reply) bool { return isEdited(name) })
	maps.DeleteFunc(s.refusals, func(name string, _ error) bool { return isEdited(name) })
	maps.DeleteFunc(s.reread, func(name string, _ reading) bool { return isEdited(name) })
	if _, err := s.listAll(ctx); err != nil {
		return err
	}
	return s.fillGroups(ctx, edit.Defined())
}

// fillGroups has pluto make the connections of policy groups, which it does only when it listens.
func (s *Session) fillGroups(ctx context.Context, sections []string) error {
	for _, section := range sections {
		if c, _ := s.facts.Roster.Get(section); !c.Group {
			continue
		}
		if !s.listenIfHarmless(ctx, converge.Action{Op: health.ActionListen, Name: section, Reason: "pluto reads a policy group's file only then"}) {
			return errors.New("pluto reads a policy group's file only when it listens, and would lose something by that")
		}
		_, err := s.listAll(ctx)
		return err
	}
	return nil
}

// resume has the planner treat the connections as after a start, and carries out its routes. The initiates take their turns later.
func (s *Session) resume(ctx context.Context, names []string) error {
	s.config.Inbox.tell(func(news *converge.News) {
		news.Reloaded = map[string]bool{}
		for _, name := range names {
			news.Reloaded[state.Section(name)] = true
		}
	})
	plan, err := s.survey(ctx)
	if err != nil {
		return err
	}
	routes := slices.DeleteFunc(slices.Clone(plan.Actions), func(a converge.Action) bool { return a.Op != health.ActionRoute || a.Repair })
	if err := s.runAll(ctx, routes); err != nil {
		return err
	}
	if len(routes) > 0 { // their guards come with a survey
		if plan, err = s.survey(ctx); err != nil {
			return err
		}
	}
	s.publish(plan)
	return nil
}
