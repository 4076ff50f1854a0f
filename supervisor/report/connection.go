package report

import (
	"cmp"
	"slices"
	"time"

	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
)

// A connection is all that is known of one.
type connection struct {
	entry    intent.Entry
	conn     whack.Connection
	observed bridge.Observation
	// polled is set if the last poll came after its declaration, and outdated if it is recorded for another build of Libreswan.
	polled, loaded, outdated bool
	// bridged, closed and ignored tell of what is kept for it.
	bridged, closed, ignored bool
	// keptCallers are the peers of its bridges, and isTemplate is as of the last pluto that has listed it.
	keptCallers       []bridge.Caller
	isTemplate        bool
	keptPeers         []bridge.Peering
	negotiating, owed bool
	onLoan            bool
	wedged            time.Time
	unanswered        gate.Unanswered
	lack              converge.Lack
	refusal           error
}

func (c *connection) addKept(k state.Kept) {
	c.bridged, c.closed = c.bridged || k.Bridged || k.Ignored, c.closed || !k.Draining
	c.ignored = c.ignored || k.Ignored
	c.observed.Usage = slices.Concat(c.observed.Usage, k.Usage)
	if k.Bridged && k.Peer.IsValid() {
		c.keptPeers = append(c.keptPeers, k.Peering)
		c.keptCallers = append(c.keptCallers, bridge.Caller{Identity: k.Identity, Address: k.Peer, Subnet: k.Selector.Dst, Added: k.Added, Usage: k.Usage})
	}
}

// describe gives the connection's line of the status, but for all that depends on its past.
func (c *connection) describe() status.Connection {
	e := c.entry
	line := status.Connection{Name: status.Text(e.Name), Origin: string(e.Origin), Wanted: c.isWanted()}
	if !c.unanswered.Since.IsZero() {
		line.Request, line.Since = c.unanswered.Request.Ops.String(), c.unanswered.Since
	}
	line.State, line.Detail = c.state()
	if !c.wedged.IsZero() {
		line.Since = cmp.Or(line.Since, c.wedged)
	}
	switch {
	case line.Detail != "":
	case !c.polled:
		line.Detail = "waiting for pluto"
	case c.ignored:
		line.Detail = "the peer ignores the new SAs"
	case c.lack.Op != "":
		line.Detail = c.describeLack()
	case c.conn.Unoriented:
		line.Detail = "waiting for a local address"
	case c.refusal != nil:
		line.Detail = c.refusal.Error()
	}
	// That traffic flows on old SAs matters most.
	if c.bridged && c.wedged.IsZero() && !e.Fenced && !e.Suspended {
		line.State = status.Bridged
		line.AwaitsPeer = (c.conn.Template() || c.conn.Leases) && len(e.Targets) == 0
	}
	return line
}

// isMeantToProtect reports whether the connection's packets are never to leave in the clear. It needs a poll.
func (c *connection) isMeantToProtect() bool {
	// A template has no traffic but for its peers'.
	known := c.loaded && c.conn.Parsed && !c.awaitsCallers() && !c.conn.Shunt || !c.loaded
	return known && !c.entry.Idle() && (c.entry.InForce() || c.isWanted())
}

// evidentFailure is one that shows without pluto's log.
func (c *connection) evidentFailure(now time.Time) (whack.Failure, bool) {
	switch {
	case c.lack.Op == status.ActionLoad && c.lack.Refusal != nil:
		answer := c.lack.Refusal.Error()
		return whack.Failure{Reason: whack.ReasonForRefusal(answer), Line: answer, Time: now}, true
	case c.conn.Unoriented && !c.entry.Idle() && (c.entry.WantsUp() || c.entry.WantsRoute()):
		return whack.Failure{Reason: whack.NoLocalAddress, Time: now}, true
	}
	return whack.Failure{}, false
}

// awaitsCallers is for a true template, and not one that is listed so for want of its peer's address.
func (c *connection) awaitsCallers() bool { return c.conn.Template() && !c.conn.Unresolved }

func (c *connection) isWanted() bool {
	e := c.entry
	if e.Idle() || c.conn.Shunt {
		return false
	}
	if c.awaitsCallers() {
		return c.owed || len(e.Targets) > 0
	}
	return c.owed || e.WantsUp() || c.conn.Up && e.Up != intent.No && !c.onLoan
}

func (c *connection) state() (_ status.ConnectionState, detail string) {
	// A standby host may lack an address of its config for good. A client's route, though, has worked before.
	routeFails := c.lack.Op == status.ActionRoute && (c.lack.Refusal != nil || c.conn.Unoriented && c.entry.Route == intent.Yes)
	switch {
	case c.entry.Suspended:
		return status.Suspended, "until it is resumed"
	case c.entry.Fenced:
		return status.Fenced, "another process deleted its policies"
	case c.entry.SetAside():
		return status.Stuck, "set aside: pluto ended each time that it was replayed"
	case c.polled && !c.loaded && c.outdated:
		return status.Stuck, "not loaded: it can't be encoded for this build of Libreswan; declare it again"
	case c.polled && !c.loaded && c.lack.Refusal == nil:
		return status.Stuck, "not loaded: pluto did not take it; see its log"
	case c.polled && (!c.loaded || routeFails):
		return status.Stuck, c.describeLack()
	case !c.wedged.IsZero():
		return status.Stuck, "its exchange has no timer"
	case len(c.observed.Peers) > 0 && !c.bridged:
		return status.Up, ""
	case c.negotiating:
		return status.Negotiating, ""
	case c.observed.Policy || c.closed:
		return status.Routed, ""
	}
	return status.Loaded, ""
}

func (c *connection) describeLack() string {
	text := "not routed"
	if c.lack.Op == status.ActionLoad {
		text = "not loaded"
	}
	if c.lack.WaitsFor != "" {
		return text + ": waiting for " + c.lack.WaitsFor
	}
	if c.lack.Refusal != nil {
		return text + ": " + c.lack.Refusal.Error()
	}
	return text
}
