package plutotest

import (
	"net/netip"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// Listing is what the supervisor would read from the reply to --status.
func (d *Daemon) Listing() whack.Listing {
	listing := whack.Listing{States: d.states(), ShuntLifetime: ShuntLifetime}
	for addr, device := range d.interfaces {
		listing.Interfaces = append(listing.Interfaces, xfrm.Address{Device: device, Addr: addr})
	}
	for _, shunt := range d.bareShunts {
		listing.BareShunts = append(listing.BareShunts, whack.BareShunt{Src: shunt.Src, Dst: shunt.Dst})
	}
	for _, c := range d.sorted() {
		listed := c.listed()
		listing.Connections = append(listing.Connections, listed)
		for _, t := range c.tunnels {
			if c.Kind != Tunnel {
				listed.Instance, listed.Routed, listed.Tunnelled = true, true, true
				listed.Remote = end(t.peer, t.selector.Dst)
				listing.Connections = append(listing.Connections, listed)
			}
		}
	}
	return listing
}

func end(host netip.Addr, subnet netip.Prefix) whack.End {
	return whack.End{Host: host, Subnets: []whack.Subnet{{Prefix: subnet}}}
}

func (c *conn) listed() whack.Connection {
	tunnelled := c.Kind == Tunnel && len(c.tunnels) > 0
	listed := whack.Connection{
		Name: c.name, Local: end(c.Local, c.LocalSubnet), Remote: end(c.Peer, c.RemoteSubnet), Parsed: c.Local.IsValid(), Unoriented: !c.oriented,
		Routed: c.trapped || tunnelled, Tunnelled: tunnelled, Up: c.up,
		Shunt: c.Kind == Passthrough, Leases: c.Kind == Pool, Opportunistic: c.Kind == Group, Group: c.isGroup(),
		Shape: whack.Shape{Passthrough: c.Kind == Passthrough, FailsOpen: c.Kind == Group, InGroup: c.member},
	}
	if c.Kind == Pool || c.isGroup() {
		listed.Remote.Subnets = nil
	}
	return listed
}

// instanceWith is the address by which a state tells which instance it is of, if the connection has any.
func (c *conn) instanceWith(peer netip.Addr) netip.Addr {
	if c.Kind == Tunnel {
		return netip.Addr{}
	}
	return peer
}

func (d *Daemon) states() (states []whack.State) {
	for _, c := range d.sorted() {
		for _, x := range c.exchanges {
			states = append(states, whack.State{Serial: x.serial, Name: c.name, Instance: c.instanceWith(x.peer), Phase: "IKE_SA_INIT_I", Retransmitting: true})
		}
		for _, t := range c.tunnels {
			for _, child := range t.children {
				states = append(states,
					whack.State{Serial: child.serial - 1, Name: c.name, Instance: c.instanceWith(t.peer), Phase: "ESTABLISHED_IKE_SA"},
					whack.State{Serial: child.serial, Name: c.name, Instance: c.instanceWith(t.peer), Phase: "ESTABLISHED_CHILD_SA", Parent: child.serial - 1, OwnsPolicy: child == t.children[len(t.children)-1], SAs: []xfrm.SAID{child.out, child.in}})
			}
		}
	}
	return states
}
