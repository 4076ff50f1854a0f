// Package report puts what the ledger, the keeper and the last survey know on the board, from which the status is read.
package report

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
	"pluto-supervisor/state"
	"pluto-supervisor/supervisor/converge"
)

// A Survey is what the last survey of the running pluto found, and what was planned after it. It is empty while there is no pluto.
type Survey struct {
	Facts converge.Facts
	Plan  converge.Plan
	// Build is that of the recordings which pluto takes.
	Build string
	// Refusals has what pluto said to a request of its recovery, where no step of the plan shows that.
	Refusals map[string]error
}

// Config is what a Reporter needs.
type Config struct {
	Log     hclog.Logger
	Board   *health.Board
	Systemd *health.Systemd
	Store   state.Store
	// Unanswered lists the requests that pluto has accepted and not finished.
	Unanswered func() []gate.Unanswered
}

// A Reporter outlives each pluto. Any goroutine may call it.
type Reporter struct {
	config Config

	mu     sync.Mutex
	survey Survey
	// Byte counts go on across rekeys and restarts: counted has each SA's last reading, totals each connection's sum.
	counted map[state.Usage]uint64
	totals  map[string]traffic
}

type traffic struct{ in, out uint64 }

// New makes a reporter.
func New(config Config) *Reporter { return &Reporter{config: config} }

// Problem raises a problem in the status and the log, or with a nil error clears it.
func Problem(board *health.Board, log hclog.Logger, code health.ProblemCode, err error) {
	if board.SetProblem(code, err) {
		log.Warn(err.Error(), "problem", string(code))
	}
}

// Problem is the function of that name, for the reporter's board.
func (r *Reporter) Problem(code health.ProblemCode, err error) {
	Problem(r.config.Board, r.config.Log, code, err)
}

// KernelError raises the problem of that name, if there is an error. A survey that goes well clears it.
func (r *Reporter) KernelError(err error) {
	if err != nil {
		r.Problem(health.ProblemKernel, err)
	}
}

// Fence fences connections whose policies another process has deleted, and says so.
func (r *Reporter) Fence(names []string) {
	for _, name := range r.config.Store.Fence(names) {
		r.config.Log.Warn("another process has deleted a connection's policies; it is fenced until a client or a restart asks for it", "connection", name)
	}
}

// NoteSurvey replaces the last survey. It shows with the next Publish.
func (r *Reporter) NoteSurvey(survey Survey) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.survey = survey
}

// Publish puts the connections on the board.
func (r *Reporter) Publish() {
	r.mu.Lock()
	defer r.mu.Unlock()
	entries := r.config.Store.Ledger.Entries()
	all := r.gather(entries)
	var status health.Status
	for _, k := range r.config.Store.Keeper.Kept() {
		status.BridgedSAs += k.SAs
		if c := all[k.Name]; c != nil && (k.Claimed || k.Wanted || !c.loaded) {
			c.bridged, c.closed = c.bridged || k.Bridged, c.closed || !k.Draining
			c.observed.Usage = slices.Concat(c.observed.Usage, k.Usage)
		} else if !k.Wanted && !k.Draining {
			status.Unclaimed = append(status.Unclaimed, unclaimed(k))
		}
	}
	unmet := ""
	counted, totals := map[state.Usage]uint64{}, map[string]traffic{}
	for _, e := range entries {
		if c := all[e.Name]; c != nil {
			line := c.describe()
			totals[e.Name] = r.count(e.Name, c.observed.Usage, counted)
			line.InBytes, line.OutBytes = totals[e.Name].in, totals[e.Name].out
			status.Connections = append(status.Connections, line)
			if c.lack.Op != "" && unmet == "" {
				unmet = fmt.Sprintf("connection %q is %s", line.Name, c.describeLack())
			}
		}
	}
	r.counted, r.totals = counted, totals
	for _, d := range r.survey.Facts.Found.Drift {
		if c := all[d.Name]; c == nil || !c.entry.Fenced {
			status.Drift = append(status.Drift, health.Drift{Connection: health.Text(d.Name), Kind: d.Kind, Missing: d.Missing})
		}
	}
	slices.SortFunc(status.Unclaimed, func(a, b health.Unclaimed) int { return cmp.Compare(a.Selector, b.Selector) })
	r.config.Board.Update(func(f *health.Facts) {
		f.Connections, f.Unclaimed, f.Drift, f.BridgedSAs, f.Unmet = status.Connections, status.Unclaimed, status.Drift, status.BridgedSAs, unmet
	})
	r.TellSystemd()
}

// gather collects all that is known of each connection, but for what is kept.
func (r *Reporter) gather(entries []state.Entry) map[string]*connection {
	facts, plan := r.survey.Facts, r.survey.Plan
	all := map[string]*connection{}
	for _, e := range entries {
		c := &connection{
			entry: e, surveyed: facts.Roster != nil && e.Serial <= facts.RosterSerial, outdated: len(e.Requests) > 0 && e.Build != r.survey.Build,
			owed: plan.Owed[e.Name], wedged: plan.Wedged[e.Name], lack: plan.Lacks[e.Name], refusal: r.survey.Refusals[e.Name],
		}
		c.conn, c.loaded = facts.Roster.Get(e.Name)
		if o := facts.Found.Connections[e.Name]; o != nil {
			c.observed = *o
		}
		// A definition with subnets= is shown as the connections that pluto made of it.
		if !e.Deleted && (c.loaded || !facts.Roster.Loaded(e.Name)) {
			all[e.Name] = c
		}
	}
	for _, s := range facts.States {
		if c := all[s.Name]; c != nil && !s.Settled() {
			c.negotiating = true
		}
	}
	for _, u := range r.config.Unanswered() {
		if c := all[u.Request.Name]; c != nil && (c.unanswered.Since.IsZero() || u.Since.Before(c.unanswered.Since)) {
			c.unanswered = u
		}
	}
	return all
}

func unclaimed(k state.Kept) health.Unclaimed {
	u := health.Unclaimed{Selector: k.Selector.String(), Bridged: k.Bridged}
	if k.Peer.IsValid() {
		u.Peer = k.Peer.String()
	}
	return u
}

// count adds to a connection's total what its SAs have carried since their last reading.
func (r *Reporter) count(name string, usage []state.Usage, counted map[state.Usage]uint64) traffic {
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

// TellSystemd sums up the status in a line.
func (r *Reporter) TellSystemd() {
	if !r.config.Systemd.Present() {
		return
	}
	status := r.config.Board.Status()
	if status.State != health.Running {
		r.config.Systemd.Status(status.Ready.Reason)
		return
	}
	up := 0
	for _, c := range status.Connections {
		if c.State == health.Up {
			up++
		}
	}
	r.config.Systemd.Status(fmt.Sprintf("pluto %s is running; connections up: %d of %d; restarts: %d", status.Pluto.Version, up, len(status.Connections), status.Restarts))
}
