package supervisor

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto/plutotest"
)

// This file has what histories are made of: the connections, and the moves of clients, peers, the host and bad luck.

var (
	firstAddress  = netip.MustParseAddr("192.0.2.1")
	secondAddress = netip.MustParseAddr("203.0.113.1")
	// withoutIKE is in the opportunistic group's subnet, and never answers.
	withoutIKE = netip.MustParseAddr("198.51.100.9")
)

// A role is a connection that a history may have.
type role struct {
	name  string
	kind  plutotest.Kind
	local netip.Addr
	peer  string
	// subnets are the remote ones that it may be given. Those of different roles overlap, and are never the same.
	subnets []string
}

var cast = []role{
	{"site", plutotest.Tunnel, firstAddress, "192.0.2.2", []string{"10.2.0.0/24", "10.2.0.0/16", "10.2.0.0/25"}},
	{"inner", plutotest.Tunnel, firstAddress, "192.0.2.2", []string{"10.2.1.0/24", "10.2.2.0/24"}},
	{"second", plutotest.Tunnel, secondAddress, "203.0.113.2", []string{"10.3.0.0/24", "10.3.1.0/24"}},
	{"roaming", plutotest.Tunnel, netip.Addr{}, "192.0.2.3", []string{"10.6.0.0/24"}},
	{"hole", plutotest.Passthrough, firstAddress, "192.0.2.2", []string{"10.2.0.128/26", "10.2.0.192/26"}},
	{"template", plutotest.Template, firstAddress, "192.0.2.4", []string{"10.4.0.0/24"}},
	{"pool", plutotest.Pool, secondAddress, "203.0.113.5", []string{"10.5.0.0/24"}},
	{"group", plutotest.Group, firstAddress, "198.51.100.7", []string{"198.51.100.0/24"}},
}

// destinations has an address in each part that those subnets cut.
var destinations = []string{
	"10.2.0.1", "10.2.0.129", "10.2.0.193", "10.2.1.1", "10.2.2.1", "10.2.9.1", "10.3.0.1", "10.3.1.1", "10.4.0.1", "10.5.0.1", "10.6.0.1", "198.51.100.7",
}

var localSubnet = netip.MustParsePrefix("10.1.0.0/24")

func (r role) peerAddr() netip.Addr { return netip.MustParseAddr(r.peer) }

// definition is one of the role's, with an auto= that suits it.
func (r role) definition(variant int) plutotest.Definition {
	d := plutotest.Definition{Kind: r.kind, Local: r.local, LocalSubnet: localSubnet, RemoteSubnet: netip.MustParsePrefix(r.subnets[variant/3%len(r.subnets)])}
	switch r.kind {
	case plutotest.Tunnel:
		d.Peer, d.Auto = r.peerAddr(), []libreswan.Auto{libreswan.AutoStart, libreswan.AutoRoute, libreswan.AutoAdd}[variant%3]
	case plutotest.Passthrough:
		d.Peer, d.Auto = r.peerAddr(), libreswan.AutoRoute
	case plutotest.Group:
		d.Auto = libreswan.AutoRoute
	case plutotest.Template, plutotest.Pool:
		d.Auto = libreswan.AutoAdd
	}
	return d
}

// A verb is a kind of move.
type verb string

const (
	declare      verb = "whack declares"
	replace      verb = "addconn reads from another file"
	addAgain     verb = "addconn reads from the config"
	route        verb = "route"
	unroute      verb = "unroute"
	initiate     verb = "initiate"
	takeDown     verb = "down"
	remove       verb = "delete"
	listen       verb = "listen"
	edit         verb = "edit and restart"
	restart      verb = "restart"
	reload       verb = "edit and reload"
	reloadAmid   verb = "edit and reload, with a fault or a second client, for"
	reloadFaulty verb = "reload a section that pluto rejects for"
	breakConfig  verb = "crash with a broken config, and mend it for a delete of"
	toggleAddr   verb = "toggle the address of"
	toggleRoute  verb = "toggle the default route"
	togglePeer   verb = "toggle the peer of"
	restartPeer  verb = "restart the peer of"
	dial         verb = "the peer dials"
	send         verb = "a packet meets the trap of"
	rekey        verb = "rekey"
	flush        verb = "flush"
	deleteTrap   verb = "another process deletes the trap of"
	netlinkFails verb = "netlink fails"
	socketFails  verb = "the socket fails"
	crash        verb = "crash"
	hang         verb = "hang"
	die          verb = "the supervisor dies"
)

// verbs has each as often as it should come.
var verbs = []verb{
	declare, declare, replace, addAgain, route, route, unroute, initiate, initiate, takeDown, takeDown, remove, listen, edit, edit, restart, breakConfig,
	toggleAddr, toggleAddr, toggleRoute, togglePeer, restartPeer, dial, dial, dial, send, rekey, flush, deleteTrap,
	reload, reload, reloadAmid, reloadAmid, reloadFaulty,
	netlinkFails, socketFails, crash, crash, crash, hang, die, die,
}

var pauses = []time.Duration{0, 0, 10 * time.Millisecond, 45 * time.Millisecond, 200 * time.Millisecond, 4 * time.Second, 4 * time.Second, 4 * time.Second, 25 * time.Second}

// A move is one event of a history, and the pause after it.
type move struct {
	verb verb
	role int
	// variant picks a definition, or says how many steps later a fault comes.
	variant int
	pause   time.Duration
	// mishap picks what happens in the midst of a reload, and at which step.
	mishap int
}

func (m move) String() string {
	return fmt.Sprintf("%s %s (%d, %d), then %v", m.verb, cast[m.role].name, m.variant, m.mishap, m.pause)
}

// A section is a role in the first config.
type section struct{ role, variant int }

func (s section) String() string {
	d := cast[s.role].definition(s.variant)
	return fmt.Sprintf("%s %v auto=%s;", cast[s.role].name, d.RemoteSubnet, d.Auto)
}

type history struct {
	sections []section
	moves    []move
	traffic  bool
	// requestTime is how long pluto takes over each request.
	requestTime time.Duration
}

// randomHistory keeps to a few roles, so that its moves often meet on one connection.
func randomHistory(random *rand.Rand) history {
	const variants = 18
	roles := random.Perm(len(cast))[:1+random.IntN(3)]
	h := history{traffic: random.IntN(4) > 0}
	for _, r := range roles {
		if random.IntN(4) > 0 {
			h.sections = append(h.sections, section{r, random.IntN(variants)})
		}
	}
	for range 4 + random.IntN(12) {
		h.moves = append(h.moves, move{
			verb: verbs[random.IntN(len(verbs))], role: roles[random.IntN(len(roles))], variant: random.IntN(variants),
			pause: pauses[random.IntN(len(pauses))], mishap: random.IntN(len(mishaps) * stepsOfAReload),
		})
	}
	return h
}
