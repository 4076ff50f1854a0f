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
	// Name is what Host was looked up by, if it was. Only a remote end has it.
	Name string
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
	rangePattern      = regexp.MustCompile(`^([0-9a-f:.]+)-([0-9a-f:.]+)(/.*)?$`)
	subnetPattern     = regexp.MustCompile(`^([0-9a-f:.]+/\d+)(?:[:/]([^/]+)(?:/(\d+)(-\d+)?)?)?$`)
	protocolNumbers   = map[string]uint8{
		"ICMP": unix.IPPROTO_ICMP, "TCP": unix.IPPROTO_TCP, "UDP": unix.IPPROTO_UDP, "GRE": unix.IPPROTO_GRE, "SCTP": unix.IPPROTO_SCTP,
		"IPV6-ICMP": unix.IPPROTO_ICMPV6, "IGMP": unix.IPPROTO_IGMP, "IPV4": unix.IPPROTO_IPIP, "IPV6": unix.IPPROTO_IPV6,
		"ESP": unix.IPPROTO_ESP, "AH": unix.IPPROTO_AH, "L2TP": unix.IPPROTO_L2TP, "UDPLITE": unix.IPPROTO_UDPLITE,
		"DCCP": unix.IPPROTO_DCCP, "RSVP": unix.IPPROTO_RSVP, "PIM": unix.IPPROTO_PIM, "EIGRP": 88, "OSPFIGP": 89, "ETHERIP": 97, "VRRP": 112,
	}
)

// parseTopology reads "SUBNETS===HOST[ID]---NEXTHOP...NEXTHOP---HOST[ID]===SUBNETS; ROUTING; ...".
// It reports false if a part of that is in a form that we don't know.
func (c *Connection) parseTopology(text string) (read bool) {
	text = decorationPattern.ReplaceAllString(text, "$1")
	name := remoteName(text)
	if strings.Contains(text, "<") {
		text = hostNamePattern.ReplaceAllString(text, "")
	}
	topology, routing, _ := strings.Cut(text, "; ")
	c.addSourceIP(routing)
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
	var leftRead, rightRead bool
	c.Local, leftRead = parseEnd(left, leftSubnets)
	c.Remote, rightRead = parseEnd(right, rightSubnets)
	c.Unresolved = right == "%dns"
	read = leftRead && rightRead
	c.Parsed = read && c.Local.Host.IsValid()
	if c.Parsed {
		c.Remote.Name = name
	}
	return read
}

func parseEnd(host, subnets string) (e End, read bool) {
	if withPort, err := netip.ParseAddrPort(host); err == nil {
		e.Host = withPort.Addr()
	} else if addr, err := netip.ParseAddr(host); err == nil && !addr.IsUnspecified() {
		e.Host = addr
	}
	// In place of an address that it doesn't have, pluto puts a word such as %any.
	read = e.Host.IsValid() || strings.HasPrefix(host, "%")
	for text := range strings.SplitSeq(subnets, ",") {
		// A pool is in braces, and a subnet that the peer is yet to name ends in a question mark.
		rangeOfPool := strings.Contains(subnets, "{") && rangePattern.MatchString(strings.Trim(text, "{}"))
		if text == "" || rangeOfPool || strings.HasSuffix(strings.Trim(text, "{}"), "?") {
			continue
		}
		subnet, ok := parseSubnet(strings.Trim(text, "{}"))
		if ok {
			e.Subnets = append(e.Subnets, subnet)
		}
		read = read && ok
	}
	return e, read
}

func parseSubnet(text string) (Subnet, bool) {
	if m := rangePattern.FindStringSubmatch(text); m != nil {
		text = smallestPrefixAround(m[1], m[2]).String() + m[3]
	}
	m := subnetPattern.FindStringSubmatch(text)
	if m == nil {
		return Subnet{}, false
	}
	prefix, err := netip.ParsePrefix(m[1])
	subnet := Subnet{Prefix: prefix}
	subnet.Proto, subnet.RareProto = parseProtocol(m[2])
	if port, err := strconv.ParseUint(m[3], 10, 16); err == nil && m[4] == "" {
		subnet.Port = uint16(port)
	}
	return subnet, err == nil
}

// smallestPrefixAround stands for a range of addresses, since a policy's selector can only be a prefix. It is invalid if they are no range.
func smallestPrefixAround(first, last string) netip.Prefix {
	from, _ := netip.ParseAddr(first)
	to, _ := netip.ParseAddr(last)
	for bits := from.BitLen(); bits >= 0; bits-- {
		if prefix, _ := from.Prefix(bits); prefix.Contains(to) {
			return prefix
		}
	}
	return netip.Prefix{}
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
