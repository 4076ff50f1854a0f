package session

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
)

// This file decides how much of an edited config a running pluto gets, and how.
//
// The ledger says that a reload is under way, so any next pluto ends in the config's state. That is the answer to every failure in
// the midst of the work too: this pluto is ended, and the recovery does the rest.

// A ReloadOrder asks whichever session is next to apply a config. Its Done gets one value, and must have room for that.
type ReloadOrder struct {
	Review pluto.Review
	// DryRun ends the work once all is decided. Pluto has then had the new definitions on trial, and nothing else.
	DryRun bool
	Done   chan Reloaded
}

// Reloaded is what has come of a ReloadOrder.
type Reloaded struct {
	// Result is nil if the work has not begun.
	Result *status.Reload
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
				out, err = s.reload(ctx, order.Review, order.DryRun)
				if err != nil {
					s.abandon(ctx, err)
				}
				return err
			})
			out.Again = out.Again || err != nil
			order.Done <- out
			s.config.Inbox.poll.Send()
		}
	}
}

// abandon ends a pluto that may have a part of an edit. If it is dying by itself, that is the cause to be recorded.
func (s *Session) abandon(ctx context.Context, why error) {
	select {
	case <-ctx.Done():
	case <-time.After(time.Second):
		s.replacePluto(ctx, status.CauseReloadFailed, fmt.Sprint("a reload could not be finished: ", why))
	}
}

// reload is for whoever has the gate's turn.
func (s *Session) reload(ctx context.Context, review pluto.Review, dryRun bool) (Reloaded, error) {
	ledger, config := s.config.Store.Ledger, configOf(review)
	if !dryRun {
		ledger.UpdateGlobals(func(g *intent.Globals) { g.Applying = true }) // this pluto's start may have ended an earlier mark
	}
	if !s.pollForReload(ctx) {
		return Reloaded{Again: true}, ctx.Err()
	}
	edit, _ := compare(ledger, config, s.facts.Loaded)
	if !edit.Empty() && !edit.Setup && s.config.Installation.Successor(ctx, s.start.Build) != nil {
		result := Refused(errUpgraded)
		return Reloaded{Result: &result}, nil
	}
	t := s.readForTrial(ctx, review, edit.Defined())
	if s.config.Installation.Text().Stamp != review.Text.Stamp {
		return Reloaded{Again: true}, nil
	}
	if err := s.try(ctx, &t, dryRun || s.hasTraffic(edit.Removed)); err != nil {
		return Reloaded{}, err
	}
	// Reading and trying take a while, in which tunnels may have come up.
	if !s.pollForReload(ctx) {
		return Reloaded{Again: true}, ctx.Err()
	}
	s.holdBackRemovals(edit, t)
	wouldBeLost := slices.ContainsFunc(slices.Concat(edit.Changed, edit.Removed), t.refused)
	edit = edit.Without(t.refused)
	handover := converge.PlanHandover(edit, s.facts, bridge.NewSuccessors(t.listed))
	result := describe(ledger, edit, review.Text)
	routeOwners, routesErr := s.routeOwners(handover)
	if result.Restart == "" {
		s.facts.Groups.Files = s.start.Setup.GroupFiles()
		result.Restart = cmp.Or(s.needForRestart(handover, routeOwners, routesErr), s.facts.RestartForGroups(edit, review.Text))
	}
	handover.KeepRoutesOf(routeOwners, s.facts)
	if result.Restart != "" && !edit.Setup { // for an edited "config setup" the reloader has checked
		if err := s.start.Process.Secrets().Check(); err != nil {
			result = Refused(fmt.Errorf("nothing is applied: pluto must be restarted because %s, and %w", result.Restart, err))
			return Reloaded{Result: &result}, nil
		}
	}
	if result.Restart != "" && wouldBeLost {
		result = Refused(fmt.Errorf("nothing is applied: pluto must be restarted because %s, and would lose a connection whose section it rejects", result.Restart))
		edit, handover = converge.Edit{}, converge.Handover{}
	}
	for _, section := range slices.Sorted(maps.Keys(t.refusals)) {
		message := fmt.Sprintf("%s: conn %s: %s", cmp.Or(review.Text.Places[section], review.Config), section, t.refusals[section])
		result.Refused = append(result.Refused, status.Refusal{Name: status.Text(section), Message: status.Text(message)})
	}
	if dryRun {
		lost, known := foreseeLosses(ledger, edit, t.listed, review)
		result.Lost, result.LostUnknown = lost, !known
		return Reloaded{Result: &result}, nil
	}
	return Reloaded{Result: &result, Again: result.Restart != ""}, s.apply(ctx, review, edit, t, handover, &result)
}

// pollForReload pauses after a failure. Nothing has been touched by then, so the same pluto may get the order again.
func (s *Session) pollForReload(ctx context.Context) (ok bool) {
	_, err := s.poll(ctx)
	if err != nil {
		wait.Sleep(ctx, time.Second)
	}
	return err == nil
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
		return slices.ContainsFunc(s.facts.Loaded.MadeOf(section), func(c whack.Connection) bool { return s.facts.Found.Connections[c.Name] != nil })
	})
}

// routeOwners names the connections whose traffic is to go on, and whose routes the updown script may remove.
func (s *Session) routeOwners(handover converge.Handover) (names []string, err error) {
	var routes []netip.Prefix
	if len(handover.Interrupted) > 0 && s.config.AddedRoutes != nil {
		routes, err = s.config.AddedRoutes()
	}
	return converge.RouteOwners(handover.Interrupted, s.facts, routes), err
}

// needForRestart is for what would not outlast pluto's letting go of a connection. Without its routes, its traffic would take others, with
// a source address that no policy covers. And some SAs can't be put back. A pluto that is killed runs no script, and deletes no SA.
func (s *Session) needForRestart(handover converge.Handover, routeOwners []string, routesErr error) (reason string) {
	if routesErr != nil {
		return fmt.Sprint("routes may go with the old definitions: ", routesErr)
	}
	if len(routeOwners) > 0 {
		return fmt.Sprintf("the routes of connection %q would go with its old definition", routeOwners[0])
	}
	if err := s.config.Store.Keeper.CheckHandOver(handover.Bridged); err != nil {
		return err.Error()
	}
	return ""
}
