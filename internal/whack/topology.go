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

// An End is one side of a connection.
type End struct {
	// Host is invalid for %any.
	Host netip.Addr
	// Subnets is empty if the end stands for its host alone, or for whatever address it is given.
	Subnets []Subnet
}

// A Subnet is the traffic of one end. A zero Proto or Port is any.
type Subnet struct {
	Prefix netip.Prefix
	Proto  uint8
	Port   uint16
}

var (
	// An ID is in brackets behind its host; an IPv6 host with a port is in brackets itself.
	decorationPattern = regexp.MustCompile(`([0-9a-zA-Z>\]])\[(?:\\.|[^\]\\])*\]|<[^>]*>`)
	subnetPattern     = regexp.MustCompile(`^([0-9a-f:.]+/\d+)(?:[:/]([\w-]+)(?:/(\d+)(-\d+)?)?)?$`)
	protocolNumbers   = map[string]uint8{
		"ICMP": unix.IPPROTO_ICMP, "TCP": unix.IPPROTO_TCP, "UDP": unix.IPPROTO_UDP, "GRE": unix.IPPROTO_GRE, "SCTP": unix.IPPROTO_SCTP,
	}
)

// parseTopology reads "SUBNETS===HOST[ID]---NEXTHOP...NEXTHOP---HOST[ID]===SUBNETS; ROUTING; ...".
func (c *Connection) parseTopology(text string) {
	topology, routing, _ := strings.Cut(decorationPattern.ReplaceAllString(text, "$1"), "; ")
	c.Unoriented = strings.HasPrefix(routing, "unoriented")
	c.Routed = !strings.HasPrefix(routing, "unrouted;") && !strings.HasPrefix(routing, "unrouted-bare") && !c.Unoriented
	left, right, _ := strings.Cut(topology, "...")
	leftSubnets, left, found := strings.Cut(left, "===")
	if !found {
		leftSubnets, left = "", leftSubnets
	}
	left, _, _ = strings.Cut(left, "---")
	right, rightSubnets, _ := strings.Cut(right, "===")
	if _, host, found := strings.Cut(right, "---"); found {
		right = host
	}
	c.Local, c.Remote = parseEnd(left, leftSubnets), parseEnd(right, rightSubnets)
	c.Parsed = c.Local.Host.IsValid() && (c.Remote.Host.IsValid() || strings.HasPrefix(right, "%"))
}

func parseEnd(host, subnets string) End {
	var e End
	if withPort, err := netip.ParseAddrPort(host); err == nil {
		e.Host = withPort.Addr()
	} else if addr, err := netip.ParseAddr(host); err == nil && !addr.IsUnspecified() {
		e.Host = addr
	}
	for text := range strings.SplitSeq(strings.Trim(subnets, "{}"), ",") {
		m := subnetPattern.FindStringSubmatch(text)
		if m == nil {
			continue
		}
		prefix, err := netip.ParsePrefix(m[1])
		if err != nil {
			continue
		}
		subnet := Subnet{Prefix: prefix, Proto: protocolNumbers[strings.ToUpper(m[2])]}
		if port, err := strconv.ParseUint(m[3], 10, 16); err == nil && m[4] == "" {
			subnet.Port = uint16(port)
		}
		e.Subnets = append(e.Subnets, subnet)
	}
	return e
}

// Template reports whether the connection takes any peer.
func (c Connection) Template() bool { return c.Parsed && !c.Remote.Host.IsValid() }

// Covers reports whether the connection could negotiate a tunnel for an outbound selector, between these hosts.
func (c Connection) Covers(s xfrm.Selector, local, peer netip.Addr) bool {
	return c.Parsed && !c.Shunt && c.Local.Host == local && (c.Template() || c.Remote.Host == peer) &&
		c.Local.covers(s.Src, s.Proto, s.SrcPort) && c.Remote.covers(s.Dst, s.Proto, s.DstPort)
}

func (e End) covers(prefix netip.Prefix, proto uint8, port uint16) bool {
	if len(e.Subnets) == 0 {
		return prefix.IsSingleIP()
	}
	return slices.ContainsFunc(e.Subnets, func(s Subnet) bool {
		return s.Prefix.Bits() <= prefix.Bits() && s.Prefix.Contains(prefix.Addr()) &&
			(s.Proto == 0 || s.Proto == proto) && (s.Port == 0 || s.Port == port)
	})
}

// Selectors lists the connection's outbound selectors, by addresses and ports alone.
func (c Connection) Selectors() []xfrm.Selector {
	var selectors []xfrm.Selector
	for _, local := range c.Local.subnets() {
		for _, remote := range c.Remote.subnets() {
			selectors = append(selectors, xfrm.Selector{Src: local.Prefix, Dst: remote.Prefix, SrcPort: local.Port, DstPort: remote.Port})
		}
	}
	return selectors
}

func (e End) subnets() []Subnet {
	if len(e.Subnets) == 0 && e.Host.IsValid() {
		return []Subnet{{Prefix: netip.PrefixFrom(e.Host, e.Host.BitLen())}}
	}
	return e.Subnets
}
