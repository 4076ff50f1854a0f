package lab

import (
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"
)

// A Net is one Ethernet switch with gateways on it. Gateway n (from 1) has 192.0.2.n and 2001:db8::n, and a LAN
// with 10.n.0.0/16 and fd00:n::/32 behind it. All have plain routes to each other's LANs, so that a leak can happen.
type Net struct {
	t        testing.TB
	ns       *netns
	wire     *wire
	gateways []*Host
	flows    uint32
}

const maxHosts = 4

// NewNet makes a switch, and starts watching it for cleartext.
func NewNet(t testing.TB) *Net {
	t.Helper()
	n := &Net{t: t, ns: newNetns(t)}
	n.ns.sysctl("ipv6/conf/default/disable_ipv6", "1")
	n.ns.ip("link add switch type bridge mcast_snooping 0", "link set switch up")
	n.wire = watchWire(n.ns)
	return n
}

// Host adds a gateway.
func (n *Net) Host(name string, system System) *Host {
	n.t.Helper()
	h := n.newGateway(name, system)
	n.plug(h.ns, h.number)
	return h
}

// HostsBehindNAT adds a masquerading router that forgets an idle UDP mapping after timeout, and gateways behind it.
// Their Public address is the router's.
func (n *Net) HostsBehindNAT(timeout time.Duration, system System, names ...string) []*Host {
	n.t.Helper()
	router := newNetns(n.t)
	router.forward()
	public := len(n.gateways) + 1
	n.plug(router, public)
	router.feed(`table ip nat { chain out { type nat hook postrouting priority srcnat; ip saddr 172.16.0.0/16 masquerade random; }; }`,
		"nft", "-f", "-")
	for _, name := range []string{"nf_conntrack_udp_timeout", "nf_conntrack_udp_timeout_stream"} {
		router.sysctl("netfilter/"+name, fmt.Sprint(int(timeout.Seconds())))
	}
	var hosts []*Host
	for _, name := range names {
		h := n.newGateway(name, system)
		h.Addr = netip.AddrFrom4([4]byte{172, 16, byte(h.number), 2})
		h.Public = netip.AddrFrom4([4]byte{192, 0, 2, byte(public)})
		link := fmt.Sprint("inside", h.number)
		router.ip("link add "+link+" up type veth peer name eth0 netns "+h.ns.path(),
			fmt.Sprintf("addr add %v/24 dev %s", h.Addr.Prev(), link))
		h.ns.ip(fmt.Sprintf("addr add %v/24 dev eth0", h.Addr), "link set eth0 up", fmt.Sprint("route add default via ", h.Addr.Prev()))
		hosts = append(hosts, h)
	}
	return hosts
}

// plug connects ns to the switch, with the addresses of gateway number.
func (n *Net) plug(ns *netns, number int) {
	n.t.Helper()
	n.ns.ip(fmt.Sprintf("link add port%d up master switch type veth peer name eth0 address 02:00:00:00:00:%02x netns %s", number, number, ns.path()))
	ns.ip(linkCommands(number)...)
}

// RestoreLink gives the host's link to the switch its addresses, neighbours and routes again, and brings it up.
func (h *Host) RestoreLink() {
	h.t.Helper()
	h.ns.ip(linkCommands(h.number)...)
}

func linkCommands(number int) []string {
	lines := []string{
		fmt.Sprintf("addr replace 192.0.2.%d/24 dev eth0", number),
		fmt.Sprintf("addr replace 2001:db8::%d/64 dev eth0 nodad", number),
		"link set eth0 up",
	}
	for other := 1; other <= maxHosts; other++ {
		if other != number {
			lines = append(lines,
				fmt.Sprintf("neigh replace 192.0.2.%d lladdr 02:00:00:00:00:%02x dev eth0", other, other),
				fmt.Sprintf("neigh replace 2001:db8::%d lladdr 02:00:00:00:00:%02x dev eth0", other, other),
				fmt.Sprintf("route replace 10.%d.0.0/16 via 192.0.2.%d", other, other),
				fmt.Sprintf("route replace fd00:%d::/32 via 2001:db8::%d", other, other))
		}
	}
	return lines
}

func (n *Net) newGateway(name string, system System) *Host {
	n.t.Helper()
	h := NewHost(n.t, name, system)
	h.number, h.net, n.gateways = len(n.gateways)+1, n, append(n.gateways, h)
	h.Addr = netip.AddrFrom4([4]byte{192, 0, 2, byte(h.number)})
	h.Public = h.Addr
	h.Addr6 = netip.MustParseAddr(fmt.Sprint("2001:db8::", h.number))
	h.Favour(false)
	h.lan = newNetns(n.t)
	h.lan.forward()
	// The LAN is reached over link-local addresses, which no tunnel's selector covers.
	h.ns.ip("link add lan0 up type veth peer name eth0 address 02:00:00:00:01:02 netns "+h.lan.path(),
		"link set lan0 address 02:00:00:00:01:01", "addr add 169.254.0.1/30 dev lan0",
		"neigh add fe80::2 lladdr 02:00:00:00:01:02 dev lan0",
		fmt.Sprintf("route add 10.%d.0.0/16 via 169.254.0.2", h.number),
		fmt.Sprintf("route add fd00:%d::/32 via fe80::2 dev lan0", h.number))
	h.lan.ip("link set lo up", "link set eth0 up", "addr add 169.254.0.2/30 dev eth0",
		fmt.Sprintf("addr add %v/128 dev eth0 nodad", h.Client6().addr),
		"neigh add fe80::1 lladdr 02:00:00:00:01:01 dev eth0",
		fmt.Sprintf("route add local 10.%d.0.0/16 dev lo", h.number),
		"route add default via 169.254.0.1", "route add ::/0 via fe80::1 dev eth0")
	return h
}

// Favour puts the hosts of this one's Net ahead of other tests' in the queue for the CPU, or back among them.
// What a handover loses is the time that two plutos take to answer each other, and must not be others' work.
func (h *Host) Favour(ahead bool) {
	h.t.Helper()
	if Native() {
		return
	}
	weight := map[bool]string{true: "1000", false: "100"}[ahead]
	for _, g := range h.net.gateways {
		Must(h.t, os.WriteFile(g.cgroup+"/cpu.weight", []byte(weight), 0))
	}
}

// An Endpoint is one end of a Flow.
type Endpoint struct {
	ns   *netns
	addr netip.Addr
	port uint16
	// connected is for a flow's first endpoint.
	connected bool
}

// Port returns the endpoint with a fixed UDP port.
func (e Endpoint) Port(port uint16) Endpoint {
	e.port = port
	return e
}

// Connected returns the endpoint with a connected socket. As for TCP, the kernel then remembers which SA it sends on.
func (e Endpoint) Connected() Endpoint {
	e.connected = true
	return e
}

// Subnet is part i (below 4096) of the gateway's LAN.
func (h *Host) Subnet(i int) netip.Prefix {
	return netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(h.number), byte(i / 16), byte(i % 16 * 16)}), 28)
}

// Subnet6 is the IPv6 part of the gateway's LAN.
func (h *Host) Subnet6() netip.Prefix {
	return netip.MustParsePrefix(fmt.Sprintf("fd00:%d::/64", h.number))
}

// Client is a machine in Subnet(i).
func (h *Host) Client(i int) Endpoint { return Endpoint{ns: h.lan, addr: h.Subnet(i).Addr().Next()} }

// Client6 is a machine in Subnet6.
func (h *Host) Client6() Endpoint { return Endpoint{ns: h.lan, addr: h.Subnet6().Addr().Next()} }

// At is the gateway itself, on one of its addresses.
func (h *Host) At(addr netip.Addr) Endpoint { return Endpoint{ns: h.ns, addr: addr} }
