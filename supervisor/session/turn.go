package session

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/supervisor/converge"
)

// This file lends a running pluto to a reload, and has the steps that a reload takes with it. Package reload decides on those.

// An Order is work for whichever session is next. If Work fails, pluto may have a part of an edit. It is then ended, and the
// recovery does the rest. Done gets the error, and must have room for that.
type Order struct {
	Work func(context.Context, Turn) error
	Done chan error
}

// A Turn is a session while no client's request is with its pluto.
type Turn struct{ s *Session }

func (s *Session) serveOrders(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case order := <-s.config.Inbox.Orders:
			order.Done <- s.config.Exclusive(ctx, func() error {
				err := order.Work(ctx, Turn{s})
				if err != nil {
					s.abandon(ctx, err)
				}
				return err
			})
			s.config.Inbox.poll.Send()
		}
	}
}

// abandon ends pluto. If that is dying by itself, its own cause is the one to be recorded.
func (s *Session) abandon(ctx context.Context, why error) {
	select {
	case <-ctx.Done():
	case <-time.After(time.Second):
		s.replacePluto(ctx, status.CauseReloadFailed, fmt.Sprint("a reload could not be finished: ", why))
	}
}

// replacePluto returns once the session is ending, so that no client gets its turn with this pluto any more.
func (s *Session) replacePluto(ctx context.Context, cause status.Cause, reason string) {
	s.start.Restart(cause, reason)
	<-ctx.Done()
}

// Setup is what pluto runs with now.
func (t Turn) Setup() pluto.Setup { return t.s.start.Setup }

// Secrets are pluto's.
func (t Turn) Secrets() pluto.Secrets { return t.s.start.Process.Secrets() }

// CheckBuild fails if the installed addconn no longer speaks this pluto's protocol.
func (t Turn) CheckBuild(ctx context.Context) error {
	if t.s.config.Installation.Successor(ctx, t.s.start.Build) != nil {
		return errUpgraded
	}
	return nil
}

// Read has addconn read sections of a config.
func (t Turn) Read(ctx context.Context, config *libreswan.Config, sections []string) pluto.Definitions {
	definitions, _ := t.s.config.Installation.Define(ctx, t.s.start.Build, config, sections)
	return definitions
}

// Poll returns fresh facts, and changes nothing in pluto.
func (t Turn) Poll(ctx context.Context) (converge.Facts, error) {
	_, err := t.s.pollNow(ctx)
	t.s.facts.Groups.Files = t.s.start.Setup.GroupFiles()
	return t.s.facts, err
}

// Obstacle says why a running pluto can't let go of those connections under traffic, if it can't.
// It also names the connections whose routes the updown script may remove.
func (t Turn) Obstacle(handover converge.Handover) (reason string, routeOwners []string) {
	// Without its routes, a connection's traffic would take others, with a source address that no policy covers.
	// And some SAs can't be put back. A pluto that is killed runs no script, and deletes no SA.
	var routes []netip.Prefix
	var err error
	if len(handover.Interrupted) > 0 && t.s.config.AddedRoutes != nil {
		routes, err = t.s.config.AddedRoutes()
	}
	routeOwners = converge.RouteOwners(handover.Interrupted, t.s.facts, routes)
	if err != nil {
		return fmt.Sprint("routes may go with the old definitions: ", err), routeOwners
	}
	if len(routeOwners) > 0 {
		return fmt.Sprintf("the routes of connection %q would go with its old definition", routeOwners[0]), routeOwners
	}
	if err := t.s.config.Store.Keeper.CheckHandOver(handover.Bridged); err != nil {
		return err.Error(), nil
	}
	return "", nil
}

// RereadSecrets returns what pluto has skipped, or why it keeps those that it has. It fails if pluto can't be reached.
func (t Turn) RereadSecrets(ctx context.Context) (faults []error, err error) {
	if err := t.Secrets().Check(); err != nil {
		return []error{fmt.Errorf("pluto keeps the secrets that it has, because %w", err)}, nil
	}
	reply, err := t.s.submit(ctx, whack.RereadSecrets, "")
	if err != nil {
		return nil, err
	}
	return t.Secrets().NoteReply(reply), nil
}

// Begin comes before the first step that changes pluto's connections.
func (t Turn) Begin() {
	s := t.s
	s.config.Report.BeforeEdit()
	s.loadedStale, s.toldSincePlan = true, true
	s.config.Board.Update(func(f *health.Facts) { f.Unpolled = true })
}

// TellPeers is all that a pluto which is about to be replaced does of a handover.
// The downs come last, since they leave the old definitions for a peer to call until pluto ends.
func (t Turn) TellPeers(ctx context.Context, handover converge.Handover) error {
	if err := t.s.submitEach(ctx, whack.Delete, handover.Told); err != nil {
		return err
	}
	return t.s.submitEach(ctx, whack.Down, handover.TakenDown)
}

// ReplacePluto ends this pluto, and with it the turn.
func (t Turn) ReplacePluto(ctx context.Context, reason string) {
	t.s.replacePluto(ctx, status.CauseReload, "a reload needs a new pluto, because "+reason)
}

func (s *Session) submitEach(ctx context.Context, op whack.Op, names []string) error {
	for _, name := range names {
		if _, err := s.submit(ctx, op, name); err != nil {
			return err
		}
	}
	return nil
}

// LetGo has pluto forget the old definitions, and leaves the tunnels that are to go on with their SAs at both ends.
func (t Turn) LetGo(ctx context.Context, handover converge.Handover) error {
	if err := t.s.submitEach(ctx, whack.Down, handover.TakenDown); err != nil {
		return err
	}
	if len(handover.Bridged) == 0 {
		return t.s.submitEach(ctx, whack.Delete, handover.Ending)
	}
	if err := t.s.letGoInSilence(ctx, handover); err != nil {
		return err
	}
	return t.s.submitEach(ctx, whack.Delete, handover.Told)
}

// letGoInSilence leaves out the sections whose delete is to tell their peers.
func (s *Session) letGoInSilence(ctx context.Context, handover converge.Handover) error {
	ending := slices.DeleteFunc(slices.Clone(handover.Ending), func(section string) bool {
		_, isTold := slices.BinarySearch(handover.Told, section)
		return isTold
	})
	// This is the only way to keep pluto from telling the peers, and every version has it.
	const silence = "send-no-delete"
	if _, err := s.pluto.Whack(ctx, "--impair", silence); err != nil {
		return err
	}
	err := s.config.Store.Keeper.HandOver(handover.Bridged, func() error {
		if err := s.submitEach(ctx, whack.Delete, ending); err != nil {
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

// Load gives pluto definitions, and returns its words on each section that it rejects. Nothing is left of those.
func (t Turn) Load(ctx context.Context, definitions pluto.Definitions) (rejected map[string]string, err error) {
	t.s.start.Process.BeforeLoad()
	defer t.s.start.Process.AfterLoad()
	if rejected, err = definitions.Load(ctx, t.s.pluto); err != nil {
		return nil, err
	}
	return rejected, t.s.submitEach(ctx, whack.Delete, slices.Sorted(maps.Keys(rejected)))
}

// Finish brings the ledger and the kernel in line with an edit whose definitions pluto has.
// The planner treats the resumed connections as after a start. Their routes come at once, and their initiates take turns later.
func (t Turn) Finish(ctx context.Context, applied *libreswan.Config, autos map[string]libreswan.Auto, edit converge.Edit, definitions pluto.Definitions, resumed []string) error {
	s, edited := t.s, edit.Sections()
	s.start.Setup.Applied, s.start.Setup.Autos = applied, autos
	refresh{config: s.config, build: s.start.Build, setup: s.start.Setup, edited: edited}.takeDefinitions(definitions.Of(edited))
	isEdited := func(name string) bool { return edited[whack.Section(name)] }
	maps.DeleteFunc(s.replayed, func(name string, _ whack.Reply) bool { return isEdited(name) })
	maps.DeleteFunc(s.refusals, func(name string, _ error) bool { return isEdited(name) })
	maps.DeleteFunc(s.facts.Contacting, func(section string, _ bool) bool { return edited[section] })
	maps.DeleteFunc(s.reread, func(name string, _ reading) bool { return isEdited(name) })
	if len(edited) > 0 || len(resumed) > 0 {
		if _, err := s.listAll(ctx); err != nil {
			return err
		}
		if err := s.fillGroups(ctx, slices.Concat(edit.Defined(), resumed)...); err != nil {
			return err
		}
	}
	s.settleEdit(edit, true)
	s.noteSections(edit)
	starts := definitions.Of(edited).Starts
	maps.DeleteFunc(starts, func(name string, _ whack.Request) bool {
		return !s.config.Store.Ledger.IntentOf(name, s.facts.Loaded).Up
	})
	for _, start := range converge.StartsForPluto(s.facts.Loaded, starts) {
		if _, err := s.pluto.Submit(ctx, start); err != nil {
			return err
		}
	}
	return s.resume(ctx, slices.Concat(edit.Defined(), resumed))
}

func (s *Session) resume(ctx context.Context, names []string) error {
	s.config.Inbox.tell(func(news *converge.News) {
		news.Reloaded = map[string]bool{}
		for _, name := range names {
			news.Reloaded[whack.Section(name)] = true
		}
	})
	plan, err := s.pollNow(ctx)
	if err != nil {
		return err
	}
	routes := slices.DeleteFunc(slices.Clone(plan.Actions), func(a converge.Action) bool {
		return a.Op != status.ActionRoute && a.Op != status.ActionDelete || a.Repair // a delete is that of an edited section which is suspended
	})
	if err := s.runAll(ctx, routes); err != nil {
		return err
	}
	if len(routes) > 0 { // their guards come with a poll
		if plan, err = s.pollNow(ctx); err != nil {
			return err
		}
	}
	s.publish(plan)
	return nil
}
