package whack

import (
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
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
	// RareProto is set in place of Proto for a protocol whose name we don't know the number of.
	RareProto bool
}

var (
	// A host's name is in angle brackets behind it, and then its ID in square ones; an IPv6 host with a port is in square ones itself.
	decorationPattern = regexp.MustCompile(`([0-9a-zA-Z\]]|<[^>]*>)\[(?:\\.|[^\]\\])*\]`)
	hostNamePattern   = regexp.MustCompile(`<[^>]*>`)
	subnetPattern     = regexp.MustCompile(`^([0-9a-f:.]+/\d+)(?:[:/]([^/]+)(?:/(\d+)(-\d+)?)?)?$`)
	protocolNumbers   = map[string]uint8{
		"ICMP": unix.IPPROTO_ICMP, "TCP": unix.IPPROTO_TCP, "UDP": unix.IPPROTO_UDP, "GRE": unix.IPPROTO_GRE, "SCTP": unix.IPPROTO_SCTP,
		"IPV6-ICMP": unix.IPPROTO_ICMPV6, "IGMP": unix.IPPROTO_IGMP, "IPV4": unix.IPPROTO_IPIP, "IPV6": unix.IPPROTO_IPV6,
		"ESP": unix.IPPROTO_ESP, "AH": unix.IPPROTO_AH, "L2TP": unix.IPPROTO_L2TP, "UDPLITE": unix.IPPROTO_UDPLITE,
	}
)

// parseTopology reads "SUBNETS===HOST[ID]---NEXTHOP...NEXTHOP---HOST[ID]===SUBNETS; ROUTING; ...".
func (c *Connection) parseTopology(text string) {
	text = decorationPattern.ReplaceAllString(text, "$1")
	if strings.Contains(text, "<") {
		text = hostNamePattern.ReplaceAllString(text, "")
	}
	topology, routing, _ := strings.Cut(text, "; ")
	c.Unoriented = strings.HasPrefix(routing, "unoriented")
	c.Routed = !strings.HasPrefix(routing, "unrouted;") && !strings.HasPrefix(routing, "unrouted-bare") && !c.Unoriented
	c.Tunnelled = strings.HasPrefix(routing, "erouted;") || strings.HasPrefix(routing, "routed-tunnel;")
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
		subnet := Subnet{Prefix: prefix}
		subnet.Proto, subnet.RareProto = parseProtocol(m[2])
		if port, err := strconv.ParseUint(m[3], 10, 16); err == nil && m[4] == "" {
			subnet.Port = uint16(port)
		}
		e.Subnets = append(e.Subnets, subnet)
	}
	return e
}

func parseProtocol(text string) (number uint8, rare bool) {
	if n, err := strconv.ParseUint(text, 10, 8); err == nil {
		return uint8(n), false
	}
	number, known := protocolNumbers[strings.ToUpper(text)]
	return number, !known && text != "" && text != "ALL"
}

// addSubnets takes in another line of the same connection.
func (c *Connection) addSubnets(line Connection) {
	c.Local.addSubnets(line.Local)
	c.Remote.addSubnets(line.Remote)
}

func (e *End) addSubnets(more End) {
	for _, subnet := range more.subnets() {
		if !slices.Contains(e.subnets(), subnet) {
			e.Subnets = append(e.subnets(), subnet)
		}
	}
}

// Template reports whether the connection takes any peer.
func (c Connection) Template() bool { return c.Parsed && !c.Remote.Host.IsValid() }

func (e End) subnets() []Subnet {
	if len(e.Subnets) == 0 && e.Host.IsValid() {
		return []Subnet{{Prefix: netip.PrefixFrom(e.Host, e.Host.BitLen())}}
	}
	return e.Subnets
}
