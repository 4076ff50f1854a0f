// Package report puts what the ledger, the keeper and the last poll know on the board, from which the status is read,
// and tells in the log what becomes of the connections.
package report

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/chronicle"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
)

// A Poll is what the last poll of the running pluto found, and what was planned after it. It is empty while there is no pluto.
type Poll struct {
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
	History *chronicle.Chronicle
	// Unanswered lists the requests that pluto has accepted and not finished.
	Unanswered func() []gate.Unanswered
}

// A Reporter outlives each pluto. Any goroutine may call it.
type Reporter struct {
	config Config

	heard heard

	mu   sync.Mutex
	poll Poll
	// counted has each SA's last reading. It is nil before the first.
	counted map[bridge.Usage]uint64
	pasts   map[string]*past
	story   story
	// inherited has the standings of an earlier supervisor's connections that have no past yet. Began is when this one started.
	inherited map[string]chronicle.Standing
	began     time.Time
	callers   callers
	// beforeEdit is nil unless the config may be changing.
	beforeEdit []intent.Entry
}

// New makes a reporter.
func New(config Config) *Reporter {
	r := &Reporter{config: config, heard: heard{nudge: wait.NewNudge()}, story: story{log: config.Log, history: config.History, owesConverged: true}}
	r.inherited, r.began = maps.Clone(config.History.Standings()), time.Now()
	r.BeforeEdit()
	return r
}

// Problem raises a problem in the status and the log, or with a nil error clears it.
func Problem(board *health.Board, log hclog.Logger, code status.ProblemCode, err error) {
	if board.SetProblem(code, err) {
		log.Warn(strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n", "; "), "problem", string(code))
	}
}

// Problem is the function of that name, for the reporter's board.
func (r *Reporter) Problem(code status.ProblemCode, err error) {
	Problem(r.config.Board, r.config.Log, code, err)
}

// KernelError raises the problem of that name, if there is an error. A poll that goes well clears it.
func (r *Reporter) KernelError(err error) {
	if err != nil {
		r.Problem(status.ProblemKernel, err)
	}
}

// Fence fences connections whose policies another process has deleted, and says so.
func (r *Reporter) Fence(names []string) {
	for _, name := range r.config.Store.Fence(names) {
		r.config.Log.Warn("another process has deleted a connection's policies; it is fenced until a client or a restart asks for it", "connection", name)
	}
}

// NotePoll replaces the last poll. It shows with the next Publish.
func (r *Reporter) NotePoll(poll Poll) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.poll = poll
	if poll.Facts.Loaded == nil {
		r.story.owesConverged = true
		r.noteEntries()
	}
}

// KeepFresh publishes what comes between two polls, or without a pluto to poll: failures, and what bridges carry. It returns when ctx ends.
func (r *Reporter) KeepFresh(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.heard.nudge:
		case <-time.After(wait.UntilPulse(2 * time.Second)):
			if !r.config.Store.Keeper.Busy() {
				continue
			}
		}
		began := time.Now()
		r.Publish()
		wait.Sleep(ctx, max(100*time.Millisecond, 50*time.Since(began)))
	}
}

// Publish puts the connections on the board, and logs what has become of them.
func (r *Reporter) Publish() {
	r.mu.Lock()
	defer r.mu.Unlock()
	entries := r.config.Store.Ledger.Entries()
	all := r.gather(entries)
	var shown status.Status
	for _, k := range r.config.Store.Keeper.Kept() {
		shown.BridgedSAs += k.SAs
		if c := all[k.Name]; c != nil && (k.Claimed || k.Wanted || !c.loaded) {
			c.addKept(k)
		} else if !k.Wanted && !k.Draining {
			shown.Unclaimed = append(shown.Unclaimed, unclaimed(k))
		}
	}
	unmet := ""
	var listed []*connection
	for _, e := range entries {
		if c := all[e.Name]; c != nil {
			listed = append(listed, c)
			if c.lack.Op != "" && unmet == "" {
				unmet = fmt.Sprintf("connection %q is %s", status.Text(e.Name), c.describeLack())
			}
		}
	}
	policies := indexRules(r.config.Store.Keeper.Rules())
	shown.Connections, shown.Closed = r.describeAll(listed, policies, time.Now()), policies.leftovers(r.config.Store.Ledger.Closed())
	shown.Clients = r.callers.describe(listed, time.Now())
	shown.Pools = poolsOf(listed, shown.Clients, r.config.Store.Ledger)
	for _, d := range r.poll.Facts.Found.Drift {
		if c := all[d.Name]; c == nil || !c.entry.Fenced {
			shown.Drift = append(shown.Drift, status.Drift{Connection: status.Text(d.Name), Kind: d.Kind, Missing: d.Missing})
		}
	}
	slices.SortFunc(shown.Unclaimed, func(a, b status.Unclaimed) int { return cmp.Compare(a.Selector, b.Selector) })
	r.config.Board.Update(func(f *health.Facts) {
		// Slow readers of the status each hold on to the list that they began with, so one that is still true stays.
		if !slices.Equal(f.Connections, shown.Connections) {
			f.Connections = shown.Connections
		}
		f.Clients, f.Pools = shown.Clients, shown.Pools
		f.Unclaimed, f.Closed, f.Drift, f.BridgedSAs, f.Unmet = shown.Unclaimed, shown.Closed, shown.Drift, shown.BridgedSAs, unmet
	})
	r.story.tell(r.config.Board.Shared(), time.Now())
	r.TellSystemd()
}

// TellVerdict is for when the last poll has come to count as the latest.
func (r *Reporter) TellVerdict() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.story.tell(r.config.Board.Shared(), time.Now())
}

// describeAll gives the connections' lines, and brings their pasts up to date.
func (r *Reporter) describeAll(connections []*connection, policies *policies, now time.Time) []status.Connection {
	lines := make([]status.Connection, len(connections))
	pasts, counted := make(map[string]*past, len(connections)), map[bridge.Usage]uint64{}
	for i, c := range connections {
		name := c.entry.Name
		p := r.pasts[name]
		if p == nil {
			p = r.newPast(name)
		}
		pasts[name], lines[i] = p, c.describe()
		line := &lines[i]
		p.meter.read(c.observed.Usage, r.counted, counted, now)
		p.meter.show(line)
		p.noteEnds(c, policies, line)
		p.noteState(line, r.poll.Facts, now)
		if f, failed := r.heard.take(name, r.poll.Facts); failed && !p.knowsBetter(f, line.State) {
			r.fail(p, f)
		}
		if f, failed := c.evidentFailure(now); failed && !p.knowsOf(f, line.State) {
			r.fail(p, f)
		}
		line.LastError, line.Failures = p.lastError(line.State), p.failures
	}
	blameSharedPeers(connections, lines)
	for i, c := range connections {
		r.story.follow(&pasts[c.entry.Name].told, lines[i])
	}
	for name, p := range r.pasts {
		if pasts[name] == nil {
			r.story.ended(p.told, name)
		}
	}
	r.heard.dropOld(now)
	r.pasts, r.counted = pasts, counted
	r.noteStandings(lines, now)
	return lines
}

func (r *Reporter) fail(p *past, f whack.Failure) {
	p.failure = status.Failure{Time: f.Time, Reason: f.Reason, Line: status.Text(f.Line)}
	// Pluto names only the identity that has come.
	if c, _ := r.poll.Facts.Loaded.Get(f.Name); f.IsOfAnotherID() && c.PeerID != "" {
		p.failure.Line += " (the connection expects " + c.PeerID + ")"
	}
	p.failures++
	r.config.Board.Metrics.Failed(f.Reason)
}

// gather collects all that is known of each connection, but for what is kept.
func (r *Reporter) gather(entries []intent.Entry) map[string]*connection {
	facts, plan := r.poll.Facts, r.poll.Plan
	all := map[string]*connection{}
	for _, e := range entries {
		c := &connection{
			entry: e, polled: facts.Loaded != nil && e.Serial <= facts.LoadedSerial, outdated: len(e.Requests) > 0 && e.Build != r.poll.Build,
			owed: plan.Owed[e.Name], onLoan: plan.OnLoan[e.Name], wedged: plan.Wedged[e.Name], lack: plan.Lacks[e.Name], refusal: r.poll.Refusals[e.Name],
		}
		c.conn, c.loaded = facts.Loaded.Get(e.Name)
		if o := facts.Found.Connections[e.Name]; o != nil {
			c.observed = *o
		}
		// A definition with subnets= is shown as the connections that pluto made of it.
		if !e.Deleted && (c.loaded || !facts.Loaded.Has(e.Name)) {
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

func unclaimed(k state.Kept) status.Unclaimed {
	u := status.Unclaimed{Selector: k.Selector.String(), Bridged: k.Bridged}
	if k.Peer.IsValid() {
		u.Peer = k.Peer.String()
	}
	return u
}

// TellSystemd sums up the status in a line.
func (r *Reporter) TellSystemd() {
	if !r.config.Systemd.Present() {
		return
	}
	shown := r.config.Board.Shared()
	if shown.State != status.Running {
		r.config.Systemd.Status(shown.Ready.Reason)
		return
	}
	up := countUp(shown.Connections)
	r.config.Systemd.Status(fmt.Sprintf("pluto %s is running; connections up: %d of %d; restarts: %d", shown.Pluto.Version, up, len(shown.Connections), shown.Restarts))
}
