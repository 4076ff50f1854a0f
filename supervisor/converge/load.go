package converge

import (
	"slices"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/intent"
)

// This file has the lowest rungs: pluto has each connection in its last definition, and routed if it is meant to be.

// failedRouteVariant is that of the unroute which makes pluto forget a route that has failed.
const failedRouteVariant = 2

var recovery = cause{reason: "that is what was last asked of it"}

// planDefinition reports whether the connection that pluto has, if it has one, is the one to keep.
//
// Only a pluto that no client has spoken to yet has its connections deleted or loaded from the ledger. Later on, a difference
// may be the work of a request that we could not read, and undoing that would be working against its client.
func (r *round) planDefinition(s subject) (settled bool) {
	e := s.entry
	if e.Deleted {
		if s.loaded && r.loading() {
			r.takeOnce(s, status.ActionDelete)
		}
		return false
	}
	// No client can have loaded this one, since the gate refuses that.
	if e.Suspended {
		if s.loaded {
			r.takeOnce(s, status.ActionDelete)
		}
		return false
	}
	if len(e.Requests) == 0 {
		r.planReread(s)
		return true
	}
	key := step{op: status.ActionLoad}
	a := s.ladder.opened(key)
	present := r.facts.Loaded.Has(e.Name)
	if a == nil && e.Replayable(r.options.Build) && r.loading() && (!present || e.Overrides(r.options.Config)) {
		a = s.ladder.begin(key, recovery, r.now)
	}
	if a == nil || present && !r.loading() {
		return true
	}
	untried := a.tries == 0
	// Unlike addconn's, whack's add doesn't replace a connection of the same name.
	if untried && s.loaded && e.Origin == intent.FromWhack {
		r.takeOnce(s, status.ActionDelete)
	}
	r.take(s, key, a, Action{Requests: e.Requests})
	if !present {
		r.plan.Lacks[e.Name] = Lack{Op: status.ActionLoad, Refusal: a.refusal}
	}
	return !untried
}

// takeOnce plans an action of a recovery that is not repeated, whatever comes of it.
func (r *round) takeOnce(s subject, op status.Action) {
	key := step{op: op}
	a := s.ladder.begin(key, recovery, r.now)
	a.done = a.tries > 0
	r.take(s, key, a, Action{})
}

// rereads is the record of reading a connection from the config again.
type rereads struct {
	count int
	last  time.Time
	// awaySince is since when its local address has been away.
	awaySince time.Time
}

func (rr *rereads) note(action Action, now time.Time) {
	if action.Requests == nil {
		rr.count, rr.last = rr.count+1, now
	}
}

// planReread is for a connection of the config that doesn't work. Its definition may depend on the host, as left=%defaultroute does,
// so it is read again whenever the host's addresses or default routes have changed. Pluto gets it only if it has come out differently.
func (r *round) planReread(s subject) {
	// Pluto rides out a short loss of its address with its SAs, which a new definition would end.
	const ridesOut = 30 * time.Second
	e, rr := s.entry, &s.ladder.rereads
	missing := !r.facts.Loaded.Has(e.Name)
	if r.loading() || e.Auto == "" || e.Idle() {
		return
	}
	// The connections of a policy group come and go with their group, and with its file.
	if section, _ := r.facts.Loaded.Get(whack.Section(e.Name)); section.Group && section.Name != e.Name {
		return
	}
	away := s.loaded && !s.conn.Unoriented && r.facts.Host.lacks(s.conn.Local.Host)
	if !away {
		rr.awaySince = time.Time{}
	} else if rr.awaySince.IsZero() {
		rr.awaySince = r.now
	}
	if !missing && !s.conn.Unoriented && !away {
		*rr = rereads{}
		return
	}
	if !missing && r.facts.Host.Changes == 0 {
		return
	}
	// On a host whose addresses change all the time, each reading waits longer than the last.
	notBefore := rr.last.Add(min(time.Second<<min(rr.count, 10)/4, ridesOut))
	if away {
		notBefore = later(notBefore, rr.awaySince.Add(ridesOut))
	}
	// The verb resume stores its wish first, and loads the connection in its next turn with pluto.
	if missing && e.Resuming {
		notBefore = later(notBefore, r.now.Add(declarerFirst))
	}
	why := cause{"the host's addresses have changed, and it has none of its own", true}
	if missing {
		why.reason = "the config asks for it, and pluto lacks it"
	}
	key := step{op: status.ActionLoad, variant: r.facts.Host.Changes}
	a := s.ladder.begin(key, why, notBefore)
	a.once = !missing // a name that doesn't resolve may do so later, with no change on this host
	r.take(s, key, a, Action{})
	if missing {
		r.plan.Lacks[e.Name] = Lack{Op: status.ActionLoad, Refusal: a.refusal}
	}
}

// planUndoing takes back what auto= has done at pluto's start, where a client has asked for the opposite.
// A connection that is loaded later needs none of this: addconn ignores the auto= of a connection that it is given by name.
func (r *round) planUndoing(s subject) {
	e, c := s.entry, s.conn
	if !r.loading() {
		return
	}
	if c.Up && (e.Fenced || e.TakenDown()) {
		r.takeOnce(s, status.ActionDown)
	}
	// Libreswan 5 would route it as soon as its address comes.
	routedLater := c.Unoriented && (e.Auto == libreswan.AutoRoute || e.Auto == libreswan.AutoStart)
	// A tunnel that a peer has just brought up counts as routed too. An unroute would end it on 5.x, and crash 4.10.
	trapped := c.Routed && !c.Tunnelled
	if (trapped || routedLater) && (e.Fenced || e.Route == intent.No) {
		r.takeOnce(s, status.ActionUnroute)
	}
}

func (r *round) planRoute(s subject) {
	e, c := s.entry, s.conn
	// Pluto lists these as unrouted whatever they were told, or has no selector to route them with.
	unlisted := c.Group || c.Template() && !c.Opportunistic
	key := step{op: status.ActionRoute}
	a := s.ladder.opened(key)
	// This is what pluto's addconn does at a start, and nobody looks at what comes of it.
	if s.reloaded && unlisted && !c.Group && e.WantsRoute() && e.Route != intent.Yes {
		r.takeOnce(s, status.ActionRoute)
		return
	}
	waitingGroup := c.Group && (c.Unoriented || a != nil || s.reloaded)
	asked := e.Route == intent.Yes || e.WantsRoute() && (!unlisted || waitingGroup)
	// A trap that pluto had put by itself is brought back by a recovery, and is pluto's own affair from then on.
	inherited := e.Trapped && (r.loading() || s.reloaded || a != nil)
	// The list of connections may be older than a tunnel, whose policy routes the connection too.
	routed := c.Routed || !c.Template() && r.isUp(e.Name, c.Remote.Host)
	if !asked && !inherited || routed {
		return
	}
	switch {
	case a != nil:
	case r.loading() || s.reloaded:
		a = s.ladder.begin(key, recovery, r.now)
	case r.intent.Unread:
		return
	case !unlisted || c.Unoriented:
		a = s.ladder.begin(key, cause{"it is meant to be routed, and is not", true}, r.now)
	default:
		return
	}
	a.once = unlisted
	lack := Lack{Op: status.ActionRoute, Refusal: a.refusal}
	switch {
	case c.Unoriented:
		lack = Lack{Op: status.ActionRoute, WaitsFor: "a local address"}
		a.done = false
		r.hold(a)
	case r.options.Quirks.IgnoresRouteInFlight && !c.Template() && r.isBusy(e.Name, step{}):
		lack = Lack{Op: status.ActionRoute, WaitsFor: "its exchange to end"}
		r.hold(a)
	case r.intent.Deaf && !r.loading():
		lack = Lack{Op: status.ActionRoute, WaitsFor: "pluto to listen"}
		r.hold(a)
	default:
		r.takeRoute(s, key, a)
	}
	if !a.done {
		r.plan.Lacks[e.Name] = lack
	}
}

// takeRoute plans a route that is due, and clears the way if an earlier one has brought no trap.
// The usual cause is that another connection has the same subnets, so the back-off ends when that one lets go of them.
func (r *round) takeRoute(s subject, key step, a *attempt) {
	contested := r.isContested(s.conn)
	if a.contested && !contested {
		r.hold(a)
	}
	a.contested = contested

	// Libreswan 5 counts a connection as routed from the first request on, even if that has failed, and only an unroute ends this.
	// An unroute also ends the connection's SAs, and leaves a template as it is.
	mayUnroute := !s.conn.Template() && !s.conn.Group && len(r.states[s.entry.Name]) == 0
	needsUnroute := r.options.Quirks.RemembersFailedRoute && a.fruitless > 0 && !contested && mayUnroute
	if needsUnroute && a.fruitless == 1 && a.refusal == nil {
		a.due = a.tried // pluto has not even tried, so there is nothing to back off from
	}
	if needsUnroute && r.isDue(a) {
		unroute := step{op: status.ActionUnroute, variant: failedRouteVariant}
		why := cause{"pluto takes it for routed, and it has no trap", a.repair}
		forget := s.ladder.begin(unroute, why, r.now)
		forget.due = r.now // the route's back-off serves for both
		r.take(s, unroute, forget, Action{restarts: s.conn.Up})
	}
	r.take(s, key, a, Action{})
}

// isContested reports whether another connection has a policy where this one's trap would be.
func (r *round) isContested(c whack.Connection) bool {
	return slices.ContainsFunc(c.Keys(), func(key xfrm.Key) bool {
		_, taken := r.facts.Loaded.RoutedAt(key)
		return taken
	})
}
