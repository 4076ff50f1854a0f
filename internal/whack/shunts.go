package whack

import (
	"net/netip"
	"regexp"
	"strconv"
	"time"

	"pluto-supervisor/internal/xfrm"
)

// A BareShunt is a policy that pluto has put for one opportunistic peer. It belongs to no connection, and pluto removes it after a time.
type BareShunt struct {
	Src, Dst netip.Prefix
	Proto    uint8
}

// Is reports whether an outbound policy with that key is the shunt's.
func (s BareShunt) Is(key xfrm.Key) bool {
	return key.Src == s.Src && key.Dst == s.Dst && key.Proto == s.Proto && key.Ifindex == 0
}

var (
	bareShuntPattern     = regexp.MustCompile(`^([0-9a-f:.]+/\d+)\S* -(\d+)-> ([0-9a-f:.]+/\d+)\S* => %`)
	shuntLifetimePattern = regexp.MustCompile(`^nhelpers=.* shuntlifetime=(\d+)s`)
)

// addShuntLine reads "192.0.2.1/32 -0-> 192.0.2.2/32 => %pass", and the line of pluto's settings that has shuntlifetime=.
func (l *Listing) addShuntLine(line string) {
	if m := shuntLifetimePattern.FindStringSubmatch(line); m != nil {
		seconds, _ := strconv.Atoi(m[1])
		l.ShuntLifetime = time.Duration(seconds) * time.Second
	}
	m := bareShuntPattern.FindStringSubmatch(line)
	if m == nil {
		return
	}
	src, srcErr := netip.ParsePrefix(m[1])
	dst, dstErr := netip.ParsePrefix(m[3])
	proto, _ := strconv.ParseUint(m[2], 10, 8)
	if srcErr == nil && dstErr == nil {
		l.BareShunts = append(l.BareShunts, BareShunt{src, dst, uint8(proto)})
	}
}
