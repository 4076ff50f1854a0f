package supervisor

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// A surveyResult is what the last survey of the current pluto found. It is empty while there is none.
type surveyResult struct {
	roster *state.Roster
	found  state.Findings
	states []whack.State
	owed   map[string]bool
	wedged map[string]time.Time
	serial uint64 // as life.rosterSerial
}

// reporter has what the status needs beside the ledger and the keeper.
type reporter struct {
	sync.Mutex
	survey   surveyResult
	refusals map[string]refusal
	// Byte counts go on across rekeys and restarts: counted has each SA's last reading, totals each connection's sum.
	counted map[state.Usage]uint64
	totals  map[string]traffic
}

type traffic struct{ in, out uint64 }

func (r *reporter) noteSurvey(result surveyResult) {
	r.Lock()
	defer r.Unlock()
	r.survey = result
}

// A refusal is why pluto would not take a request of the replay.
type refusal struct {
	op  whack.Op
	why error
}

// noteRefusal keeps the first for each connection, since the later ones follow from it.
func (r *reporter) noteRefusal(request whack.Request, why error) {
	r.Lock()
	defer r.Unlock()
	if r.refusals[request.Name].why == nil {
		r.refusals[request.Name] = refusal{request.Ops, why}
	}
}

func (r *reporter) forgetRefusal(name string) {
	r.Lock()
	defer r.Unlock()
	delete(r.refusals, name)
}

// forgetRefusals comes before each replay.
func (r *reporter) forgetRefusals() {
	r.Lock()
	defer r.Unlock()
	r.refusals = map[string]refusal{}
}

// facts is all that is known of one connection.
type facts struct {
	entry                    state.Entry
	conn                     whack.Connection
	surveyed, loaded         bool
	observed                 state.Observation
	bridged, closed          bool
	negotiating, owed, stale bool
	wedged                   time.Time
	unanswered               gate.Unanswered
	refusal                  refusal
}

// describe gives a connection's line of the status, but for its bytes.
func (f facts) describe() health.Connection {
	e := f.entry
	c := health.Connection{Name: health.Text(e.Name), Origin: string(e.Origin), State: health.Loaded}
	c.Wanted = !e.Idle() && !f.conn.Shunt && (f.owed || !f.conn.Template() && (e.Up == state.Yes || f.conn.Up && e.Up != state.No))
	if !f.unanswered.Since.IsZero() {
		c.Request, c.Since = f.unanswered.Request.Ops.String(), f.unanswered.Since
	}
	switch {
	case e.Fenced:
		c.State, c.Detail = health.Fenced, "another process deleted its policies"
	case e.SetAside():
		c.State, c.Detail = health.Stuck, "set aside: pluto ended each time that it was replayed"
	case f.surveyed && !f.loaded:
		c.State, c.Detail = health.Stuck, "not loaded: pluto did not take it from the config; see its log"
		if f.stale {
			c.Detail = "not loaded: it can't be encoded for this build of Libreswan; declare it again"
		} else if f.refusal.why != nil {
			c.Detail = "not loaded: " + f.refusal.why.Error()
		}
	case f.surveyed && f.refusal.op == whack.Route && !f.observed.Policy:
		c.State, c.Detail = health.Stuck, "not routed: "+f.refusal.why.Error()
	case !f.wedged.IsZero():
		c.State, c.Detail, c.Since = health.Stuck, "its exchange has no timer", cmp.Or(c.Since, f.wedged)
	case len(f.observed.Peers) > 0 && !f.bridged:
		c.State = health.Up
	case f.negotiating:
		c.State = health.Negotiating
	case f.observed.Policy || f.closed:
		c.State = health.Routed
	}
	if c.Detail == "" && f.refusal.why != nil && f.refusal.op != whack.Route {
		c.Detail = fmt.Sprintf("pluto refused the replay's %v: %v", f.refusal.op, f.refusal.why)
	}
	if !f.surveyed {
		c.Detail = cmp.Or(c.Detail, "waiting for pluto")
	}
	// That traffic flows on old SAs matters most.
	if f.bridged && f.wedged.IsZero() && !e.Fenced {
		c.State = health.Bridged
	}
	return c
}

// publish puts the connections on the board.
func (s *supervisor) publish() {
	r := &s.report
	r.Lock()
	defer r.Unlock()
	survey, build := r.survey, ""
	if l := s.current.Load(); l != nil {
		build = l.buildID()
	}
	all := map[string]*facts{}
	entries := s.ledger.Entries()
	for _, e := range entries {
		f := &facts{entry: e, surveyed: survey.roster != nil && e.Serial <= survey.serial, owed: survey.owed[e.Name], wedged: survey.wedged[e.Name], refusal: r.refusals[e.Name]}
		f.conn, f.loaded = survey.roster.Get(e.Name)
		f.stale = len(e.Requests) > 0 && e.Build != build
		if o := survey.found.Connections[e.Name]; o != nil {
			f.observed = *o
		}
		// A definition with subnets= is shown as the connections that pluto made of it.
		if !e.Deleted && (f.loaded || !survey.roster.Loaded(e.Name)) {
			all[e.Name] = f
		}
	}
	for _, st := range survey.states {
		if f := all[st.Name]; f != nil && !st.Settled() {
			f.negotiating = true
		}
	}
	for _, u := range s.gate.Unanswered() {
		if f := all[u.Request.Name]; f != nil && (f.unanswered.Since.IsZero() || u.Since.Before(f.unanswered.Since)) {
			f.unanswered = u
		}
	}
	var status health.Status
	for _, k := range s.keeper.Kept() {
		status.BridgedSAs += k.SAs
		if f := all[k.Name]; f != nil && (k.Claimed || !f.loaded) {
			f.bridged, f.closed = f.bridged || k.Bridged, f.closed || !k.Draining
			f.observed.Usage = slices.Concat(f.observed.Usage, k.Usage)
		} else if k.Tunnel && !k.Draining {
			status.Unclaimed = append(status.Unclaimed, unclaimed(k))
		}
	}
	counted, totals := map[state.Usage]uint64{}, map[string]traffic{}
	for _, e := range entries {
		if f := all[e.Name]; f != nil {
			c := f.describe()
			totals[e.Name] = r.count(e.Name, f.observed.Usage, counted)
			c.InBytes, c.OutBytes = totals[e.Name].in, totals[e.Name].out
			status.Connections = append(status.Connections, c)
		}
	}
	r.counted, r.totals = counted, totals
	for _, d := range survey.found.Drift {
		if f := all[d.Name]; f == nil || !f.entry.Fenced {
			status.Drift = append(status.Drift, health.Drift{Connection: health.Text(d.Name), Kind: d.Kind, Missing: d.Missing})
		}
	}
	slices.SortFunc(status.Unclaimed, func(a, b health.Unclaimed) int { return cmp.Compare(a.Selector, b.Selector) })
	s.board.Update(func(f *health.Facts) {
		f.Connections, f.Unclaimed, f.Drift, f.BridgedSAs = status.Connections, status.Unclaimed, status.Drift, status.BridgedSAs
	})
	s.tellSystemd()
}

func unclaimed(k state.Kept) health.Unclaimed {
	u := health.Unclaimed{Selector: k.Selector, Bridged: k.Bridged}
	if k.Peer.IsValid() {
		u.Peer = k.Peer.String()
	}
	return u
}

// count adds to a connection's total what its SAs have carried since their last reading.
func (r *reporter) count(name string, usage []state.Usage, counted map[state.Usage]uint64) traffic {
	total := r.totals[name]
	for _, u := range usage {
		sa := state.Usage{SPI: u.SPI, Inbound: u.Inbound}
		before := max(r.counted[sa], counted[sa])
		if counted[sa] = max(before, u.Bytes); u.Inbound {
			total.in += counted[sa] - before
		} else {
			total.out += counted[sa] - before
		}
	}
	return total
}

// tellSystemd sums up the status in a line.
func (s *supervisor) tellSystemd() {
	if !s.systemd.Present() {
		return
	}
	status := s.board.Status()
	if status.State != health.Running {
		s.systemd.Status(status.Ready.Reason)
		return
	}
	up := 0
	for _, c := range status.Connections {
		if c.State == health.Up {
			up++
		}
	}
	s.systemd.Status(fmt.Sprintf("pluto %s is running; connections up: %d of %d; restarts: %d", status.Pluto.Version, up, len(status.Connections), status.Restarts))
}
