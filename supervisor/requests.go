package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// gateOwner is the supervisor as the gate sees it.
type gateOwner struct{ *supervisor }

// Vet keeps requests of a newly installed whack from the old pluto, which on 4.x could take one for a shutdown.
func (o gateOwner) Vet(r whack.Request, err error) (whack.Request, error) {
	l := o.current.Load()
	if l == nil || len(r.Bytes) == 0 || o.Install.Stamp() == l.build.stamp {
		return r, err
	}
	fresh, _ := o.installed(l.ctx)
	if fresh == nil || fresh.protocol == nil || fresh.protocol.Build == l.buildID() {
		return r, err
	}
	switch read, freshErr := fresh.protocol.Parse(r.Bytes); {
	case errors.Is(freshErr, whack.ErrForeign), freshErr != nil && err == nil:
		return r, err
	case freshErr != nil:
		return read, freshErr
	case read.Ops.Has(whack.Shutdown):
		return whack.Request{Ops: read.Ops}, nil
	case read.Ops == whack.Status && l.client.Protocol != nil:
		return l.client.Protocol.Request(whack.Status, "", ""), nil
	}
	return r, errUpgraded
}

// Prepare lets a client declare once more what we have already replayed for it, and delete what we could not.
func (o gateOwner) Prepare(ctx context.Context, pluto *whack.Client, r whack.Request) (whack.Reply, error) {
	l := o.current.Load() // set for as long as the gate is open
	// What is deleted goes at once, so an inherited tunnel must be claimed by then.
	if r.Ops.Has(whack.Delete|whack.Down) && !r.Ops.Has(whack.Add) && l.rosterStale.Load() &&
		slices.ContainsFunc(o.keeper.Kept(), func(k state.Kept) bool { return k.Tunnel && !k.Claimed }) {
		_, _, _ = l.survey(ctx) // if pluto has died, the request finds that out
	}
	if e, known := o.ledger.Get(r.Name); r.Ops == whack.Delete && known && !e.Deleted && e.Serial <= l.rosterSerial && !l.roster.Loaded(r.Name) {
		o.Commit(r, gate.Caller{}, "")
		return whack.Line(whack.CodeLog, fmt.Sprintf("pluto-supervisor: forgot %q, which was not loaded", r.Name)), nil
	}
	if r.Ops.Has(whack.Add) {
		l.pickUpAddressOf(ctx, r)
	}
	if r.Ops.Has(whack.Replace) { // 4.x's whack has no way to ask for an interface
		l.hideLink()
	}
	added, replayed := l.replayed[r.Name]
	if !replayed || !r.Ops.Has(whack.Add) || r.Ops.Has(whack.Replace|whack.Delete) {
		return "", nil
	}
	if e, _ := o.ledger.Get(r.Name); r.Ops == whack.Add && len(e.Requests) == 1 && pluto.Protocol.Same(e.Requests[0], r.Bytes) {
		delete(l.replayed, r.Name)
		return added, nil
	}
	// Pluto takes no second connection of one name, so the replayed one has to go first. It must not go for one that pluto rejects.
	if rejection, err := tryDefinition(ctx, pluto, r); rejection != "" || err != nil {
		return rejection, err
	}
	_, err := pluto.Submit(ctx, pluto.Protocol.Request(whack.Delete, r.Name, ""))
	return "", err
}

// tryDefinition loads a connection under another name for a moment. If pluto rejects it, it returns that reply, with the true name.
func tryDefinition(ctx context.Context, pluto *whack.Client, add whack.Request) (rejection whack.Reply, err error) {
	const trialName = "pluto-supervisor.trial"
	reply, err := pluto.Submit(ctx, pluto.Protocol.AddAs(add, trialName))
	if err != nil {
		return "", err
	}
	// A duplicate is left from an earlier attempt at this request, whose delete could not be sent.
	if !reply.Added() && !reply.HasCode(whack.CodeDuplicateName) {
		return whack.Reply(strings.ReplaceAll(string(reply), trialName, add.Name)), nil
	}
	_, err = pluto.Submit(ctx, pluto.Protocol.Request(whack.Delete, trialName, ""))
	return "", err
}

// Commit enters a request in the kernel and the ledger.
func (o gateOwner) Commit(r whack.Request, from gate.Caller, reply whack.Reply) {
	l := o.current.Load()
	if r.Ops.Has(whack.Replace) {
		l.showLink()
	}
	protocol := l.client.Protocol
	told := state.Told{Ops: r.Ops, Name: r.Name, Build: protocol.Build, Pid: from.Pid, Reply: reply}
	if len(from.Args) > 0 {
		told.Args = from.Args[1:]
	}
	if r.Ops.Has(whack.Add) {
		told.Definition = protocol.Definition(r)
	}
	told.Settings = protocol.Settings(r)
	if r.Ops.Has(whack.Key) {
		told.Key = protocol.KeySetting(r)
		told.KeyID = string(protocol.KeyID(r))
	}
	// An add that pluto rejects leaves the connection as it was.
	redefined := r.Ops.Has(whack.Delete|whack.Replace) || r.Ops.Has(whack.Add) && reply.Added()
	_, wasReplayed := l.replayed[r.Name]
	told.Supersedes = wasReplayed && redefined && !r.Ops.Has(whack.Delete|whack.Replace)
	if redefined {
		delete(l.replayed, r.Name)
	}
	if redefined || r.Ops.Has(whack.Unroute) {
		o.report.forgetRefusal(r.Name)
	}
	if redefined || r.Ops.Has(whack.Down) {
		l.held.drop(r.Name, o.ledger)
	}
	if r.Ops.Has(whack.Replace | whack.Delete) {
		o.untidy.add(r.Name)
	}
	o.enact(told, false)
	if told.Supersedes {
		l.resumeWishes(r.Name)
	}
	l.rosterStale.Store(true)
	l.resurvey.send()
}

// resumeWishes routes and initiates a new definition as its predecessor was. It was we who deleted that, so no client knows to.
// This comes in the same turn, so the guard stands until the trap is back.
func (l *life) resumeWishes(name string) {
	e, _ := l.ledger.Get(name)
	var steps []state.Step
	if e.Route == state.Yes || e.Trapped {
		steps = append(steps, state.Step{Op: whack.Route, Name: name})
	}
	if e.Up == state.Yes {
		steps = append(steps, state.Step{Op: whack.Initiate, Name: name})
	}
	_, _ = l.runSteps(l.ctx, steps) // if pluto has died, the next one gets them from the ledger
}

// enact releases what a request has ended, and records it.
func (o gateOwner) enact(t state.Told, offline bool) {
	if t.Ops.Has(whack.Delete|whack.Down) && !t.Ops.Has(whack.Add) {
		for _, e := range o.ledger.Reach(t.Name) {
			// With no pluto to put a trap there, a connection that may be routed must stay closed.
			o.release([]string{e.Name}, offline && !t.Ops.Has(whack.Delete) && (e.Route == state.Yes || e.Origin == state.FromConfig))
		}
	}
	o.ledger.Record(t)
	deaf := o.ledger.Globals().Deaf
	o.board.Update(func(f *health.Facts) { f.Unsurveyed, f.Deaf = true, deaf })
}

// Offline deletes or takes down a connection while pluto can't start.
func (o gateOwner) Offline(r whack.Request) bool {
	if r.Ops&^whack.Async != whack.Delete && r.Ops&^whack.Async != whack.Down || len(o.ledger.Reach(r.Name)) == 0 || o.stopping.Load() {
		return false
	}
	o.enact(state.Told{Ops: r.Ops, Name: r.Name}, true)
	o.publish()
	return true
}

// Shutdown stops the supervisor.
func (o gateOwner) Shutdown(r whack.Request) whack.Reply {
	select {
	case o.stops <- r:
	case <-o.stopped:
	}
	<-o.stopped
	return o.farewell
}

// Observe counts a request.
func (o gateOwner) Observe(op whack.Op, took time.Duration, failed bool) {
	o.board.Metrics.Requested(op, took, failed)
}

// A nameSet collects names for another goroutine.
type nameSet struct {
	mu    sync.Mutex
	names map[string]bool
}

func (s *nameSet) add(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.names == nil {
		s.names = map[string]bool{}
	}
	s.names[name] = true
}

func (s *nameSet) take() map[string]bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	names := s.names
	s.names = nil
	return names
}
