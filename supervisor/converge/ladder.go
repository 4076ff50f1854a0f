package converge

import (
	"net/netip"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/state/intent"
)

const (
	// An action that has not helped is repeated after firstBackoff, which doubles up to longestBackoff.
	firstBackoff   = 5 * time.Second
	longestBackoff = 5 * time.Minute
)

// A ladder is all that has been tried for one definition of a connection.
type ladder struct {
	serial   uint64
	attempts map[step]*attempt
	// round is the last in which the connection was in the intent.
	round int

	// toStart is set while the connection is to be initiated as soon as pluto can do that.
	toStart cause
	// toTell is set from then until pluto knows that the connection is meant to be up.
	toTell cause
	part   part
	// ownExchange is the serial number of the IKE SA that it was last seen negotiating, while that may matter.
	ownExchange int
	rereads     rereads
	rekey       awaitedRekey
	loans       loans
	// bridgedSubnets has the subnet that each peer of a template has had on a bridge, for as long as we may call that peer.
	bridgedSubnets map[netip.Addr]netip.Prefix
}

// A cause is why an action is needed. The zero one is for no need.
type cause struct {
	reason string
	repair bool
}

// A step is a rung of a connection's ladder: an action, with the peer or the SA that it is for, where there can be several.
type step struct {
	op   status.Action
	addr netip.Addr
	// variant tells apart occasions for the same action.
	variant int
}

// An attempt is the record of one step.
type attempt struct {
	cause
	// open is set for as long as the step is needed, and round is the last in which it was.
	open  bool
	round int
	// once is set if the step is not repeated after pluto has taken it, and done when that is so.
	once, done bool
	tries      int
	tried, due time.Time
	refusal    error
	// fruitless counts the tries since the step was last opened or held. It is still needed, so they have not helped.
	fruitless int
	// contested is set for a route while another connection has a policy on the same subnets.
	contested bool
}

func backoff(tries int) time.Duration {
	return min(firstBackoff<<min(max(0, tries-1), 10), longestBackoff)
}

func (p *Planner) ladderOf(e intent.Entry) *ladder {
	if l := p.ladders[e.Name]; l != nil && l.serial == e.Serial {
		return l
	}
	return &ladder{serial: e.Serial}
}

// keepIfInUse closes the steps that this round did not need. One that was tried is remembered for a while, so that its back-off
// goes on if the fault comes back at once.
func (p *Planner) keepIfInUse(name string, l *ladder, now time.Time) {
	for key, a := range l.attempts {
		a.open = a.open && a.round == p.rounds
		worthRemembering := a.tries > 0 && (a.repair || key.op == status.ActionInitiate) && now.Sub(a.tried) < longestBackoff
		if !a.open && !worthRemembering {
			delete(l.attempts, key)
		}
	}
	if l.inUse() {
		l.round = p.rounds
		p.ladders[name] = l
	}
}

func (l *ladder) inUse() bool {
	awaitsSomething := l.toStart != cause{} || l.toTell != cause{} || l.rekey != awaitedRekey{} || len(l.loans)+len(l.bridgedSubnets) > 0
	return len(l.attempts) > 0 || awaitsSomething || l.part != 0 || l.rereads != rereads{}
}

func (p *Planner) dropUnvisited() {
	for name, l := range p.ladders {
		if l.round != p.rounds {
			delete(p.ladders, name)
		}
	}
}

// opened finds a step that has been needed without a break since it began, or nil.
func (l *ladder) opened(key step) *attempt {
	if a := l.attempts[key]; a != nil && a.open {
		return a
	}
	return nil
}

// begin opens a step, which is first due at notBefore. One that is open goes on as it is.
func (l *ladder) begin(key step, why cause, notBefore time.Time) *attempt {
	a := l.attempts[key]
	if a == nil {
		a = &attempt{}
		if l.attempts == nil {
			l.attempts = map[step]*attempt{}
		}
		l.attempts[key] = a
	}
	if !a.open {
		if !a.repair {
			a.tries, a.due = 0, time.Time{} // a recovery that has worked is no reason to delay a repair
		}
		a.open, a.done, a.refusal, a.cause, a.due = true, false, nil, why, later(a.due, notBefore)
		a.fruitless = 0
	}
	return a
}

// isDue keeps a step open for this round, and reports whether it is to be taken now.
func (r *round) isDue(a *attempt) bool {
	a.round = r.planner.rounds
	switch {
	case a.done, a.repair && !r.options.Repair, r.loading() && a.tries > 0:
		return false
	case a.tried.After(r.facts.Time) && !r.loading():
		// Facts from before the last try don't show how that went.
		r.plan.Next = sooner(r.plan.Next, a.due)
		return false
	case r.now.Before(a.due):
		r.plan.Next = sooner(r.plan.Next, a.due)
		return false
	}
	return true
}

// hold keeps a step open that can't be taken for now. It is taken as soon as it can be.
func (r *round) hold(a *attempt) {
	a.round, a.tries, a.due, a.refusal = r.planner.rounds, 0, time.Time{}, nil
	a.fruitless = 0
}

// take puts a step in the plan if it is due. The action needs only the fields that are particular to it.
func (r *round) take(s subject, key step, a *attempt, action Action) {
	if r.isDue(a) {
		r.plan.Actions = append(r.plan.Actions, a.describe(s, key, action))
	}
}

func (a *attempt) describe(s subject, key step, action Action) Action {
	action.Op, action.Name, action.step = key.op, s.entry.Name, key
	action.Repair, action.Reason = a.repair, a.reason
	return action
}

// Took enters that an action of the last plan was carried out, and why it failed if it did.
func (p *Planner) Took(action Action, now time.Time, failure error) {
	l := p.ladders[action.Name]
	if l == nil || l.attempts[action.step] == nil {
		return
	}
	a := l.attempts[action.step]
	a.tries++
	a.fruitless++
	a.tried, a.due, a.refusal = now, now.Add(backoff(a.tries)), failure
	a.done = a.once && failure == nil
	if failure == nil {
		l.tookForLoans(action)
	}
	switch action.Op {
	case status.ActionLoad:
		l.rereads.note(action, now)
		if failure == nil {
			l.restartAfter(action)
		}
	case status.ActionInitiate:
		if failure == nil {
			l.toTell = cause{}
		}
	case status.ActionDown, status.ActionUnroute:
		l.restartAfter(action)
	case status.ActionRekey:
		l.rekey = awaitedRekey{now, lastChild(action.Name, p.last.States), a.repair}
	case status.ActionDemote, status.ActionRenegotiate:
		l.rekey = awaitedRekey{}
	default:
	}
}

// sooner takes the zero time for never.
func sooner(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
