package session

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/state/intent"
)

// This file is the session as the gate sees it: it turns clients' requests into intent.

// Vet keeps requests of a newly installed whack from the old pluto, which on 4.x could take one for a shutdown.
func (s *Session) Vet(ctx context.Context, r whack.Request, err error) (whack.Request, error) {
	if len(r.Bytes) == 0 {
		return r, err
	}
	successor := s.config.Installation.Successor(ctx, s.start.Build)
	if successor == nil {
		return r, err
	}
	switch read, readErr := successor.Protocol.Parse(r.Bytes); {
	case errors.Is(readErr, whack.ErrForeign), readErr != nil && err == nil:
		return r, err
	case readErr != nil:
		return read, readErr
	case read.Ops.Has(whack.Shutdown):
		return whack.Request{Ops: read.Ops}, nil
	case read.Ops == whack.Status && s.protocol.Calibrated():
		return s.protocol.Request(whack.Status, "", ""), nil
	}
	return r, errUpgraded
}

// Prepare lets a client declare once more what we have already replayed for it, and delete what we could not.
func (s *Session) Prepare(ctx context.Context, r whack.Request) (whack.Reply, error) {
	ledger := s.config.Store.Ledger
	if refusal := RefuseSuspended(s.config, r); refusal != "" {
		return refusal, nil
	}
	if r.Ops.Has(whack.Delete|whack.Down|whack.Dismissals) && !r.Ops.Has(whack.Add) && s.mayHaveUnclaimed() {
		_, _ = s.pollNow(ctx) // if pluto has died, the request finds that out
	}
	if r.Ops.Has(whack.Dismissals) {
		if reply, err := s.dismiss(ctx, r); reply != "" || err != nil {
			return reply, err
		}
	}
	if reply, err := DeleteClosed(s.config, r); reply != "" || err != nil {
		return reply, err
	}
	e, known := ledger.Get(r.Name)
	missing := known && !e.Deleted && e.Serial <= s.facts.LoadedSerial && !s.facts.Loaded.Has(r.Name)
	if r.Ops == whack.Delete && missing {
		s.Commit(ctx, r, gate.Caller{}, "")
		return whack.Line(whack.CodeLog, fmt.Sprintf("pluto-supervisor: forgot %q, which was not loaded", r.Name)), nil
	}
	if r.Ops.Has(whack.Route | whack.Initiate | whack.Down) { // Libreswan 4 leaves a trap after a down
		ledger.NotePending(r.Name)
	}
	if !r.Ops.Has(whack.Add) {
		return "", nil
	}
	s.pickUpAddressOf(ctx, r)
	if r.Ops.Has(whack.Replace) { // 4.x's whack has no way to ask for an interface
		s.start.Process.BeforeLoad()
	}
	added, replayed := s.replayed[r.Name]
	if !replayed || r.Ops.Has(whack.Replace|whack.Delete) {
		return "", nil
	}
	if r.Ops == whack.Add && len(e.Requests) == 1 && s.protocol.Same(e.Requests[0], r.Bytes) {
		delete(s.replayed, r.Name)
		return added, nil
	}
	// Pluto takes no second connection of one name, so the replayed one has to go first. It must not go for one that pluto rejects.
	if rejection, err := s.tryDefinition(ctx, r); rejection != "" || err != nil {
		return rejection, err
	}
	_, err := s.submit(ctx, whack.Delete, r.Name)
	return "", err
}

// mayHaveUnclaimed reports whether a poll could find that something in the kernel is a connection's. What is deleted or taken down
// goes at once, so all that is the connection's must be known by then.
func (s *Session) mayHaveUnclaimed() bool {
	unclaimed := func(k state.Kept) bool { return k.Tunnel && !k.Claimed }
	return s.facts.Poll == 0 || s.loadedStale && slices.ContainsFunc(s.config.Store.Keeper.Kept(), unclaimed)
}

// pickUpAddressOf comes before a client's add, since the client may route or initiate the connection before the next poll.
func (s *Session) pickUpAddressOf(ctx context.Context, add whack.Request) {
	if !s.config.Repair || s.config.Store.Ledger.Globals().Deaf {
		return
	}
	s.readAddresses(false)
	if listen, needed := s.facts.ListenForAdd(add); needed {
		s.take(ctx, listen)
	}
}

// trialName is the name under which pluto gets a client's definition on trial, since it takes no second connection of one name.
const trialName = "pluto-supervisor.trial"

// tryDefinition loads a connection under another name for a moment. If pluto rejects it, it returns that reply, with the true name.
func (s *Session) tryDefinition(ctx context.Context, add whack.Request) (rejection whack.Reply, err error) {
	reply, err := s.pluto.Submit(ctx, s.protocol.AddAs(add, trialName))
	if err != nil {
		return "", err
	}
	// A duplicate is left from an earlier attempt at this request, whose delete could not be sent.
	if !reply.Added() && !reply.HasCode(whack.CodeDuplicateName) {
		return whack.Reply(strings.ReplaceAll(string(reply), trialName, add.Name)), nil
	}
	_, err = s.submit(ctx, whack.Delete, trialName)
	return "", err
}

// Commit enters a request in the kernel and the ledger.
func (s *Session) Commit(ctx context.Context, r whack.Request, from gate.Caller, reply whack.Reply) {
	if r.Ops.Has(whack.Replace) {
		s.start.Process.AfterLoad()
	}
	told := s.told(r, from, reply)
	// An add that pluto rejects leaves the connection as it was.
	redefined := r.Ops.Has(whack.Delete|whack.Replace) || r.Ops.Has(whack.Add) && reply.Added()
	if redefined {
		_, wasReplayed := s.replayed[r.Name]
		told.Supersedes = wasReplayed && !r.Ops.Has(whack.Delete|whack.Replace)
		delete(s.replayed, r.Name)
		delete(s.refusals, r.Name)
		delete(s.facts.Contacting, whack.Section(r.Name))
	}
	Enact(s.config, told)
	if r.Ops.Has(whack.Replace) && reply.Err() == nil {
		s.noteClientsAdd(r.Name, from)
		s.endReplacedBridges(r.Name)
	} else if r.Ops.Has(whack.Replace | whack.Delete) {
		s.noteClientsDelete(r.Name)
	}
	if told.Supersedes {
		s.resumeWishes(ctx, r.Name)
	}
	s.loadedStale, s.toldSincePlan = true, true
	s.courtesy.noteChange()
	s.listenedSincePoll = s.listenedSincePoll || r.Ops.Has(whack.Listen)
	if r.Ops.Has(whack.Listen) && s.config.Inbox.hostChanges.Load() > 0 {
		// When Libreswan 5 drops a connection along with its address, it leaves the trap in the kernel and forgets it.
		s.config.Store.Keeper.DoubtPolicies()
	}
	s.config.Inbox.poll.Send()
}

func (s *Session) told(r whack.Request, from gate.Caller, reply whack.Reply) intent.Request {
	told := intent.Request{Ops: r.Ops, Name: r.Name, Build: s.protocol.Build, Pid: from.Pid, Reply: reply}
	told.Settings, told.RemoteHost = s.protocol.Settings(r), s.protocol.RemoteHost(r)
	if len(from.Args) > 0 {
		told.Args = from.Args[1:]
	}
	if r.Ops.Has(whack.Add) {
		told.Definition = s.protocol.Definition(r)
	}
	if r.Ops.Has(whack.Key) {
		told.Key, told.KeyID = s.protocol.KeySetting(r), string(s.protocol.KeyID(r))
	}
	if r.Ops.Has(whack.Unroute) && s.start.Build.Quirks.UnrouteTakesDown && reply.Err() == nil {
		told.Ops |= whack.Down
	}
	return told
}

// resumeWishes routes and initiates a new definition as its predecessor was. It was we who deleted that, so no client knows to.
// This comes in the client's own turn, so that the client finds the connection as it left it.
func (s *Session) resumeWishes(ctx context.Context, name string) {
	// If pluto has died, the next one gets the wishes from the ledger.
	e, _ := s.config.Store.Ledger.Get(name)
	if e.WantsRoute() || e.Trapped {
		_, _ = s.submit(ctx, whack.Route, name)
	}
	if e.WantsUp() && len(e.Targets) == 0 {
		_, _ = s.submit(ctx, whack.Initiate, name)
	}
	for _, target := range e.Targets {
		_, _ = s.pluto.Submit(ctx, s.protocol.Request(whack.Initiate, name, target.String()))
	}
}

// Enact makes a request the intent, with or without a pluto. The status is out of date from then until the next poll.
func Enact(config Config, told intent.Request) {
	var opened []intent.Closed
	if told.Ops == whack.Delete {
		opened = config.Store.Ledger.ClosedOf(told.Name)
	}
	config.Report.KernelError(config.Store.Enact(told))
	deaf := config.Store.Ledger.Globals().Deaf
	config.Board.Update(func(f *health.Facts) { f.Unpolled, f.Deaf = true, deaf })
	if opened != nil {
		config.Report.Opened(opened)
	}
}
