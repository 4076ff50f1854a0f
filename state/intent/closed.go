package intent

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/guard"
)

// This file says which connections close their traffic, and keeps closed what an edit of the config has left without a connection.
// A typo in a subnet, or a file that is moved away, must not send that traffic in the clear.

// Closed is traffic that a connection of the config had closed, and that none has now.
type Closed struct {
	Name string
	guard.Traffic
}

// InForce reports whether the connection has its effect on its traffic even without a tunnel.
// A client's down leaves that so. Only an unroute or a delete ends it.
func (e Entry) InForce() bool {
	return e.Suspended || !e.Deleted && !e.Fenced && (e.Route == Yes || e.Route == "" && e.isAutomatic())
}

// isAutomatic reports whether its auto= has each new pluto do more than load it.
func (e Entry) isAutomatic() bool {
	return e.Auto == libreswan.AutoRoute || e.Auto == libreswan.AutoStart
}

// Closes reports whether the connection keeps its traffic from the clear even if its tunnel fails.
func (e Entry) Closes() bool {
	hasTunnel := len(e.Peers) > 0 && !e.Traffic.Negotiable
	return !e.Traffic.Passthrough && !e.Traffic.FailsOpen && (e.InForce() || hasTunnel)
}

// StaysClosed reports whether an edit that takes traffic from the connection leaves that closed, unless --on-remove says otherwise.
// What a client has declared is that client's, and opens with its connection: Open vSwitch turns IPsec off in that way.
func (e Entry) StaysClosed() bool { return e.Origin == FromConfig && e.Closes() }

// trafficOf is that of a connection as pluto lists it. What pluto can't tell just now stays as it was.
func trafficOf(c whack.Connection, last guard.Traffic) guard.Traffic {
	for _, oriented := range c.Orientations() {
		isOurs := c.Parsed && (!c.Unoriented || oriented.Local.Host == last.Local)
		lacksItsPeer := c.Unresolved && len(c.Remote.Subnets) == 0 && last.Known()
		if isOurs && !lacksItsPeer {
			return guard.TrafficOf(oriented)
		}
	}
	return last
}

// Guarded gives all that the guards follow: the connections, and then what is left closed.
func (l *Ledger) Guarded() []guard.Connection {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := make([]guard.Connection, 0, len(l.entries)+len(l.closed))
	for _, e := range l.entries {
		e.Traffic.FailsOpen = e.Traffic.FailsOpen && !e.Suspended // it has not failed
		all = append(all, guard.Connection{Name: e.Name, Traffic: e.Traffic, InForce: e.InForce() || e.Resuming, OfClient: e.Origin != FromConfig})
	}
	for name, left := range l.closed {
		for _, traffic := range left {
			all = append(all, guard.Connection{Name: name, Traffic: traffic, InForce: true})
		}
	}
	return all
}

// GuardsChanged has a value after each change of what Guarded gives.
func (l *Ledger) GuardsChanged() wait.Nudge { return l.guardsChanged }

func (l *Ledger) changesGuards(r record) bool {
	differs := func(e Entry) bool {
		old := l.entries[e.Name]
		// A client's route hides a change of auto=, but only until the next boot.
		changesForce := e.InForce() != old.InForce() || e.isAutomatic() != old.isAutomatic() || e.Suspended != old.Suspended || e.Resuming != old.Resuming
		return changesForce || e.Origin != old.Origin && old.Traffic.Known() || !e.Traffic.Equal(old.Traffic)
	}
	// The applied config is stored for the next boot along with the guards.
	settles := r.Globals != nil && r.Globals.Config != l.globals.Config
	return settles || len(r.Closed)+len(r.Drop) > 0 || slices.ContainsFunc(r.Put, differs)
}

// Closed lists what is left closed, by name.
func (l *Ledger) Closed() (all []Closed) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(l.closed)) {
		for _, traffic := range l.closed[name] {
			all = append(all, Closed{name, traffic})
		}
	}
	return all
}

func (l *Ledger) closedRecords() (records []record) {
	for _, name := range slices.Sorted(maps.Keys(l.closed)) {
		records = append(records, record{Closed: []storedClosed{{name, l.closed[name]}}})
	}
	return records
}

// OpenOnRemove has edits leave nothing closed from now on, and opens what earlier ones have left.
func (l *Ledger) OpenOnRemove() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.opensRemoved = true
	var r record
	for name := range l.closed {
		r.Closed = append(r.Closed, storedClosed{Name: name})
	}
	l.commit(r)
}

// OpensOnRemove reports whether OpenOnRemove has been called.
func (l *Ledger) OpensOnRemove() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.opensRemoved
}

// KeepClosed comes before those connections are forgotten because the config no longer has them.
func (l *Ledger) KeepClosed(removed func(name string) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var r record
	for _, e := range l.entries {
		if removed(e.Name) {
			r.Closed = append(r.Closed, l.leaveClosed(e, guard.Traffic{})...)
		}
	}
	if len(r.Closed) > 0 {
		l.commit(r)
		l.dropCovered(func(name string) bool { return !removed(name) })
	}
}

// trafficLostTo is the part of an entry's traffic that its next definition lacks.
// A selector that stands for one of the hosts follows that to another address, since no edit has taken it away.
func (e Entry) trafficLostTo(next guard.Traffic) guard.Traffic {
	if !next.Known() {
		return e.Traffic
	}
	peer := e.Traffic.Peer
	if e.Traffic.PeerIsName && next.PeerIsName {
		peer = next.Peer
	}
	return e.Traffic.MovedTo(next.Local, peer).Without(next)
}

func (l *Ledger) leaveClosed(e Entry, next guard.Traffic) []storedClosed {
	if l.opensRemoved || !e.StaysClosed() {
		return nil
	}
	left := e.trafficLostTo(next)
	for _, earlier := range l.closed[e.Name] {
		left = left.Without(earlier)
	}
	if len(left.Selectors) == 0 {
		return nil
	}
	left.Negotiable = false // it will never have a tunnel
	return []storedClosed{{e.Name, append(slices.Clone(l.closed[e.Name]), left)}}
}

// A coverage has the traffic of some connections, by its destinations.
type coverage map[netip.Prefix][]guard.Traffic

func (c coverage) add(t guard.Traffic) {
	for _, selector := range t.Selectors {
		c[selector.Dst.Masked()] = append(c[selector.Dst.Masked()], t)
	}
}

// uncovered is the part of left that none of them takes over. A policy group is too wide to take over for anything but another group.
func (c coverage) uncovered(left guard.Traffic) guard.Traffic {
	for _, selector := range left.Selectors {
		for bits := selector.Dst.Bits(); bits >= 0; bits-- {
			for _, other := range c[netip.PrefixFrom(selector.Dst.Addr(), bits).Masked()] {
				if left.InGroup || !other.InGroup {
					left = left.Without(other)
				}
			}
		}
	}
	return left
}

// dropCovered opens what a connection that is present has taken over: the one of the same name, or any that is in force.
func (l *Ledger) dropCovered(present func(name string) bool) {
	if len(l.closed) == 0 {
		return
	}
	inForce := coverage{}
	for _, e := range l.entries {
		if e.InForce() && !e.Suspended && present(e.Name) { // a suspension ends, and takes nothing over
			inForce.add(e.Traffic)
		}
	}

	var r record
	for name, before := range l.closed {
		var after []guard.Traffic
		for _, left := range before {
			if present(name) {
				left = left.Without(l.entries[name].Traffic)
			}
			if left = inForce.uncovered(left); len(left.Selectors) > 0 {
				after = append(after, left)
			}
		}
		if !slices.EqualFunc(before, after, guard.Traffic.Equal) {
			r.Closed = append(r.Closed, storedClosed{name, after})
		}
	}
	l.commit(r)
}

// Open ends all that is left closed of a connection or a section, and says what that was.
func (l *Ledger) Open(name string) []Closed {
	l.mu.Lock()
	defer l.mu.Unlock()
	opened := l.closedOf(name)
	l.commit(record{Closed: l.opening(name)})
	return opened
}

// RestoreClosed leaves closed under the names of those sections only what was so before.
func (l *Ledger) RestoreClosed(sections []string, before []Closed) {
	l.mu.Lock()
	defer l.mu.Unlock()
	was := map[string][]guard.Traffic{}
	for _, c := range before {
		was[c.Name] = append(was[c.Name], c.Traffic)
	}
	var r record
	for _, section := range sections {
		r.Closed = append(r.Closed, l.opening(section)...)
	}
	for name, traffic := range was {
		if slices.Contains(sections, whack.Section(name)) {
			r.Closed = append(r.Closed, storedClosed{name, traffic})
		}
	}
	l.commit(r)
}

// ClosedOf lists what Open would end.
func (l *Ledger) ClosedOf(name string) []Closed {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.closedOf(name)
}

func (l *Ledger) closedOf(name string) (all []Closed) {
	for _, c := range l.opening(name) {
		for _, traffic := range l.closed[c.Name] {
			all = append(all, Closed{c.Name, traffic})
		}
	}
	return all
}

func (l *Ledger) opening(name string) (changes []storedClosed) {
	for other := range l.closed {
		if other == name || strings.HasPrefix(other, name) && whack.Section(other) == name {
			changes = append(changes, storedClosed{Name: other})
		}
	}
	slices.SortFunc(changes, func(a, b storedClosed) int { return cmp.Compare(a.Name, b.Name) })
	return changes
}
