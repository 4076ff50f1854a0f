package report

import (
	"cmp"
	"maps"
	"math/big"
	"net/netip"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/intent"
)

// This file lists who is connected to the templates, and how much of their pools that takes.

// callers follows each peer of a template from one SA to the next, for as long as it has one.
type callers struct {
	visits  map[visitor]*visit
	counted map[bridge.Usage]uint64
}

// A visitor has a lease only if it has got one. One identity can have several, and so can one address.
type visitor struct {
	connection string
	identity   whack.Identity
	address    netip.Addr
	lease      netip.Addr
}

type visit struct {
	since time.Time
	meter meter
	state status.ConnectionState
}

func (cs *callers) describe(connections []*connection, now time.Time) []status.Client {
	visits, counted := map[visitor]*visit{}, map[bridge.Usage]uint64{}
	for _, c := range connections {
		if !c.isTemplate {
			continue
		}
		// Of a peer with both, the bridge is what carries its traffic.
		for i, caller := range slices.Concat(c.observed.Callers, c.keptCallers) {
			who := visitor{connection: c.entry.Name, identity: caller.Identity, address: caller.Address}
			if caller.Subnet.IsSingleIP() && caller.Subnet.Addr() != caller.Address {
				who.lease = caller.Subnet.Addr()
			}
			v := cmp.Or(visits[who], cs.visits[who], &visit{since: time.Unix(int64(caller.Added), 0)})
			v.meter.read(caller.Usage, cs.counted, counted, now)
			if visits[who], v.state = v, status.Up; i >= len(c.observed.Callers) {
				v.state = status.Bridged
			}
		}
	}
	cs.visits, cs.counted = visits, counted

	clients := make([]status.Client, 0, len(visits))
	for who, v := range visits {
		client := status.Client{
			Connection: status.Text(who.connection), Identity: status.Text(cmp.Or(who.identity.User, who.identity.ID)), Address: who.address.String(),
			State: v.state, Since: v.since, InBytes: v.meter.in, OutBytes: v.meter.out,
		}
		if who.lease.IsValid() {
			client.Lease = who.lease.String()
		}
		clients = append(clients, client)
	}
	slices.SortFunc(clients, func(a, b status.Client) int {
		return cmp.Or(cmp.Compare(a.Connection, b.Connection), cmp.Compare(a.Identity, b.Identity), cmp.Compare(a.Address, b.Address), cmp.Compare(a.Lease, b.Lease))
	})
	return clients
}

// poolsOf takes the ranges from the definitions, since pluto lists its pools among its peers' names. A lease on a bridge counts as used.
func poolsOf(connections []*connection, clients []status.Client, ledger *intent.Ledger) (pools []status.Pool) {
	users := map[string][]string{}
	for _, c := range connections {
		if !c.isTemplate {
			continue
		}
		settings, _ := ledger.Section(whack.Section(c.entry.Name))
		for _, text := range strings.FieldsFunc(cmp.Or(c.entry.AddressPool(), settings.AddressPool()), func(r rune) bool { return r == ',' || r == ' ' }) {
			users[text] = append(users[text], status.Text(c.entry.Name))
		}
	}
	for _, text := range slices.Sorted(maps.Keys(users)) {
		first, last, ok := parseRange(text)
		if !ok {
			continue
		}
		leases := map[netip.Addr]bool{}
		for _, client := range clients {
			if lease, err := netip.ParseAddr(client.Lease); err == nil && !lease.Less(first) && !last.Less(lease) {
				leases[lease] = true
			}
		}
		used := uint64(len(leases))
		pools = append(pools, status.Pool{Range: text, Connections: status.ListOf(users[text]...), Used: used, Free: sizeOf(first, last) - used})
	}
	return pools
}

// parseRange takes FIRST-LAST or a prefix.
func parseRange(text string) (first, last netip.Addr, ok bool) {
	if prefix, err := netip.ParsePrefix(text); err == nil {
		bytes := prefix.Addr().AsSlice()
		for bit := prefix.Bits(); bit < prefix.Addr().BitLen(); bit++ {
			bytes[bit/8] |= 0x80 >> (bit % 8)
		}
		last, _ = netip.AddrFromSlice(bytes)
		return prefix.Masked().Addr(), last, true
	}
	from, to, _ := strings.Cut(text, "-")
	first, firstErr := netip.ParseAddr(from)
	last, lastErr := netip.ParseAddr(cmp.Or(to, from))
	return first, last, firstErr == nil && lastErr == nil && !last.Less(first)
}

// sizeOf stops where pluto does, at what 32 bits can count.
func sizeOf(first, last netip.Addr) uint64 {
	const most = 1<<32 - 1
	between := new(big.Int).Sub(new(big.Int).SetBytes(last.AsSlice()), new(big.Int).SetBytes(first.AsSlice()))
	if !between.IsUint64() || between.Uint64() >= most {
		return most
	}
	return between.Uint64() + 1
}
