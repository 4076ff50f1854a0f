// Package converge is the planner: it turns intent and facts into actions, and says when to look again.
//
// Invariants:
//   - It does no I/O, reads no clock and starts no goroutine.
//   - Each plan is made from the whole intent and the latest facts, so a missed event costs time and nothing else.
//   - A recovery is the plan for a pluto that has nothing yet, or for a connection that a reload has replaced.
//     Any other action is a repair, and has a reason.
//   - While pluto is retrying by itself, or has given up as its config tells it to, it is left alone.
package converge

import (
	"net/netip"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
)

// Options are what stays the same for one pluto.
type Options struct {
	Quirks libreswan.Quirks
	// Build is that of the recordings which pluto takes, and Config is the file that it has loaded.
	Build, Config string
	// Repair allows the actions that are no part of a recovery.
	Repair bool
	// WedgePatience is how long a connection may be wedged before pluto is restarted for it. LastRestart is when a repair last restarted it.
	WedgePatience time.Duration
	LastRestart   time.Time
}

// Intent is what the config and the clients last asked for.
type Intent struct {
	Entries []intent.Entry
	// Deaf is set if a client has told pluto not to listen.
	Deaf bool
	// Unread is set if we can't read clients' requests. The entries then serve for the recovery, and may be outdated after it.
	Unread bool
}

// Facts are what is known of pluto, the kernel and the host.
type Facts struct {
	// Poll counts the polls of this pluto. While it is zero, clients wait, and there is only the list of connections to go by.
	Poll int
	// Time is from before pluto was asked.
	Time   time.Time
	Loaded *whack.Loaded
	// LoadedSerial was the ledger's when the list of connections was read. Later entries can't be in it.
	LoadedSerial uint64
	States       []whack.State
	Found        bridge.Findings
	Kept         []state.Kept
	Host         Host
	Groups       Groups
	News         News
	// Contacting has the sections that pluto has with initial-contact=yes only because we have added that.
	Contacting map[string]bool
	// Lookups has the addresses that names have now, for those of the last plan that have been answered.
	Lookups map[NamedPeer][]netip.Addr
}

// News is what has happened since the last poll, and shows in no listing.
type News struct {
	// GivenUp has the time at which pluto gave up on the answer to a connection's IKE_AUTH request.
	GivenUp map[string]time.Time
	// Ignored has the kept tunnels whose peers go on using the old SAs although there are new ones.
	Ignored []bridge.Peering
	// Refused has the connections whose peer has refused our authentication.
	Refused map[string]bool
	// Dismissed has the kept tunnels that a client has ended, and whose peers are not to be called for them.
	Dismissed []bridge.Peering
	// Listened is set if a client has told pluto to listen, which may have made it drop connections.
	Listened bool
	// Reloaded has the sections whose connections a reload has left only loaded, as a new pluto has them.
	Reloaded map[string]bool
}

// An Action is one thing to do to pluto. Whoever carries it out tells the planner with Took.
type Action struct {
	Op   status.Action
	Name string
	// Repair is set unless the action is part of a recovery. Reason says which intent is unmet.
	Repair bool
	Reason string
	// Addr is the peer of an initiate or a renegotiation, or the address to listen on.
	Addr netip.Addr
	// MovedTo is set for a load that follows a peer from Addr to one of these.
	MovedTo []netip.Addr
	// Turn is for an initiate.
	Turn Turn
	// Withdraws is set for a contact that gives the connection its own definition back.
	Withdraws bool
	// Requests are the recorded ones of a load. Without them, the connection is to be read from the config again.
	Requests [][]byte
	// Traffic is what an opportunistic connection is initiated for.
	Traffic xfrm.Selector
	// Child is the Child SA to demote, or for an unroute of one instance of a template, a state of that.
	Child whack.State
	// Cause is that of a restart.
	Cause status.Cause

	step step
	// restarts is set if the connection is to be initiated after the action.
	restarts bool
	// lends is set for the initiate of a tunnel that nobody has asked to be up.
	lends bool
	// clientWaits is set for a listen in the midst of a client's request.
	clientWaits bool
}

// A Lack is what a connection has yet to get before it is loaded and routed as it is meant to be.
type Lack struct {
	Op status.Action
	// WaitsFor is why the action can't be taken now, and Refusal what pluto said to the last attempt. Both may be empty.
	WaitsFor string
	Refusal  error
}

// A Plan is what to do now, in that order, and what is left after it.
type Plan struct {
	Actions []Action
	// Next is when another action falls due, or zero.
	Next  time.Time
	Lacks map[string]Lack
	// Owed has the connections that we have undertaken to bring up, and that are not up yet.
	Owed map[string]bool
	// OnLoan has the connections that pluto means to keep up only because we have initiated them.
	OnLoan map[string]bool
	// Wedged says since when each wedged connection has been so.
	Wedged map[string]time.Time
	// HeldBack is why pluto is not told to listen on an address that a connection is waiting for.
	HeldBack error
	// Lookups has the peers whose names are to be looked up, again and again until a plan no longer has them.
	Lookups []NamedPeer
}

// A Planner plans for one pluto. It remembers only what has been tried, and when.
type Planner struct {
	options Options
	ladders map[string]*ladder
	// last are the facts of the last plan.
	last       Facts
	rounds     int
	wedges     wedgeWatch
	namedPeers map[NamedPeer]peerWatch
}

// New makes the planner for a pluto that has just started.
func New(options Options) *Planner {
	return &Planner{options: options, ladders: map[string]*ladder{}}
}

// A round is the making of one plan.
type round struct {
	planner *Planner
	options Options
	intent  Intent
	facts   Facts
	now     time.Time
	// isNew is set if no plan has been made from these facts before.
	isNew bool
	// states and kept are those of the facts, and drift has some of their drift, a missing trap first, all by connection.
	states map[string][]whack.State
	kept   map[string][]state.Kept
	drift  map[string]bridge.Drift
	// serials has those of all states.
	serials map[int]bool
	// peersWithIKE has the peers with which some connection has an established IKE SA.
	peersWithIKE map[netip.Addr]bool

	plan      Plan
	initiates []*initiate
}

// A subject is one connection in a round.
type subject struct {
	entry  intent.Entry
	conn   whack.Connection
	loaded bool
	// reloaded is set in the first round after a reload has left the connection only loaded.
	reloaded bool
	ladder   *ladder
}

// Plan may be called any number of times. An action that is not carried out is planned again.
func (p *Planner) Plan(intent Intent, facts Facts, now time.Time) Plan {
	r := p.newRound(intent, facts, now)
	r.watchNamedPeers()
	for _, e := range intent.Entries {
		s := subject{entry: e, reloaded: r.isNew && facts.News.Reloaded[whack.Section(e.Name)]}
		if s.reloaded {
			delete(p.ladders, e.Name)
		}
		s.ladder = p.ladderOf(e)
		s.conn, s.loaded = facts.Loaded.Get(e.Name)
		// The list of connections can't show what a client has declared since it was read.
		if e.Serial <= facts.LoadedSerial {
			r.planConnection(s)
		}
		p.keepIfInUse(e.Name, s.ladder, now)
	}
	if !r.loading() {
		r.planListen()
		r.planIgnored()
		r.planContacts()
		r.orderInitiates()
	}
	p.dropUnvisited()
	p.last = facts
	return r.plan
}

func (p *Planner) newRound(intent Intent, facts Facts, now time.Time) *round {
	p.rounds++
	r := &round{
		planner: p, options: p.options, intent: intent, facts: facts, now: now, isNew: facts.Poll != p.last.Poll,
		states: map[string][]whack.State{}, kept: map[string][]state.Kept{}, drift: map[string]bridge.Drift{},
		serials: map[int]bool{}, peersWithIKE: map[netip.Addr]bool{}, plan: Plan{Lacks: map[string]Lack{}, Owed: map[string]bool{}, OnLoan: map[string]bool{}},
	}
	for _, s := range facts.States {
		r.states[s.Name] = append(r.states[s.Name], s)
		r.serials[s.Serial] = true
		if s.IsIKE() {
			c, _ := facts.Loaded.Get(s.Name)
			r.peersWithIKE[c.Remote.Host] = true
		}
	}
	for _, k := range facts.Kept {
		r.kept[k.Name] = append(r.kept[k.Name], k)
	}
	for _, d := range facts.Found.Drift {
		if !r.drift[d.Name].Trap {
			r.drift[d.Name] = d
		}
	}
	if p.options.Quirks.Wedges {
		r.plan.Wedged = p.wedges.look(facts.Time, facts.States)
	}
	return r
}

// loading reports whether pluto has yet to be opened to clients.
func (r *round) loading() bool { return r.facts.Poll == 0 }

// planConnection climbs the ladder: a connection is defined, then routed, then brought up, and then kept working.
func (r *round) planConnection(s subject) {
	if !r.loading() {
		r.noteUnworkable(s)
	}
	if settled := r.planDefinition(s); !settled || !s.loaded {
		return
	}
	r.planUndoing(s)
	if s.entry.Idle() || r.planMove(s) {
		return
	}
	r.planRoute(s)
	r.noteBridgedSubnets(s)
	if r.loading() || s.conn.Unoriented {
		return
	}
	r.noteDismissals(s)
	if !r.intent.Unread {
		r.planHangUps(s)
		r.planDrift(s)
		r.planOrphan(s)
	}
	r.planInitiates(s)
	r.planCrossings(s)
	r.planWedge(s)
}
