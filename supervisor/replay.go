package supervisor

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
)

// progress tells those who wait for pluto that its start is getting on.
func (s *supervisor) progress() {
	s.gate.Progress()
	s.systemd.Extend()
}

// replay brings a new pluto to where the last one was, but for initiating, and reports whether pluto lived through that.
// The gate is closed meanwhile, so we have pluto to ourselves.
func (l *life) replay(ctx context.Context) bool {
	globals := l.ledger.Globals()
	err := l.awaitConfig(ctx)
	l.closeTap()
	for _, step := range []func(context.Context) error{l.ensureListening, l.replaySettings, l.replayDefinitions} {
		if err == nil {
			err = step(ctx)
		}
	}
	if err == nil {
		l.forgetMissing(ctx, l.roster, globals.Reload)
		steps := state.PlanWishes(l.ledger.Entries(), l.roster)
		// What is taken down must not come up first, so only routes can wait.
		if len(steps) > 0 && !slices.ContainsFunc(steps, func(s state.Step) bool { return s.Op != whack.Route }) {
			l.awaitCalm(ctx)
		}
		_, err = l.runSteps(ctx, steps)
	}
	if err == nil && globals.Deaf {
		_, err = l.client.Ask(ctx, whack.Unlisten, "")
	}
	if err = errors.Join(err, l.client.Probe(ctx)); err != nil {
		l.Log.Debug("the replay was cut short", "error", err)
		return false
	}
	if globals.Reload {
		l.ledger.UpdateGlobals(func(g *state.Globals) { g.Reload = false })
	}
	l.board.Update(func(f *health.Facts) { f.Deaf = globals.Deaf })
	return true
}

// awaitConfig waits for the addconn that pluto forks to load its config file.
func (l *life) awaitConfig(ctx context.Context) error {
	// 4.x's addconn also initiates, and one of those may never return.
	const patience = 30 * time.Second
	defer l.showLink()
	var cpu uint64
	for began, active := time.Now(), time.Now(); time.Since(active) < patience; {
		reply, err := l.client.Ask(ctx, whack.ProcessStatus, "")
		if err != nil || !strings.Contains(string(reply), "addconn") {
			return err
		}
		// addconn says listen after its last add, and before it routes or initiates.
		if l.leftoverLink && xfrm.IKEListening() {
			l.showLink()
		}
		var now uint64
		for _, p := range append(proc.Children(l.child.Pid), l.look(began).Stat) {
			now += p.CPU
		}
		// Our own questions cost pluto a tick now and then.
		if now > cpu+5 {
			cpu, active = now, time.Now()
			l.progress()
		}
		if !sleep(ctx, pollPause(began)) {
			return ctx.Err()
		}
	}
	l.Log.Warn("pluto's addconn has stalled; going on without it")
	return nil
}

// ensureListening reads the roster of a pluto that listens. Its addconn has told it to, unless that failed.
func (l *life) ensureListening(ctx context.Context) error {
	listing, err := l.listAll(ctx)
	if err != nil || listing.Listening {
		return err
	}
	if _, err = l.client.Ask(ctx, whack.Listen, ""); err == nil {
		_, err = l.listAll(ctx)
	}
	return err
}

func (l *life) replaySettings(ctx context.Context) (err error) {
	for _, setting := range l.ledger.Globals().Settings {
		for _, data := range setting.Requests {
			if err == nil && setting.Build == l.buildID() {
				_, err = l.client.Do(ctx, whack.Request{Ops: whack.Key, Bytes: data})
			}
		}
	}
	return err
}

func (l *life) buildID() string {
	if l.client.Protocol == nil {
		return "uncalibrated"
	}
	return l.client.Protocol.Build
}

func (l *life) replayDefinitions(ctx context.Context) error {
	changed, err := l.leaveStartsToPluto(ctx)
	if err == nil && changed {
		_, err = l.listAll(ctx)
	}
	if err != nil {
		return err
	}
	steps := state.PlanLoad(l.ledger.Entries(), l.roster, l.buildID())
	if len(steps) == 0 {
		return nil
	}
	l.hideLink()
	taken, err := l.runSteps(ctx, steps)
	if l.showLink(); err != nil {
		return err
	}
	// Listing a connection takes pluto nearly as long as loading it. Where the outcome is plain, that can wait until it is ready.
	plain := func(step state.Step) bool {
		reached := l.ledger.Reach(step.Name)
		return step.Op == whack.Add && len(reached) == 1 && reached[0].Origin == state.FromWhack && l.replayed[step.Name].Added()
	}
	if taken && !slices.ContainsFunc(steps, func(step state.Step) bool { return !plain(step) }) {
		l.roster = l.roster.With(steps)
		return nil
	}
	_, err = l.listAll(ctx)
	return err
}

// listAll reads the roster anew.
func (l *life) listAll(ctx context.Context) (whack.Listing, error) {
	l.rosterStale.Store(false)
	listing, err := l.client.List(ctx, whack.Status)
	if err != nil {
		l.rosterStale.Store(true)
		return whack.Listing{}, err
	}
	for i, c := range listing.Connections {
		listing.Connections[i].Up = c.Up || l.held.has(c.Name)
	}
	l.roster = state.NewRoster(listing.Connections)
	l.ledger.Enrol(l.roster)
	l.rosterSerial = l.ledger.Serial()
	return listing, nil
}

// runSteps reports whether pluto took them all.
func (l *life) runSteps(ctx context.Context, steps []state.Step) (taken bool, err error) {
	var requests []whack.Request
	for _, step := range steps {
		if step.Op != whack.Add {
			requests = append(requests, l.client.Protocol.Request(step.Op, step.Name, ""))
		}
		for i, data := range step.Requests {
			// A connection's keys follow it.
			requests = append(requests, whack.Request{Ops: map[bool]whack.Op{true: whack.Add, false: whack.Key}[i == 0], Name: step.Name, Bytes: data})
		}
	}
	taken = true
	answered := func(i int, reply whack.Reply) {
		l.progress()
		if r, refusal := requests[i], reply.Err(); refusal != nil {
			l.Log.Warn("pluto rejects a request that an earlier one took", "request", r.String(), "error", refusal)
			l.report.noteRefusal(r.Name, refusal)
			taken = false
		} else if r.Ops == whack.Add {
			l.replayed[r.Name] = reply
		}
	}
	// A dying pluto ends a reply like any other. Once one has died in a replay, it is worth making sure after each step, to know over which.
	careful := l.history.unready > 0
	for len(requests) > 0 {
		l.rosterStale.Store(true)
		n := slices.IndexFunc(requests, func(r whack.Request) bool {
			return careful || r.Bytes == nil || !r.Ops.Has(whack.Add|whack.Key|whack.Route)
		})
		if n < 0 {
			n = len(requests)
		}
		if n > 0 {
			err = l.client.DoAll(ctx, requests[:n], answered)
		} else {
			n, err = 1, l.submit(ctx, requests[0], careful, func(reply whack.Reply) { answered(0, reply) })
		}
		if err != nil {
			return false, err
		}
		requests = requests[n:]
	}
	return taken, nil
}

// submit sends one request of a replay. With suspect, its connection is to blame if pluto ends over it.
func (l *life) submit(ctx context.Context, r whack.Request, suspect bool, answered func(whack.Reply)) error {
	if suspect {
		l.suspect = r.Name
	}
	reply, err := l.client.Submit(ctx, r)
	if err == nil {
		answered(reply)
	}
	if err == nil || errors.Is(err, whack.ErrUnsent) {
		l.suspect = ""
	}
	return err
}

// acquit clears the strikes of connections that pluto has lived with for a while.
func (l *life) acquit() {
	owing := l.lastInitiated()
	l.ledger.Revise(func(e *state.Entry) bool {
		if !e.SetAside() && !slices.Contains(owing, e.Name) {
			e.Strikes = 0
		}
		return true
	})
}
