package intent

import (
	"net/netip"
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
)

// This file enters in the ledger what pluto has made of its config, and how each connection was last seen.

// Enrol makes sure that every loaded connection has an entry, with its traffic, and gives those of the config their section's auto=.
func (l *Ledger) Enrol(conns *whack.Loaded, autos map[string]libreswan.Auto) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var r record
	for i, c := range conns.Connections {
		e, known := l.entries[c.Name]
		if !known {
			e = Entry{Name: c.Name, Origin: FromConfig, Serial: l.serial + uint64(i) + 1}
			// Pluto makes the connections of a policy group itself, out of one definition. 5.x does so for subnets= too.
			if parent, ok := l.entries[whack.Section(c.Name)]; ok {
				e.Origin, e.Auto, e.Deleted = parent.Origin, parent.Auto, parent.Deleted
				e.Route, e.Up = parent.Route, parent.Up
			}
		}
		if !known { // an edit may have given a suspended section another subnet
			e.Suspended = l.isSuspended(whack.Section(c.Name))
		}
		auto, shadows := e.autoIn(autos), e.Shadows || e.Origin == FromWhack && autos[e.Name] != ""
		traffic := trafficOf(c, e.Traffic)
		moved := !traffic.Equal(e.Traffic)
		if moved {
			r.Closed = append(r.Closed, l.leaveClosed(e, traffic)...)
		}
		if !known || moved || !slices.Equal(e.Aliases, c.Aliases) || e.Auto != auto || e.Shadows != shadows {
			e.Aliases, e.Auto, e.Shadows, e.Traffic = c.Aliases, auto, shadows, traffic
			r.Put = append(r.Put, e)
		}
	}
	l.commit(r)
	l.dropCovered(conns.Has)
}

// EnrolMissing gives an entry to each section that pluto should have loaded at its start, and has not.
func (l *Ledger) EnrolMissing(conns *whack.Loaded, autos map[string]libreswan.Auto) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var r record
	for name := range autos {
		if conns.Has(name) {
			continue
		}
		e, known := l.entries[name]
		if !known && len(l.members[name]) > 0 {
			continue // the connections that were made of its subnets= stand for it
		}
		if !known {
			e = Entry{Name: name, Origin: FromConfig, Serial: l.serial + 1}
		}
		e.Auto = e.autoIn(autos)
		r.Put = append(r.Put, e)
	}
	l.commit(r)
}

func (e Entry) autoIn(autos map[string]libreswan.Auto) libreswan.Auto {
	if e.Deleted || e.AddedByClient() {
		return ""
	}
	return autos[whack.Section(e.Name)]
}

// Observe notes which connections are up, and with whom. Those that returning names keep what they had: they are on their way back.
func (l *Ledger) Observe(found bridge.Findings, conns *whack.Loaded, returning map[string]bool) {
	l.KeepClosed(conns.HasLeftItsGroup)
	l.Revise(func(e *Entry) bool {
		c, loaded := conns.Get(e.Name)
		if conns.HasLeftItsGroup(e.Name) {
			return e.Deleted
		}
		e.Pending = e.Pending && !loaded
		o := found.Connections[e.Name]
		switch {
		case !loaded || e.Idle():
		case o != nil && len(o.Peers) > 0:
			var peers []netip.Addr
			for _, p := range o.Peers {
				peers = append(peers, p.Peer)
			}
			if returning[e.Name] {
				peers = append(peers, e.Peers...)
			}
			slices.SortFunc(peers, netip.Addr.Compare)
			e.Peers, e.Role, e.Trapped = slices.Compact(peers), o.Role, false
		case returning[e.Name] && len(e.Peers) == 0:
			// Its tunnel may have come just before a death, too late for a poll to see it up.
			e.Peers = slices.Compact(slices.SortedFunc(slices.Values(found.Bridged[e.Name]), netip.Addr.Compare))
		case !returning[e.Name]:
			// What the intent explains needs no note, and must not outlast that intent.
			unexplainedTrap := o != nil && o.Policy && c.Routed && !e.WantsRoute() && e.Route != No
			e.Peers, e.Trapped = nil, unexplainedTrap && !c.Up && !c.Shunt && !e.WantsUp()
		}
		return true
	})
}
