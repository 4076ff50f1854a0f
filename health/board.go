// Package health judges pluto, and tells people, Kubernetes, systemd and Prometheus the result.
package health

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"pluto-supervisor/internal/status"
)

const (
	// loopLimit is how long the supervisor's loop may be busy before it counts as stuck.
	loopLimit = 3 * time.Minute
	// failureLimit is how long pluto may fail to start before a new supervisor is worth a try.
	failureLimit = 5 * time.Minute
	// keptRecoveries bounds the history.
	keptRecoveries = 10
)

// Facts are what the verdicts are drawn from. Slices are replaced, never changed in place.
type Facts struct {
	status.Status
	// Beat is when the supervisor's loop last came round.
	Beat time.Time
	// AwaySince is since when no pluto has been ready.
	AwaySince time.Time
	// Silence is how long pluto has left a probe unanswered, once that is unusual.
	Silence time.Duration
	Deaf    bool
	// Unpolled is set while Connections may lag behind a client's request, or behind the kernel.
	Unpolled bool
	// Unmet says what some connection lacks of what is asked of it, if its state does not show that.
	Unmet string
	// Unapplied says how the config's files differ from what pluto has, if they are to be applied unasked.
	Unapplied string
}

// A Board holds the latest facts in memory, so that no answer ever waits for pluto or the kernel.
type Board struct {
	Metrics *Metrics

	mu       sync.Mutex
	facts    Facts
	problems map[status.ProblemCode]string
	// earlier has the recoveries that earlier supervisors have recorded.
	earlier []status.Recovery
	// reloads counts those that are under way.
	reloads int
}

// NewBoard starts in the state Starting.
func NewBoard(version string) *Board {
	b := &Board{problems: map[status.ProblemCode]string{}}
	b.facts = Facts{Status: status.Status{State: status.Starting, Version: version, Unit: status.OwnUnit()}, Beat: time.Now(), AwaySince: time.Now(), Unpolled: true}
	b.Metrics = newMetrics(b)
	return b
}

// Update changes the facts, and times the last recovery by them.
func (b *Board) Update(change func(*Facts)) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change(&b.facts)
	if len(b.facts.Recoveries) == 0 || b.facts.State != status.Running {
		return
	}
	last := &b.facts.Recoveries[len(b.facts.Recoveries)-1]
	took := time.Since(last.Time).Seconds()
	if last.ReadySeconds == 0 {
		last.ReadySeconds = took
		b.Metrics.recoveries.WithLabelValues("ready").Observe(took)
	}
	if last.ConvergedSeconds == 0 && b.facts.converged().OK {
		last.ConvergedSeconds = took
		b.Metrics.recoveries.WithLabelValues("converged").Observe(took)
	}
}

// Recover records that a pluto is being replaced.
func (b *Board) Recover(r status.Recovery) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.Cause != status.CauseTakeover {
		b.facts.Restarts++
		b.Metrics.restarts.WithLabelValues(string(r.Cause)).Inc()
	}
	b.facts.Recoveries = append(b.facts.Recoveries[max(0, len(b.facts.Recoveries)-keptRecoveries+1):], r)
}

// BeginReload shows a reload as under way, until end is called.
func (b *Board) BeginReload() (end func()) {
	b.Update(func(f *Facts) { b.reloads, f.ReloadingSince = b.reloads+1, cmp.Or(f.ReloadingSince, time.Now()) })
	return func() {
		b.Update(func(f *Facts) {
			if b.reloads--; b.reloads == 0 {
				f.ReloadingSince = time.Time{}
			}
		})
	}
}

// Inherit puts the recoveries of earlier supervisors before our own.
func (b *Board) Inherit(earlier []status.Recovery) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.earlier = earlier
}

// SetProblem raises a problem, or with a nil error clears it, and reports whether it is newly raised.
func (b *Board) SetProblem(code status.ProblemCode, err error) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	_, had := b.problems[code]
	if err == nil {
		delete(b.problems, code)
		return false
	}
	b.problems[code] = strings.ReplaceAll(err.Error(), "\n", "; ") // joined errors have a line each
	return !had
}

// Status is the present state, with its verdicts.
func (b *Board) Status() status.Status {
	s := b.Shared()
	s.Connections = append([]status.Connection{}, s.Connections...)
	for i, c := range s.Connections {
		s.Connections[i] = c.Aged()
	}
	return s
}

// Shared is Status without a copy of the connections, which must not be changed, and lack their AgeSeconds.
func (b *Board) Shared() status.Status {
	b.mu.Lock()
	defer b.mu.Unlock()
	s := b.facts.Status
	s.Live, s.Ready, s.Converged = b.facts.live(time.Now()), b.facts.ready(), b.facts.converged()
	// Copies, which also make an empty list [] in JSON and not null.
	s.Recoveries, s.Closed = b.recoveries(), append([]status.Leftover{}, s.Closed...)
	s.Pools, s.Certificates = append([]status.Pool{}, s.Pools...), append([]status.Certificate{}, s.Certificates...)
	if s.Clients == nil {
		s.Clients = []status.Client{}
	}
	s.Unclaimed, s.Drift, s.Problems = append([]status.Unclaimed{}, s.Unclaimed...), append([]status.Drift{}, s.Drift...), []status.Problem{}
	for _, code := range slices.Sorted(maps.Keys(b.problems)) {
		s.Problems = append(s.Problems, status.Problem{Code: code, Message: b.problems[code]})
	}
	return s
}

// Recoveries are those of the status.
func (b *Board) Recoveries() []status.Recovery {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.recoveries()
}

// recoveries drops takeovers and planned restarts first, so that a run of those doesn't push out the evidence of a crash.
func (b *Board) recoveries() []status.Recovery {
	all := append(append([]status.Recovery{}, b.earlier...), b.facts.Recoveries...)
	for len(all) > keptRecoveries {
		at := max(0, slices.IndexFunc(all[:keptRecoveries/2], func(r status.Recovery) bool { return r.Evidence == nil }))
		all = slices.Delete(all, at, at+1)
	}
	return all
}

// inOrder reports whether all is converged, or would be but for the connections that await their peers.
func (b *Board) inOrder() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.facts.convergedButFor(func(c status.Connection) bool { return c.AwaitsPeer }).OK
}

// Verdict answers one probe: live, ready or converged.
func (b *Board) Verdict(probe string) status.Verdict {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch probe {
	case "live":
		return b.facts.live(time.Now())
	case "ready":
		return b.facts.ready()
	}
	return b.facts.converged()
}

func no(reason string) status.Verdict { return status.Verdict{Reason: reason} }

// live fails only when killing the supervisor could help.
func (f *Facts) live(now time.Time) status.Verdict {
	if stuck := now.Sub(f.Beat); stuck > loopLimit {
		return no(fmt.Sprintf("the supervisor's loop has been stuck for %v", stuck.Round(time.Second)))
	}
	if away := now.Sub(f.AwaySince); f.State != status.Running && f.Pluto.Error != "" && away > failureLimit && f.BridgedSAs == 0 {
		return no(fmt.Sprintf("pluto has failed to start for %v, and no SA is left to protect: %s", away.Round(time.Second), f.Pluto.Error))
	}
	return status.Verdict{OK: true}
}

func (f *Facts) ready() status.Verdict {
	switch {
	case f.State == status.Stopping:
		return no("the supervisor is stopping")
	case f.State != status.Running && f.Pluto.Error != "":
		return no("pluto can't start: " + f.Pluto.Error)
	case f.State != status.Running:
		return no("pluto has yet to load everything (state: " + string(f.State) + ")")
	case f.Silence > 0:
		return no(fmt.Sprintf("pluto has not answered for %v", f.Silence))
	case f.Deaf:
		return no("a client has told pluto not to listen")
	}
	return status.Verdict{OK: true}
}

func (f *Facts) converged() status.Verdict {
	return f.convergedButFor(func(status.Connection) bool { return false })
}

func (f *Facts) convergedButFor(excused func(status.Connection) bool) status.Verdict {
	if ready := f.ready(); !ready.OK {
		return ready
	}
	if f.Unpolled {
		return no("a change has yet to be checked against pluto and the kernel")
	}
	for _, c := range f.Connections {
		if (c.Wanted && c.State != status.Up || c.State == status.Bridged || c.State == status.Stuck) && !excused(c) {
			return no(c.Summary())
		}
		if c.State == status.Up && c.Traffic == status.Blocked {
			return no(c.Summary())
		}
	}
	if unmet := cmp.Or(f.Unmet, f.Unapplied); unmet != "" {
		return no(unmet)
	}
	if len(f.Drift) > 0 {
		return no(fmt.Sprintf("the kernel lacks %s of connection %q", f.Drift[0].Missing, f.Drift[0].Connection))
	}
	if len(f.Unclaimed) > 0 {
		return no("nobody has declared what was inherited for " + f.Unclaimed[0].Selector)
	}
	return status.Verdict{OK: true}
}
