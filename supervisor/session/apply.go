package session

import (
	"context"
	"maps"
	"slices"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/supervisor/converge"
)

// This file carries out on a running pluto what a reload has decided.

func (s *Session) apply(ctx context.Context, review pluto.Review, edit converge.Edit, t trial, handover converge.Handover, result *status.Reload) error {
	refusals, err := s.reloadSecrets(ctx)
	if err != nil {
		return err
	}
	result.Refused = append(result.Refused, refusals...)
	if edit.Empty() && len(edit.Moot) == 0 {
		return nil
	}
	s.config.Report.BeforeEdit()
	s.loadedStale, s.toldSincePlan = true, true
	s.config.Board.Update(func(f *health.Facts) { f.Unpolled = true })
	if err := s.submitEach(ctx, whack.Down, handover.Told); err != nil {
		return err
	}
	if result.Restart != "" {
		s.replacePluto(ctx, status.CauseReload, "a reload needs a new pluto, because "+result.Restart)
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

// replacePluto returns once the session is ending, so that no client gets its turn with this pluto any more.
func (s *Session) replacePluto(ctx context.Context, cause status.Cause, reason string) {
	s.start.Restart(cause, reason)
	<-ctx.Done()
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
	maps.DeleteFunc(t.definitions, func(name string, _ [][]byte) bool { return !edited[whack.Section(name)] })
	var requests []whack.Request
	for _, name := range slices.Sorted(maps.Keys(t.definitions)) {
		requests = append(requests, s.requestsFor(converge.Action{Op: status.ActionLoad, Name: name, Requests: t.definitions[name]})...)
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
	isEdited := func(name string) bool { return edited[whack.Section(name)] }
	maps.DeleteFunc(s.replayed, func(name string, _ whack.Reply) bool { return isEdited(name) })
	maps.DeleteFunc(s.refusals, func(name string, _ error) bool { return isEdited(name) })
	maps.DeleteFunc(s.reread, func(name string, _ reading) bool { return isEdited(name) })
	if _, err := s.listAll(ctx); err != nil {
		return err
	}
	return s.fillGroups(ctx, edit.Defined()...)
}

// resume has the planner treat the connections as after a start, and carries out its routes. The initiates take their turns later.
func (s *Session) resume(ctx context.Context, names []string) error {
	s.config.Inbox.tell(func(news *converge.News) {
		news.Reloaded = map[string]bool{}
		for _, name := range names {
			news.Reloaded[whack.Section(name)] = true
		}
	})
	plan, err := s.poll(ctx)
	if err != nil {
		return err
	}
	routes := slices.DeleteFunc(slices.Clone(plan.Actions), func(a converge.Action) bool { return a.Op != status.ActionRoute || a.Repair })
	if err := s.runAll(ctx, routes); err != nil {
		return err
	}
	if len(routes) > 0 { // their guards come with a poll
		if plan, err = s.poll(ctx); err != nil {
			return err
		}
	}
	s.publish(plan)
	return nil
}
