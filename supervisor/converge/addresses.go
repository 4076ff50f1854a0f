package converge

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// This file compares the host's addresses with those that pluto listens on.

// Host is the facts about the host's addresses and pluto's. Its maps are replaced, never changed in place.
type Host struct {
	// Changes counts the changes of addresses and default routes since pluto started.
	Changes int
	// SecretsErr is why pluto would lose keys by reading its secrets now, as it does whenever it listens.
	SecretsErr error

	// host and pluto map an address to its device: now, and as pluto last listed it. The first is nil if we may not act on addresses.
	host, pluto map[netip.Addr]string
	// offered has the addresses that pluto did not take although it was told to listen, as with listen= in its config.
	offered map[netip.Addr]string
}

// NotePluto takes in the addresses that pluto lists.
func (f *Host) NotePluto(interfaces []xfrm.Address) {
	f.pluto, f.offered = make(map[netip.Addr]string, len(interfaces)), maps.Clone(f.offered)
	for _, a := range interfaces {
		f.pluto[a.Addr] = a.Device
		delete(f.offered, a.Addr)
	}
}

// NoteHost takes in the host's addresses, or nil if they are not known.
func (f *Host) NoteHost(host map[netip.Addr]string) {
	f.host, f.offered = host, maps.Clone(f.offered)
	maps.DeleteFunc(f.offered, func(addr netip.Addr, _ string) bool { return host[addr] == "" })
}

// NoteListen says that pluto has been offered all of the host's addresses. Its next listing shows which it took.
func (f *Host) NoteListen() { f.offered = f.host }

// Known reports whether the host's addresses are.
func (f *Host) Known() bool { return f.host != nil }

// lacks reports whether an address is known to be away.
func (f *Host) lacks(addr netip.Addr) bool {
	return f.host != nil && addr.IsValid() && f.host[addr] == ""
}

// Moves reports whether a definition gives a loaded connection one of the host's addresses in place of an end that it has or lacks.
// That is how a changed %defaultroute or %interface shows.
func (f *Host) Moves(c whack.Connection, definition whack.Request) bool {
	ends := []netip.Addr{c.Local.Host}
	if c.Unoriented {
		ends = append(ends, c.Remote.Host)
	}
	if !slices.ContainsFunc(ends, func(end netip.Addr) bool { return !end.IsValid() || !definition.Mentions(end) }) {
		return false
	}
	for addr := range f.host {
		if !addr.IsLoopback() && addr != c.Local.Host && addr != c.Remote.Host && definition.Mentions(addr) {
			return true
		}
	}
	return false
}

// IsNew reports whether pluto would take on that address if it were told to listen.
func (f *Host) IsNew(addr netip.Addr) bool {
	return f.host[addr] != "" && f.pluto[addr] == "" && f.offered[addr] == ""
}

// isLost reports whether pluto would give up that address, which is one of its own, if it were told to listen.
func (f *Host) isLost(addr netip.Addr) bool {
	return f.host[addr] == "" || f.host[addr] != f.pluto[addr]
}

// waiter finds a connection that waits for an address which the host has by now.
func (f *Host) waiter(connections []whack.Connection) (name string, addr netip.Addr) {
	for _, c := range connections {
		for _, end := range []netip.Addr{c.Local.Host, c.Remote.Host} {
			if c.Unoriented && f.IsNew(end) {
				return c.Name, end
			}
		}
	}
	return "", netip.Addr{}
}

// MentionedBy finds a new address that a request may name.
func (f *Host) MentionedBy(r whack.Request) netip.Addr {
	for addr := range f.host {
		if f.IsNew(addr) && r.Mentions(addr) {
			return addr
		}
	}
	return netip.Addr{}
}

// harmOfListening says which connection would lose its trap, its SAs or its attempts to come up, or nothing.
// One that is merely loaded has nothing to lose: it waits for its address from then on.
func (f *Host) harmOfListening(connections []whack.Connection, states []whack.State) string {
	active := map[string]bool{}
	for _, s := range states {
		active[s.Name] = true
		// With MOBIKE an SA may have moved to another address than its connection's.
		for _, sa := range s.SAs {
			if f.pluto[sa.Dst] != "" && f.isLost(sa.Dst) {
				return f.describeLoss(s.Name, sa.Dst)
			}
		}
	}
	for _, c := range connections {
		switch {
		case c.Unoriented, !c.Routed && !c.Up && !active[c.Name]:
		case !c.Local.Host.IsValid():
			if slices.ContainsFunc(slices.Collect(maps.Keys(f.pluto)), f.isLost) {
				return fmt.Sprintf("%q, whose address may be away", c.Name)
			}
		case f.isLost(c.Local.Host):
			return f.describeLoss(c.Name, c.Local.Host)
		case f.IsNew(c.Remote.Host):
			return fmt.Sprintf("%q, whose peer's address %v is now this host's", c.Name, c.Remote.Host)
		}
	}
	return ""
}

func (f *Host) describeLoss(name string, addr netip.Addr) string {
	if !f.Known() {
		return fmt.Sprintf("%q, if its address %v is away", name, addr)
	}
	if f.host[addr] == "" {
		return fmt.Sprintf("%q, whose address %v is away, or on this host twice", name, addr)
	}
	return fmt.Sprintf("%q, whose address %v has moved from %s to %s", name, addr, f.pluto[addr], f.host[addr])
}
