package supervisor

import (
	"context"
	"errors"
	"fmt"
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

// replayUntilDone reports false if the life ends first. A pluto that is dying ends it, and the probe sees to one that hangs.
func (l *life) replayUntilDone(ctx context.Context) bool {
	// A pluto that dies cuts a replay short once, or twice if it is slow about it. More often, the cause is another.
	const explainedByDeath = 2
	for failures := 1; ; failures++ {
		err := l.replay(ctx)
		if err == nil {
			l.reportLostSettings()
			return true
		}
		l.Log.Debug("the replay was cut short", "error", err)
		if failures > explainedByDeath && ctx.Err() == nil {
			l.problem(health.ProblemReplay, fmt.Errorf("pluto runs, but can't be given its connections, which is tried again each second: %w", err))
		}
		if !sleep(ctx, time.Second) {
			return false
		}
	}
}

// replay brings a new pluto to where the last one was, but for initiating. The gate is closed meanwhile, so we have pluto to ourselves.
func (l *life) replay(ctx context.Context) error {
	l.report.forgetRefusals()
	globals := l.ledger.Globals()
	err := l.awaitConfig(ctx)
	l.closeTap()
	l.pinSocket()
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
		return err
	}
	if globals.Reload {
		l.ledger.UpdateGlobals(func(g *state.Globals) { g.Reload = false })
	}
	l.board.Update(func(f *health.Facts) { f.Deaf = globals.Deaf })
	return nil
}

// awaitConfig waits for the addconn that pluto forks to load its config file.
func (l *life) awaitConfig(ctx context.Context) error {
	// 4.x's addconn also initiates, and one of those may never return.
	const patience = 30 * time.Second
	defer l.showLink()
	var cpu uint64
	var awaited proc.Awaited
	for began, active := time.Now(), time.Now(); time.Since(active) < patience; {
		asked := time.Now()
		reply, err := l.client.Ask(ctx, whack.ProcessStatus, "")
		if err != nil || !strings.Contains(string(reply), "addconn") {
			return err
		}
		// addconn says listen after its last add, and before it routes or initiates.
		if l.leftoverLink && xfrm.IKEListening() {
			l.showLink()
		}
		cpuNow, awaitedNow := l.loadingWork()
		// Our own questions cost pluto a tick now and then. Name lookups cost no CPU:
		// addconn's show in what it waits for, and pluto's in how long it takes to answer.
		if cpuNow > cpu+5 || awaitedNow != awaited || time.Since(asked) > time.Second {
			cpu, awaited, active = cpuNow, awaitedNow, time.Now()
			l.progress()
		}
		if !sleep(ctx, pollPause(began)) {
			return ctx.Err()
		}
	}
	l.Log.Warn("pluto's addconn has stalled; going on without it")
	return nil
}

// loadingWork gives the CPU time of pluto and its addconn, and what addconn waits for.
func (l *life) loadingWork() (cpu uint64, awaited proc.Awaited) {
	// What can't be read counts as no work.
	pluto, _ := proc.ReadStat(l.child.Pid)
	children, _ := proc.Children(l.child.Pid)
	cpu = pluto.CPU
	for _, child := range children {
		activity, _ := proc.Observe(child.Pid)
		cpu, awaited = cpu+child.CPU, activity.Awaited
	}
	return cpu, awaited
}

// pinSocket keeps pluto within reach if a clean-up script removes its socket's file.
func (l *life) pinSocket() {
	if l.unpinSocket != nil {
		return
	}
	var err error
	if l.unpinSocket, err = l.client.Pin(); err != nil {
		l.Log.Debug("pluto is reached by its socket's name alone", "error", err)
	}
}

// ensureListening reads the roster of a pluto that listens. Its addconn has told it to, unless that failed.
func (l *life) ensureListening(ctx context.Context) error {
	listing, err := l.listAll(ctx)
	if err != nil || len(listing.Interfaces) > 0 {
		return err
	}
	if _, err = l.client.Ask(ctx, whack.Listen, ""); err == nil {
		_, err = l.listAll(ctx)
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
	l.addresses.notePluto(listing.Interfaces)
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
			l.report.noteRefusal(r, refusal)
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
