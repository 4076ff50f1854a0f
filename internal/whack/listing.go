package whack

import (
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

// A Listing is pluto's own account of itself.
type Listing struct {
	Connections []Connection
	States      []State
	// Listening is set if the reply to Status names an interface.
	Listening bool
}

// A Connection is a loaded connection, or an instance of a template.
type Connection struct {
	Name     string
	Aliases  []string
	Instance bool
	// Local and Remote are valid if Parsed.
	Local, Remote End
	Parsed        bool
	// Unoriented is set if 5.x's pluto has neither end's address.
	Unoriented bool
	// Routed is set if pluto has a policy in the kernel for it, and Up if pluto tries to keep it established.
	Routed, Up bool
	// Shunt is set for a passthrough or drop connection, and Marked if its policies have a mark.
	Shunt, Marked bool
	// Leases is set if it gives its peers their addresses, which they can only ask for as initiators.
	Leases bool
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

// AskingForChild reports whether the state is our request for a new Child SA under an established IKE SA, queued or sent.
func (s State) AskingForChild() bool { return s.in("NEW_CHILD_I0", "NEW_CHILD_I1") }

// in compares the ends of the names, since their prefixes differ between versions.
func (s State) in(phases ...string) bool {
	return slices.ContainsFunc(phases, func(phase string) bool { return strings.HasSuffix(s.Phase, phase) })
}

// Pluto doesn't escape names, so the patterns take the last quote that fits.
var (
	connectionPattern = regexp.MustCompile(`(?s)^("(.*)"(\[\d+\][^"]*?)?:) (\S.*)$`)
	statePattern      = regexp.MustCompile(`(?s)^#(\d+): "(.*)"(?:\[\d+\](?: \S+?)??)?(?::\d+\S*)? ([A-Za-z].*)$`)
	pendingPattern    = regexp.MustCompile(`(?s)^#(\d+): pending .*? for "(.*)"`)
	parentPattern     = regexp.MustCompile(`(?:IKE SA |ISAKMP SA |isakmp)#(\d+)`)
	protocols         = map[string]uint8{"esp": unix.IPPROTO_ESP, "ah": unix.IPPROTO_AH, "comp": unix.IPPROTO_COMP}
)

// ParseListing reads the reply to Status or ShowStates. It skips what it doesn't know, and keeps none of the reply alive.
func ParseListing(reply Reply) Listing {
	var l Listing
	prefix := ""
	for _, line := range reply.Lines() {
		if detail, ok := strings.CutPrefix(line, prefix); ok && prefix != "" {
			l.Connections[len(l.Connections)-1].addDetail(strings.TrimSpace(detail))
		} else if strings.HasPrefix(line, "interface ") {
			l.Listening = true
		} else if strings.HasPrefix(line, "#") {
			l.addState(line)
		} else if m := connectionPattern.FindStringSubmatch(line); m != nil && strings.Contains(m[4], "...") {
			c := Connection{Name: strings.Clone(m[2]), Instance: m[3] != ""}
			c.parseTopology(m[4])
			l.Connections, prefix = append(l.Connections, c), m[1]+"  "
		}
	}
	return l
}

func (c *Connection) addDetail(detail string) {
	key, value, _ := strings.Cut(detail, ": ")
	switch key {
	case "policy":
		flags := strings.Split(strings.TrimSuffix(value, ";"), "+")
		c.Up, c.Shunt = slices.Contains(flags, "UP"), slices.Contains(flags, "NEVER_NEGOTIATE")
	case "modecfg info":
		c.Leases = strings.HasPrefix(value, "us:server")
	case "aliases":
		c.Aliases = strings.Fields(strings.Clone(value))
	case "nflog-group":
		c.Marked = !strings.Contains(value, "mark: unset")
	}
}

func (l *Listing) addState(line string) {
	line = strings.Clone(line)
	if m := pendingPattern.FindStringSubmatch(line); m != nil {
		parent, _ := strconv.Atoi(m[1])
		l.States = append(l.States, State{Name: m[2], Parent: parent})
		return
	}
	m := statePattern.FindStringSubmatch(line)
	if m == nil {
		return
	}
	serial, _ := strconv.Atoi(m[1])
	// A Child SA has a second line, with its SPIs.
	if last := len(l.States) - 1; last >= 0 && l.States[last].Serial == serial {
		l.States[last].SAs = parseSAs(m[3])
		return
	}
	s := State{Serial: serial, Name: m[2], Retransmitting: strings.Contains(m[3], "RETRANSMIT")}
	s.Phase, _, _ = strings.Cut(m[3], ";")
	s.Phase, _, _ = strings.Cut(s.Phase, " (")
	if parent := parentPattern.FindStringSubmatch(m[3]); parent != nil {
		s.Parent, _ = strconv.Atoi(parent[1])
	}
	l.States = append(l.States, s)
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
