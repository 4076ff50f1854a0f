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

var establishedPattern = regexp.MustCompile(`^(initiator|responder) (?:established|rekeyed) Child SA[^{]*\{\S*?=>0x([0-9a-f]+) <0x([0-9a-f]+)`)

// ParseEstablished recognises that line of the log, which only IKEv2 has.
func ParseEstablished(line string) (Established, bool) {
	if !strings.Contains(line, " Child SA") {
		return Established{}, false
	}
	about, message := splitSubject(line)
	m := establishedPattern.FindStringSubmatch(message)
	if m == nil || about.serial == 0 {
		return Established{}, false
	}
	out, outErr := strconv.ParseUint(m[2], 16, 32)
	in, inErr := strconv.ParseUint(m[3], 16, 32)
	return Established{Name: about.name, Initiator: m[1] == "initiator", Out: uint32(out), In: uint32(in)}, outErr == nil && inErr == nil
}

// ParseInstalling follows which connection's first Child SA pluto is installing, as the initiator. That begins with the
// line for the IKE SA, and ends with any word on a Child SA, which comes only after the updown scripts.
// The name is empty for an end. Instances of templates are left out, since they share their name.
func ParseInstalling(line string) (name string, news bool) {
	if !strings.Contains(line, "Child SA") && !strings.Contains(line, " established") {
		return "", false
	}
	about, message := splitSubject(line)
	if about.serial != 0 && about.instance == "" && strings.HasPrefix(message, "initiator established IKE SA") {
		return about.name, true
	}
	words := ownWords(message)
	return "", strings.Contains(words, "Child SA") || strings.Contains(words, "responder established")
}

var abandonedPattern = regexp.MustCompile(`^deleting (?:IKE SA \(sent IKE_AUTH request\)|state \(STATE_V2_PARENT_I2\))`)

// ParseAbandoned recognises the line of the log by which pluto gives up on the answer to its IKE_AUTH request.
func ParseAbandoned(line string) (name string, ok bool) {
	if !strings.Contains(line, ": deleting ") {
		return "", false
	}
	about, message := splitSubject(line)
	if about.serial == 0 || about.instance != "" || !abandonedPattern.MatchString(message) {
		return "", false
	}
	return about.name, true
}
