package whack

import (
	"slices"
	"strconv"
	"strings"

	"pluto-supervisor/internal/xfrm"
)

// This file reads what a connection's listing says of its policies, beyond the subnets.

// A Shape is how a connection's policies treat its traffic.
type Shape struct {
	// InMark is that of its inbound policies, and Priority that of priority=, or zero.
	InMark   xfrm.Mark
	Priority uint32
	// Transport is set in transport mode.
	Transport bool
	// Passthrough is set for a Shunt that lets packets pass.
	Passthrough bool
	// FailsOpen is set for failureshunt=passthrough and negotiationshunt=passthrough.
	FailsOpen bool
	// InGroup is set for a connection that pluto has made of a policy group.
	InGroup bool
	// Narrows is set if a tunnel may be for a part of its subnets.
	Narrows bool
	// TakesLease is set if it asks its peer for an address, and HasSourceIP if its section names one for the host's own packets.
	TakesLease, HasSourceIP bool
	// OwnRoutes is set if the operator has a hand in its routes: by another updown script or none, or by metric=, which ranks them among others.
	OwnRoutes bool
	// NoUpdown is set if pluto runs no script for it.
	NoUpdown bool
	// RoutesToVTI is set for vti-routing=yes.
	RoutesToVTI bool
	// TCPPort is the peer's, if IKE may go over TCP.
	TCPPort uint16
}

// addFlags takes the words of the line "policy: IKEv2+PSK+ENCRYPT+TUNNEL".
func (s *Shape) addFlags(flags []string) {
	has := func(flag string) bool { return slices.Contains(flags, flag) }
	s.Passthrough = has("NEVER_NEGOTIATE") && has("PASS")
	s.Transport = !has("NEVER_NEGOTIATE") && !has("TUNNEL")
	s.FailsOpen = !has("NEVER_NEGOTIATE") && (has("NEGO_PASS") || has("failurePASS"))
	s.InGroup, s.Narrows = has("GROUPINSTANCE"), has("IKEV2_ALLOW_NARROWING")
}

// addSourceIP looks for "my_ip=ADDRESS;", which Libreswan 4 has on a connection's second line, and 5 on its first.
func (s *Shape) addSourceIP(text string) {
	_, address, found := strings.Cut(text, " my_ip=")
	s.HasSourceIP = s.HasSourceIP || found && !strings.HasPrefix(address, "unset")
}

// addUpdown looks for "my_updown=COMMAND;".
func (s *Shape) addUpdown(text string) {
	_, command, found := strings.Cut(text, "my_updown=")
	s.OwnRoutes = s.OwnRoutes || found && !strings.HasPrefix(command, "ipsec _updown")
	s.NoUpdown = s.NoUpdown || strings.HasPrefix(command, "<disabled>;")
}

// parseTCPPort finds "iketcp:yes; iketcp-port:NUMBER;".
func parseTCPPort(text string) uint16 {
	if strings.Contains(text, "iketcp:no;") {
		return 0
	}
	return uint16(numberAfter(text, "iketcp-port:"))
}

// numberAfter finds "LABELNUMBER;". It is zero if the label is missing, or if pluto has a word such as "auto" there.
func numberAfter(text, label string) uint32 {
	_, text, _ = strings.Cut(text, label)
	text, _, _ = strings.Cut(text, ";")
	number, _ := strconv.ParseUint(text, 10, 32)
	return uint32(number)
}

// ListsItsSelectors reports whether Selectors gives what the connection's tunnels will be for, or no less.
// That is not so for a pool, a template whose callers each name their own part, a group itself, traffic with a security label,
// or a protocol whose number we don't know.
func (c Connection) ListsItsSelectors() bool {
	isRare := func(s Subnet) bool { return s.RareProto }
	isPool := c.Leases && len(c.Remote.Subnets) == 0
	callersChoose := c.Template() && c.Narrows && !c.Unresolved && !c.InGroup
	return c.Parsed && !isPool && !callersChoose && !c.Group && !c.Labelled && !slices.ContainsFunc(c.Local.Subnets, isRare)
}
