package whack

import (
	"cmp"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

// A Listing is pluto's own account of itself.
type Listing struct {
	Connections []Connection
	States      []State
	// Interfaces are the addresses that pluto listens on. Only the reply to Status has them.
	Interfaces []xfrm.Address
	// BareShunts are there for ShuntLifetime each. Only the reply to Status has them.
	BareShunts    []BareShunt
	ShuntLifetime time.Duration
	// Unread has the lines about a connection or a state that we could not make out.
	Unread []string
}

// A Connection is a loaded connection, or an instance of a template.
type Connection struct {
	Name     string
	Aliases  []string
	Instance bool
	// Local and Remote are valid if Parsed.
	Local, Remote End
	Parsed        bool
	// Unoriented is set if pluto listens on neither end's address. Local and Remote are then just left and right.
	Unoriented bool
	// Unresolved is set if the peer is a name whose address pluto has yet to learn. Until then it is listed as a template.
	Unresolved bool
	// Routed is set if pluto has a policy in the kernel for it, and Up if pluto tries to keep it established.
	Routed, Up bool
	// Tunnelled is set if that policy is a tunnel's, and not a trap or a shunt.
	Tunnelled bool
	// Shunt is set for a passthrough or drop connection.
	Shunt bool
	// Mark and IfID are those of its outbound policies, and Labelled is set if they have a security label.
	Mark     xfrm.Mark
	IfID     uint32
	Labelled bool
	// Leases is set if it gives its peers their addresses, which they can only ask for as initiators.
	Leases bool
	// Opportunistic is set if it takes any peer of its subnet on demand. Group is set for the section of a policy group,
	// which has no policy itself: pluto makes a connection of it for each subnet in the group's file.
	Opportunistic, Group bool
	// GivesUp is set if keyingtries= limits its attempts to come up.
	GivesUp bool
	// PeerID is as in an Identity, and empty if peers with different identities may fit. XAuth is set if its peers have user names.
	PeerID string
	XAuth  bool
	// OwnID is ours, as pluto prints it.
	OwnID string
	// Certificate is the nickname of ours.
	Certificate string
	// Lifetime is that of its Child SAs.
	Lifetime time.Duration
	Shape
}

// A State is an IKE or Child SA, or a Child SA that waits for its IKE SA.
type State struct {
	Serial int
	Name   string
	// Phase is pluto's name for where the exchange stands, and empty for a state that waits.
	Phase string
	// Parent is a Child SA's IKE SA, if pluto says.
	Parent         int
	Retransmitting bool
	// OwnsPolicy is set for the Child SA whose policy pluto has put in the kernel for the connection.
	OwnsPolicy bool
	// Peer is that of a Child SA. No listing of states has it.
	Peer Identity
	// Instance is the peer's address, for a state of a template's instance. Port is the peer's, if pluto says.
	Instance netip.Addr
	Port     uint16
	// SAs are an established Child SA's, the outbound one first. Their IDs have no mark.
	SAs []xfrm.SAID
}

// Settled reports whether the state is established, and not in some exchange that has yet to make it so.
func (s State) Settled() bool {
	return len(s.SAs) > 0 || strings.Contains(strings.ToUpper(s.Phase), "ESTABLISHED") || s.in("MAIN_I4", "MAIN_R3", "AGGR_I2", "AGGR_R2")
}

// Opening reports whether the state is an IKE SA of ours whose peer has yet to say a word.
func (s State) Opening() bool {
	return s.in("PARENT_I0", "PARENT_I1", "IKE_SA_INIT_I0", "IKE_SA_INIT_I", "MAIN_I1", "AGGR_I1")
}

// Answering reports whether the state is an exchange that the peer has begun, and that is not over.
func (s State) Answering() bool { return !s.Settled() && s.in("_R", "_R0", "_R1", "_R2") }

// IsIKE reports whether the state is an IKE SA that is established.
func (s State) IsIKE() bool { return s.Settled() && len(s.SAs) == 0 }

// IsChild reports whether the state is a Child SA, a request for one, or one that waits.
func (s State) IsChild() bool {
	return len(s.SAs) > 0 || s.Phase == "" || strings.Contains(s.Phase, "CHILD") || strings.Contains(s.Phase, "QUICK")
}

// IsIKEv2Child reports whether the state is an established Child SA of IKEv2.
func (s State) IsIKEv2Child() bool { return len(s.SAs) > 0 && strings.Contains(s.Phase, "CHILD_SA") }

// AskingForChild reports whether the state is our request for a new Child SA under an established IKE SA, queued or sent.
func (s State) AskingForChild() bool { return s.in("NEW_CHILD_I0", "NEW_CHILD_I1") }

// in compares the ends of the names, since their prefixes differ between versions.
func (s State) in(phases ...string) bool {
	return slices.ContainsFunc(phases, func(phase string) bool { return strings.HasSuffix(s.Phase, phase) })
}

// Pluto doesn't escape names. A connection's ends at the first quote that its ends follow, since the peer's ID among those may have
// any others. A state's line has no such text once the user's name is cut off, so there it is the last quote that fits.
var (
	connectionPattern = regexp.MustCompile(`(?s)^("(.*?)"(\[\d+\][^"]*?)?:) ([^"\s]*(?:\.\.\.|\[).*)$`)
	toPhasePattern    = regexp.MustCompile(`^(?:(?:\[\d+\])+(?: \S+?)??)?(?::(\d+)\S*)? [A-Za-z]`)
	pendingPattern    = regexp.MustCompile(`(?s)^#(\d+): pending .*? for "(.*)"`)
	interfacePattern  = regexp.MustCompile(`^interface (\S+) (?:[A-Z]+ )?\[?([0-9a-f:.]+?)\]?:(?:[A-Z]+/)?\d+(?: |$)`)
	markPattern       = regexp.MustCompile(`mark: (\d+)/(\w+), (\d+)/(\w+);`)
	linkPattern       = regexp.MustCompile(`interface: ipsec(\d+)(?:\[(\d+)\])?@`)
	protocols         = map[string]uint8{"esp": unix.IPPROTO_ESP, "ah": unix.IPPROTO_AH, "comp": unix.IPPROTO_COMP}
)

// ParseListing reads the reply to Status or ShowStates. It skips what is not about connections, and keeps none of the reply alive.
func ParseListing(reply Reply) Listing { return parseListing(reply, nil) }

// parseListing also takes what pluto's traffic status says of XAUTH's users.
func parseListing(reply Reply, users userNames) Listing {
	var l Listing
	prefix, coded := "", hasCode(string(reply))
	for rest := string(reply); rest != ""; {
		_, line, after := cutLine(rest, coded)
		detail, isDetail := strings.CutPrefix(line, prefix)
		isDetail = isDetail && prefix != ""
		switch {
		case isDetail && tellsOfIDs(detail):
			var ids string
			ids, after = cutIDs(rest, prefix, coded)
			l.Connections[len(l.Connections)-1].addAliases(Reply(ids), prefix)
			l.Connections[len(l.Connections)-1].addPeerID(detail)
		case isDetail:
			l.Connections[len(l.Connections)-1].addDetail(strings.TrimSpace(detail))
		case strings.HasPrefix(line, "interface "):
			l.addInterface(line)
		case strings.HasPrefix(line, "#"):
			if serial, toUser, found := findUser(line); found {
				_, fromUser, _ := strings.Cut(rest, toUser)
				line, after = toUser, users.skip(serial, fromUser)
			}
			l.addState(line)
		case strings.HasPrefix(line, `"`):
			prefix = l.addConnection(line, prefix)
		default:
			l.addShuntLine(line)
		}
		rest = after
	}
	return l
}

// addConnection reads the line with a connection's ends. It takes and returns what the latest connection's details begin with.
func (l *Listing) addConnection(line, prefix string) string {
	m := connectionPattern.FindStringSubmatch(line)
	if m == nil || !strings.Contains(m[4], "...") {
		l.Unread = append(l.Unread, strings.Clone(line))
		return prefix
	}
	c := Connection{Name: strings.Clone(m[2]), Instance: m[3] != ""}
	switch {
	case c.Instance && wasCutShort(line):
		// All that follows the peer's ID is missing, and what looks like it is a part of that ID. The template stands for its instance.
	case wasCutShort(line), !c.parseTopology(withoutPeerID(m[4])):
		l.Unread = append(l.Unread, strings.Clone(line))
	}
	if prefix == m[1]+"  " {
		// Libreswan 5 gives a connection one such line for each pair of its subnets.
		l.Connections[len(l.Connections)-1].addSubnets(c)
	} else {
		l.Connections = append(l.Connections, c)
	}
	return m[1] + "  "
}

// addAliases takes the one detail that we need of those behind the IDs. An instance has its template's, and its peer could add any.
func (c *Connection) addAliases(details Reply, prefix string) {
	for _, line := range details.Lines() {
		detail, own := strings.CutPrefix(line, prefix)
		if own && !c.Instance && strings.HasPrefix(detail, " aliases: ") {
			c.addDetail(strings.TrimSpace(detail))
		}
	}
}

// addInterface reads "interface eth0 UDP 192.0.2.1:500" on 4.x, and "interface eth0 192.0.2.1:UDP/500" on 5.x.
// An address has a line for each port, and they follow each other.
func (l *Listing) addInterface(line string) {
	m := interfacePattern.FindStringSubmatch(line)
	if m == nil {
		return
	}
	addr, err := netip.ParseAddr(m[2])
	found := xfrm.Address{Device: strings.Clone(m[1]), Addr: addr}
	repeated := len(l.Interfaces) > 0 && l.Interfaces[len(l.Interfaces)-1] == found
	if err == nil && !repeated {
		l.Interfaces = append(l.Interfaces, found)
	}
}

func (c *Connection) addDetail(detail string) {
	if strings.HasPrefix(detail, "unoriented;") { // 4.x; 5.x says so on the connection's first line
		c.Unoriented = true
	}
	if label, ok := strings.CutPrefix(detail, "sec_label:"); ok {
		c.Labelled = !strings.Contains(label, "unset")
	}
	if strings.HasPrefix(detail, "oriented;") {
		c.addSourceIP(detail)
	}
	c.addUpdown(detail)
	c.addCertificate(detail)
	key, value, _ := strings.Cut(detail, ": ")
	switch key {
	case "policy":
		flags := strings.Split(strings.TrimSuffix(value, ";"), "+")
		c.Up, c.Shunt = slices.Contains(flags, "UP"), slices.Contains(flags, "NEVER_NEGOTIATE")
		c.Opportunistic, c.Group = slices.Contains(flags, "OPPORTUNISTIC"), slices.Contains(flags, "GROUP")
		c.XAuth = slices.Contains(flags, "XAUTH")
		c.addFlags(flags)
	case "modecfg info":
		c.Leases, c.TakesLease = strings.HasPrefix(value, "us:server"), strings.HasPrefix(value, "us:client")
	case "ike_life":
		c.GivesUp = strings.Contains(value, "keyingtries: ") && !strings.Contains(value, "keyingtries: 0;")
		c.Lifetime = parseLifetime(value)
	case "aliases":
		c.Aliases = strings.Fields(strings.Clone(value))
	case "nflog-group":
		c.InMark, c.Mark = parseMarks(value)
		c.RoutesToVTI = strings.Contains(value, "vti-routing:yes")
	case "retransmit-interval":
		c.TCPPort = parseTCPPort(value)
	case "conn_prio":
		c.IfID, c.Priority = parseIfID(value), numberAfter(value, "sa_prio:")
		c.OwnRoutes = c.OwnRoutes || numberAfter(value, "metric: ") != 0
	}
}

// parseLifetime finds "ipsec_life: 28800s;".
func parseLifetime(text string) time.Duration {
	_, text, _ = strings.Cut(text, "ipsec_life: ")
	text, _, _ = strings.Cut(text, ";")
	lifetime, _ := time.ParseDuration(text) // zero stands for one that is not known
	return lifetime
}

// parseMarks finds "mark: IN, OUT".
func parseMarks(text string) (in, out xfrm.Mark) {
	if m := markPattern.FindStringSubmatch(text); m != nil {
		return markOf(m[1], m[2]), markOf(m[3], m[4])
	}
	return in, out
}

// markOf is the zero one if the value or the mask is zero, since pluto then leaves the mark out of its policies.
func markOf(decimal, hex string) xfrm.Mark {
	value, _ := strconv.ParseUint(decimal, 10, 32)
	mask, _ := strconv.ParseUint(hex, 0, 32)
	if value == 0 || mask == 0 {
		return xfrm.Mark{}
	}
	return xfrm.Mark{Value: uint32(value), Mask: uint32(mask)}
}

// parseIfID finds "interface: ipsecN@DEVICE".
func parseIfID(text string) uint32 {
	m := linkPattern.FindStringSubmatch(text)
	if m == nil {
		return 0
	}
	id, _ := strconv.ParseUint(cmp.Or(m[2], m[1]), 10, 32)
	return cmp.Or(uint32(id), xfrm.IfIDOfIpsec0)
}

func (l *Listing) addState(line string) {
	line = strings.Clone(line)
	if m := pendingPattern.FindStringSubmatch(line); m != nil {
		parent, _ := strconv.Atoi(m[1])
		l.States = append(l.States, State{Name: m[2], Parent: parent})
		return
	}
	parts, ok := splitState(line)
	if !ok {
		l.Unread = append(l.Unread, line)
		return
	}
	// A Child SA has a second line, with its SPIs.
	if last := len(l.States) - 1; last >= 0 && l.States[last].Serial == parts.serial {
		l.States[last].SAs = parseSAs(parts.rest)
		return
	}
	s := State{Serial: parts.serial, Name: parts.name, Parent: parentIn(parts.rest), Retransmitting: strings.Contains(parts.rest, "RETRANSMIT")}
	s.Instance = instanceAddress(strings.TrimSuffix(line, " "+parts.rest), parts.port)
	s.OwnsPolicy = strings.Contains(parts.rest, "; eroute owner")
	port, _ := strconv.ParseUint(parts.port, 10, 16)
	s.Port = uint16(port)
	s.Phase, _, _ = strings.Cut(parts.rest, ";")
	s.Phase, _, _ = strings.Cut(s.Phase, " (")
	s.Phase = cmp.Or(phasesByDescription[s.Phase], s.Phase)
	l.States = append(l.States, s)
}

// A stateLine is `#SERIAL: "NAME"[INSTANCE] ADDRESS:PORT REST`, where the instance, the address and the port may be missing.
type stateLine struct {
	serial           int
	name, port, rest string
}

// splitState gives a pattern only the short part behind the name. Matching whole lines would take most of a poll's time.
func splitState(line string) (_ stateLine, ok bool) {
	number, text, _ := strings.Cut(line, `: "`)
	serial, err := strconv.ParseUint(strings.TrimPrefix(number, "#"), 10, 31)
	if err != nil {
		return stateLine{}, false
	}
	for end := strings.LastIndex(text, `"`); end >= 0; end = strings.LastIndex(text[:end], `"`) {
		behind := text[end+1:]
		if m := toPhasePattern.FindStringSubmatch(behind); m != nil {
			return stateLine{serial: int(serial), name: text[:end], port: m[1], rest: behind[len(m[0])-1:]}, true
		}
	}
	return stateLine{}, false
}

// parentIn finds the serial number of a Child SA's IKE SA, or zero.
func parentIn(text string) int {
	for _, label := range []string{"IKE SA #", "ISAKMP SA #", "isakmp#"} {
		if _, behind, found := strings.Cut(text, label); found {
			digits, _ := cutDigits(behind)
			serial, _ := strconv.Atoi(digits)
			return serial
		}
	}
	return 0
}

// instanceAddress takes a state's line up to its phase, which for an instance ends with "[1] ADDRESS:PORT".
func instanceAddress(subject, port string) netip.Addr {
	address, _, _ := strings.Cut(subject[strings.LastIndex(subject, " ")+1:], "(")
	addr, _ := netip.ParseAddr(strings.TrimSuffix(address, ":"+port)) // any other state has none
	return addr
}

// parseSAs finds the words of the form esp.SPI@ADDRESS.
func parseSAs(text string) []xfrm.SAID {
	var ids []xfrm.SAID
	for word := range strings.FieldsSeq(text) {
		name, rest, _ := strings.Cut(word, ".")
		hex, host, _ := strings.Cut(strings.TrimSuffix(rest, ";"), "@")
		if protocols[name] == 0 {
			name, rest, _ = strings.Cut(word, ":") // the spelling for IPv6
			hex, host, _ = strings.Cut(strings.TrimSuffix(rest, ";"), "@")
		}
		spi, spiErr := strconv.ParseUint(hex, 16, 32)
		dst, dstErr := netip.ParseAddr(host)
		if protocols[name] != 0 && spiErr == nil && dstErr == nil {
			ids = append(ids, xfrm.SAID{Dst: dst, SPI: uint32(spi), Proto: protocols[name]})
		}
	}
	return ids
}
