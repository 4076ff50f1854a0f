package supervisor

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// This file has pluto pick up addresses that come after its start.
//
// The only way is --listen, which also makes pluto drop every connection whose address is away or has moved at that moment.
// Left alone, pluto and its SAs ride that out. So it is sent only for an address that a connection is waiting for,
// and only while no connection would lose anything by it.

// addressFacts are the host's addresses and pluto's.
type addressFacts struct {
	// host and pluto map an address to its device: now, and as pluto last listed it.
	host, pluto map[netip.Addr]string
	// offered has the addresses that pluto did not take although it was told to listen, as with listen= in its config.
	offered map[netip.Addr]bool
}

// addressWatch is for whoever has the gate's turn, but for awaited.
type addressWatch struct {
	addressFacts
	// awaited is set while some connection has no local address, so that a change of addresses is worth a survey.
	awaited atomic.Bool
}

func (f *addressFacts) notePluto(interfaces []xfrm.Address) {
	f.pluto = make(map[netip.Addr]string, len(interfaces))
	for _, a := range interfaces {
		f.pluto[a.Addr] = a.Device
		delete(f.offered, a.Addr)
	}
}

func (f *addressFacts) noteHost(host map[netip.Addr]string) {
	f.host = host
	maps.DeleteFunc(f.offered, func(addr netip.Addr, _ bool) bool { return host[addr] == "" })
}

// isNew reports whether pluto would take on that address if it were told to listen.
func (f *addressFacts) isNew(addr netip.Addr) bool {
	return f.host[addr] != "" && f.pluto[addr] == "" && !f.offered[addr]
}

// isLost reports whether pluto would give up that address, which is one of its own, if it were told to listen.
func (f *addressFacts) isLost(addr netip.Addr) bool {
	return f.host[addr] == "" || f.host[addr] != f.pluto[addr]
}

// waiter finds a connection that waits for an address which the host has by now.
func (f *addressFacts) waiter(connections []whack.Connection) (name string, addr netip.Addr) {
	for _, c := range connections {
		for _, end := range []netip.Addr{c.Local.Host, c.Remote.Host} {
			if c.Unoriented && f.isNew(end) {
				return c.Name, end
			}
		}
	}
	return "", netip.Addr{}
}

// mentionedBy finds a new address that a request may name.
func (f *addressFacts) mentionedBy(r whack.Request) netip.Addr {
	for addr := range f.host {
		if f.isNew(addr) && r.Mentions(addr) {
			return addr
		}
	}
	return netip.Addr{}
}

// harmOfListening says which connection would lose its trap, its SAs or its attempts to come up, or nothing.
// One that is merely loaded has nothing to lose: it waits for its address from then on.
func (f *addressFacts) harmOfListening(connections []whack.Connection, states []whack.State) string {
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
		case f.isNew(c.Remote.Host):
			return fmt.Sprintf("%q, whose peer's address %v is now this host's", c.Name, c.Remote.Host)
		}
	}
	return ""
}

func (f *addressFacts) describeLoss(name string, addr netip.Addr) string {
	if f.host[addr] == "" {
		return fmt.Sprintf("%q, whose address %v is away, or on this host twice", name, addr)
	}
	return fmt.Sprintf("%q, whose address %v has moved from %s to %s", name, addr, f.pluto[addr], f.host[addr])
}

func (s *supervisor) addressEvent() {
	s.addressesChanged.Store(true)
	if l := s.current.Load(); l != nil && l.addresses.awaited.Load() {
		l.resurvey.send()
	}
}

// readAddresses brings the host's addresses up to date, and reports whether we may act on them.
func (l *life) readAddresses() bool {
	if !l.WatchAddresses || l.ledger.Globals().Deaf {
		return false
	}
	if l.addressesChanged.Swap(false) || l.addresses.host == nil {
		host, err := xfrm.Addresses()
		if err != nil {
			l.Log.Warn("can't read the host's addresses", "error", err)
			l.addresses.host = nil
			return false
		}
		l.addresses.noteHost(host)
	}
	return true
}

// pickUpAddresses follows each survey.
func (l *life) pickUpAddresses(ctx context.Context) {
	awaited := slices.ContainsFunc(l.roster.Connections, func(c whack.Connection) bool { return c.Unoriented })
	l.addresses.awaited.Store(awaited)
	var pending error
	if awaited && l.readAddresses() {
		if name, addr := l.addresses.waiter(l.roster.Connections); name != "" {
			if harm := l.listenIfHarmless(ctx, addr); harm != nil {
				pending = fmt.Errorf(`connection %q waits for pluto to listen on %v, but %w, or accept the loss with "ipsec whack --listen"`, name, addr, harm)
			}
		}
	}
	l.problem(health.ProblemAddress, pending)
}

// pickUpAddressOf comes before a client's add, since the client may route or initiate the connection before the next survey.
func (l *life) pickUpAddressOf(ctx context.Context, add whack.Request) {
	if !l.readAddresses() {
		return
	}
	if addr := l.addresses.mentionedBy(add); addr.IsValid() {
		_ = l.listenIfHarmless(ctx, addr) // if not, the next survey finds the connection waiting
	}
}

// checkHarmless fails, with a remedy, if pluto would lose anything by listening.
func (l *life) checkHarmless(states []whack.State) error {
	if harm := l.addresses.harmOfListening(l.roster.Connections, states); harm != "" {
		return fmt.Errorf("pluto would then drop %s: put that address back where it was", harm)
	}
	if err := l.secrets.checkReadable(); err != nil {
		return fmt.Errorf("pluto would then read its secrets again, and %w", err)
	}
	return nil
}

// listenIfHarmless returns the harm that keeps it from listening, if any. Any other failure is tried again after the next survey.
func (l *life) listenIfHarmless(ctx context.Context, wanted netip.Addr) (harm error) {
	if harm = l.checkHarmless(l.surveyed); harm != nil {
		return harm
	}
	// What was known is enough to hold back, but not to go ahead.
	listing, err := l.listAll(ctx)
	l.addressesChanged.Store(true)
	if stillWanted := err == nil && l.readAddresses() && l.addresses.isNew(wanted); !stillWanted {
		return nil
	}
	if harm = l.checkHarmless(listing.States); harm != nil {
		return harm
	}
	l.Log.Info("a connection needs an address that has come; telling pluto to listen", "address", wanted.String())
	if _, err := l.client.Submit(ctx, l.client.Protocol.Request(whack.Listen, "", "")); err == nil {
		l.addresses.offered = map[netip.Addr]bool{}
		for addr := range l.addresses.host {
			l.addresses.offered[addr] = true // the next listing clears those that pluto took
		}
	}
	l.rosterStale.Store(true)
	l.resurvey.send()
	return nil
}
