package whack

import (
	"regexp"
	"strconv"
	"strings"
)

// Established is the news, from pluto's log, that a Child SA is up.
type Established struct {
	Name string
	// Initiator is set if our pluto began the exchange, in which case the peer is known to have the SAs.
	Initiator bool
	// Out and In are the SPIs.
	Out, In uint32
}

var establishedPattern = regexp.MustCompile(
	`^"(.*)"(?:(?:\[\d+\])+ \S+)? #\d+: (initiator|responder) (established|rekeyed) Child SA[^{]*\{\S*?=>0x([0-9a-f]+) <0x([0-9a-f]+)`)

// ParseEstablished recognises that line of the log, which only IKEv2 has.
func ParseEstablished(line string) (Established, bool) {
	if !strings.Contains(line, " Child SA") {
		return Established{}, false
	}
	m := establishedPattern.FindStringSubmatch(line)
	if m == nil {
		return Established{}, false
	}
	out, outErr := strconv.ParseUint(m[4], 16, 32)
	in, inErr := strconv.ParseUint(m[5], 16, 32)
	return Established{Name: m[1], Initiator: m[2] == "initiator", Out: uint32(out), In: uint32(in)}, outErr == nil && inErr == nil
}

var authenticatedPattern = regexp.MustCompile(`^"(.*)" #\d+: initiator established IKE SA`)

// ParseInstalling follows which connection's first Child SA pluto is installing, as the initiator. That begins with the
// line for the IKE SA, and ends with any word on a Child SA, which comes only after the updown scripts.
// The name is empty for an end. Instances of templates are left out, since they share their name.
func ParseInstalling(line string) (name string, news bool) {
	if strings.Contains(line, "initiator established IKE SA") {
		if m := authenticatedPattern.FindStringSubmatch(line); m != nil {
			return m[1], true
		}
	}
	return "", strings.Contains(line, "Child SA") || strings.Contains(line, "responder established")
}

var abandonedPattern = regexp.MustCompile(`^"(.*)" #\d+: deleting (?:IKE SA \(sent IKE_AUTH request\)|state \(STATE_V2_PARENT_I2\))`)

// ParseAbandoned recognises the line of the log by which pluto gives up on the answer to its IKE_AUTH request.
func ParseAbandoned(line string) (name string, ok bool) {
	if !strings.Contains(line, ": deleting ") {
		return "", false
	}
	if m := abandonedPattern.FindStringSubmatch(line); m != nil {
		return m[1], true
	}
	return "", false
}
