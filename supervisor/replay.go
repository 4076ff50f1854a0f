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
	for _, step := range []func(context.Context) error{l.replaySettings, l.replayDefinitions} {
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
		err = l.runSteps(ctx, steps)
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
	l.owe(time.Now())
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
		if !sleep(ctx, min(time.Millisecond+time.Since(began)/50, 250*time.Millisecond)) {
			return ctx.Err()
		}
	}
	l.Log.Warn("pluto's addconn has stalled; going on without it")
	return nil
}

func (l *life) replaySettings(ctx context.Context) error {
	// addconn says this too, unless it fails.
	_, err := l.client.Ask(ctx, whack.Listen, "")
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
	if _, err := l.listAll(ctx); err != nil {
		return err
	}
	steps := state.PlanLoad(l.ledger.Entries(), l.roster, l.buildID())
	if len(steps) == 0 {
		return nil
	}
	l.hideLink()
	err := l.runSteps(ctx, steps)
	if l.showLink(); err == nil {
		_, err = l.listAll(ctx)
	}
	return err
}

// listAll reads the roster anew, and returns pluto's states.
func (l *life) listAll(ctx context.Context) ([]whack.State, error) {
	l.rosterStale.Store(false)
	listing, err := l.client.List(ctx, whack.Status)
	if err != nil {
		l.rosterStale.Store(true)
		return nil, err
	}
	l.roster = state.NewRoster(listing.Connections)
	l.ledger.Enrol(l.roster)
	l.rosterSerial = l.ledger.Serial()
	return listing.States, nil
}

func (l *life) runSteps(ctx context.Context, steps []state.Step) error {
	// A dying pluto ends a reply like any other. Once one has died in a replay, it is worth a probe after each step to know over which.
	careful := l.history.unready > 0
	for _, step := range steps {
		l.progress()
		l.rosterStale.Store(true)
		if careful {
			l.suspect = step.Name
		}
		requests := []whack.Request{l.client.Protocol.Request(step.Op, step.Name, "")}
		if step.Op == whack.Add {
			requests = nil
			for _, data := range step.Requests {
				requests = append(requests, whack.Request{Ops: whack.Add, Name: step.Name, Bytes: data})
			}
		}
		for i, r := range requests {
			send := l.client.Do
			if careful || !step.Op.Has(whack.Add|whack.Route) {
				send = l.client.Submit
			}
			reply, err := send(ctx, r)
			if errors.Is(err, whack.ErrUnsent) {
				l.suspect = ""
			}
			if err != nil {
				return err
			}
			if refusal := reply.Err(); refusal != nil {
				l.Log.Warn("pluto rejects a request that an earlier one took", "request", r.String(), "error", refusal)
				l.report.noteRefusal(step.Name, refusal)
			} else if step.Op == whack.Add && i == 0 {
				l.replayed[step.Name] = reply
			}
		}
		l.suspect = ""
	}
	return nil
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
