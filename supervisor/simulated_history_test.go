package supervisor

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto/plutotest"
)

// This file has what histories are made of: the connections, and the moves of clients, peers, the host and bad luck.

var (
	firstAddress  = netip.MustParseAddr("192.0.2.1")
	secondAddress = netip.MustParseAddr("203.0.113.1")
	addressOfIPv6 = netip.MustParseAddr("2001:db8::1")
	// withoutIKE is in the opportunistic group's subnet, and never answers.
	withoutIKE = netip.MustParseAddr("198.51.100.9")
)

// A role is a connection that a history may have.
type role struct {
	name  string
	kind  plutotest.Kind
	local netip.Addr
	peer  string
	// subnets are the remote ones that it may be given. Those of different roles overlap, and the standby's are the same as the site's.
	subnets []string
}

// These are the roles' places in the cast.
const (
	site = iota
	inner
	second
	roaming
	hole
	template
	pool
	group
	standby
	six
)

// A variant of a role's definition is the sum of an auto= and a subnet. For an edit, leftOut takes the section out of the config.
const (
	autoStart, autoRoute, autoAdd = 0, 1, 2
	secondSubnet, thirdSubnet     = 3, 6
	leftOut                       = 5
)

var cast = []role{
	{"site", plutotest.Tunnel, firstAddress, "192.0.2.2", []string{"10.2.0.0/24", "10.2.0.0/16", "10.2.0.0/25"}},
	{"inner", plutotest.Tunnel, firstAddress, "192.0.2.2", []string{"10.2.1.0/24", "10.2.2.0/24"}},
	{"second", plutotest.Tunnel, secondAddress, "203.0.113.2", []string{"10.3.0.0/24", "10.3.1.0/24"}},
	{"roaming", plutotest.Tunnel, netip.Addr{}, "192.0.2.3", []string{"10.6.0.0/24"}},
	{"hole", plutotest.Passthrough, firstAddress, "192.0.2.2", []string{"10.2.0.128/26", "10.2.0.192/26"}},
	{"template", plutotest.Template, firstAddress, "192.0.2.4", []string{"10.4.0.0/24"}},
	{"pool", plutotest.Pool, secondAddress, "203.0.113.5", []string{"10.5.0.0/24"}},
	{"group", plutotest.Group, firstAddress, "198.51.100.7", []string{"198.51.100.0/24"}},
	{"standby", plutotest.Tunnel, firstAddress, "192.0.2.6", []string{"10.2.0.0/24", "10.2.0.0/16"}},
	{"six", plutotest.Tunnel, addressOfIPv6, "2001:db8::2", []string{"2001:db8:2::/64", "2001:db8:2::/48"}},
}

// destinations has an address in each part that those subnets cut.
var destinations = []string{
	"10.2.0.1", "10.2.0.129", "10.2.0.193", "10.2.1.1", "10.2.2.1", "10.2.9.1", "10.3.0.1", "10.3.1.1", "10.4.0.1", "10.5.0.1", "10.6.0.1", "198.51.100.7",
	"2001:db8:2::1", "2001:db8:2:1::1",
}

var localSubnet, localSubnetOfIPv6 = netip.MustParsePrefix("10.1.0.0/24"), netip.MustParsePrefix("2001:db8:1::/64")

func localSubnetFor(remote netip.Addr) netip.Prefix {
	if remote.Is6() {
		return localSubnetOfIPv6
	}
	return localSubnet
}

func (r role) peerAddr() netip.Addr { return netip.MustParseAddr(r.peer) }

// definition is one of the role's, with an auto= that suits it.
func (r role) definition(variant int) plutotest.Definition {
	d := plutotest.Definition{Kind: r.kind, Local: r.local, LocalSubnet: localSubnetFor(r.peerAddr()), RemoteSubnet: netip.MustParsePrefix(r.subnets[variant/3%len(r.subnets)])}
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
	declare        verb = "whack declares"
	replace        verb = "addconn reads from another file"
	addAgain       verb = "addconn reads from the config"
	route          verb = "route"
	unroute        verb = "unroute"
	initiate       verb = "initiate"
	takeDown       verb = "down"
	remove         verb = "delete"
	listen         verb = "listen"
	edit           verb = "edit and restart"
	restart        verb = "restart"
	reloadEdit     verb = "edit and reload"
	reloadAmid     verb = "edit and reload, with a fault or a second client, for"
	reloadFaulty   verb = "reload a section that pluto rejects for"
	reloadOrRevert verb = "reload with a revert, while the peer may be away, an edit of"
	crashOverDraft verb = "crash over a typo or an edit that nobody has applied to"
	cannotStart    verb = "crash, and no pluto can start until a delete of"
	toggleAddr     verb = "toggle the address of"
	toggleRoute    verb = "toggle the default route"
	togglePeer     verb = "toggle the peer of"
	restartPeer    verb = "restart the peer of"
	dial           verb = "the peer dials"
	send           verb = "a packet meets the trap of"
	rekey          verb = "rekey"
	flush          verb = "flush"
	flushAmid      verb = "flush while pluto is frozen, gone or recovering"
	demote         verb = "another process deletes all policies of"
	crashAndDial   verb = "crash, and the next pluto is dialled from afar by the peer of"
	open           verb = "open"
	suspend        verb = "suspend, with a fault, and resume"
	renew          verb = "renew"
	reboot         verb = "reboot"
	deleteTrap     verb = "another process deletes the trap of"
	netlinkFails   verb = "netlink fails"
	socketFails    verb = "the socket fails"
	crash          verb = "crash"
	hang           verb = "hang"
	die            verb = "the supervisor dies"
)

// verbs has each as often as it should come.
var verbs = []verb{
	declare, declare, replace, addAgain, route, route, unroute, initiate, initiate, takeDown, takeDown, remove, listen, edit, edit, restart, cannotStart,
	toggleAddr, toggleAddr, toggleRoute, togglePeer, restartPeer, dial, dial, dial, send, rekey, flush, deleteTrap,
	reloadEdit, reloadEdit, reloadAmid, reloadAmid, reloadFaulty, reloadOrRevert, crashOverDraft,
	flushAmid, flushAmid, demote, crashAndDial, open, reboot, suspend, renew,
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
	// mishap is what happens in the midst of a reload. Step is when that comes, or a flush in the midst of a recovery.
	mishap verb
	step   int
}

func (m move) String() string {
	details := fmt.Sprint("variant ", m.variant)
	if m.verb == reloadAmid {
		details += fmt.Sprint(", ", m.mishap)
	}
	if m.verb == reloadAmid || m.verb == flushAmid {
		details += fmt.Sprint(", step ", m.step)
	}
	return fmt.Sprintf("%s %s (%s), then %v", m.verb, cast[m.role].name, details, m.pause)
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
	// keepsBriefly is set for a --keep-for that some outages exceed.
	keepsBriefly bool
	// standbyWins says which is left in the end, if the standby and the site have the same subnets.
	standbyWins bool
	// noNamespaces is set for a host on which there can be no rehearsal.
	noNamespaces bool
	habits       plutotest.Habits
}

// concerns reports whether some connection of the history may have an address on its remote side.
func (h history) concerns(addr netip.Addr) bool {
	mayHave := func(role int) bool {
		return slices.ContainsFunc(cast[role].subnets, func(subnet string) bool { return netip.MustParsePrefix(subnet).Contains(addr) })
	}
	return slices.ContainsFunc(h.sections, func(s section) bool { return mayHave(s.role) }) ||
		slices.ContainsFunc(h.moves, func(m move) bool { return mayHave(m.role) })
}

// randomHistory keeps to a few roles, so that its moves often meet on one connection.
func randomHistory(random *rand.Rand) history {
	const variants = 18
	roles := random.Perm(len(cast))[:1+random.IntN(3)]
	// These two mean little without the site.
	if (slices.Contains(roles, standby) || slices.Contains(roles, hole)) && !slices.Contains(roles, site) {
		roles = append(roles, site)
	}
	h := history{traffic: random.IntN(4) > 0, keepsBriefly: random.IntN(4) == 0, standbyWins: random.IntN(2) == 0}
	h.noNamespaces = random.IntN(3) == 0
	for _, r := range roles {
		if random.IntN(4) > 0 {
			h.sections = append(h.sections, section{r, random.IntN(variants)})
		}
	}
	for range 4 + random.IntN(12) {
		h.moves = append(h.moves, move{
			verb: verbs[random.IntN(len(verbs))], role: roles[random.IntN(len(roles))], variant: random.IntN(variants),
			pause: pauses[random.IntN(len(pauses))], mishap: mishaps[random.IntN(len(mishaps))], step: random.IntN(stepsOfAReload),
		})
	}
	return h
}
