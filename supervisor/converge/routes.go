package converge

import (
	"net/netip"
	"slices"

	"pluto-supervisor/internal/whack"
)

// RouteOwners names those of the connections whose routes may go when pluto lets go of them, given the destinations of the routes that
// programs have added.
//
// The stock updown script routes the peer's subnet, or its halves if that is everything, and it does so for many reasons: sourceip=, mtu=,
// its own options, a file in /etc. Any other script may do so too, and no route says who has made it. So each route within the peer's
// subnet counts. An XFRM interface takes all routes through it along.
func RouteOwners(connections []whack.Connection, facts Facts, routes []netip.Prefix) (names []string) {
	slices.SortFunc(routes, netip.Prefix.Compare) // by address, and the wider first
	hasRoute := func(subnet netip.Prefix) bool {
		at, _ := slices.BinarySearchFunc(routes, subnet.Masked(), netip.Prefix.Compare)
		return at < len(routes) && subnet.Contains(routes[at].Addr())
	}
	for _, c := range connections {
		if c.IfID != 0 || !c.Parsed || slices.ContainsFunc(remoteSubnets(c, facts), hasRoute) {
			names = append(names, c.Name)
		}
	}
	return names
}

// remoteSubnets of a template that names none are the addresses of its present peers.
func remoteSubnets(c whack.Connection, facts Facts) (subnets []netip.Prefix) {
	for _, selector := range c.Selectors() {
		subnets = append(subnets, selector.Dst)
	}
	if observed := facts.Found.Connections[c.Name]; observed != nil && len(subnets) == 0 {
		for _, peering := range observed.Peers {
			subnets = append(subnets, netip.PrefixFrom(peering.Peer, peering.Peer.BitLen()))
		}
	}
	return subnets
}
