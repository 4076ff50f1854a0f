package converge

import "net/netip"

// This file is for the peers of a template that nobody has asked us to call. We call them only for the tunnels that they had,
// at addresses that may be somebody else's by now.

// noteBridgedSubnets comes in every round, since a peer may call and replace its bridge before the first poll.
func (r *round) noteBridgedSubnets(s subject) {
	// A peer that has a lease is never called.
	if !s.conn.Template() || s.conn.Leases {
		return
	}
	for _, k := range r.kept[s.entry.Name] {
		if !k.Bridged || !k.Peer.IsValid() {
			continue
		}
		if s.ladder.bridgedSubnets == nil {
			s.ladder.bridgedSubnets = map[netip.Addr]netip.Prefix{}
		}
		s.ladder.bridgedSubnets[k.Peer] = k.Selector.Dst
	}
}

// callOffReturned ends the calls to a peer whose bridge has given way to a tunnel from another address.
func (r *round) callOffReturned(s subject) {
	l := s.ladder
	if len(l.bridgedSubnets) == 0 {
		return
	}
	servedFrom := map[netip.Prefix]netip.Addr{}
	if o := r.facts.Found.Connections[s.entry.Name]; o != nil {
		for _, caller := range o.Callers {
			servedFrom[caller.Subnet] = caller.Address
		}
	}
	stillBridged := map[netip.Addr]bool{}
	for _, k := range r.kept[s.entry.Name] {
		stillBridged[k.Peer] = stillBridged[k.Peer] || k.Bridged
	}
	for peer, subnet := range l.bridgedSubnets {
		if stillBridged[peer] {
			continue
		}
		key := initiateStep(s.conn, peer)
		if now, isServed := servedFrom[subnet]; isServed && now != peer && !s.isAskedFor(peer) {
			delete(l.attempts, key)
		}
		if l.attempts[key] == nil {
			delete(l.bridgedSubnets, peer)
		}
	}
}

// hasLeft reports whether we have given up on a peer of a template. An initiate is remembered for some minutes after it has lapsed,
// which gives pluto's own tries the time to reach a slow peer.
func (s subject) hasLeft(peer netip.Addr) bool {
	return s.conn.Template() && s.ladder.attempts[initiateStep(s.conn, peer)] == nil
}
