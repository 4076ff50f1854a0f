package whack

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// An Identity is who the peer of a tunnel has proved to be. A field that is not known is empty.
type Identity struct {
	// ID is as pluto prints it, with escapes for all but printable ASCII. User is an XAUTH user name.
	ID, User string
}

var (
	trafficSerialPattern = regexp.MustCompile(`^#(\d+): `)
	// trafficPattern is anchored at both ends, and the peer's text is the last of its kind in the line, so none of that can pass for a field.
	trafficPattern = regexp.MustCompile(`(?s)^#\d+: ".*?"[^,]*(?:, username=(.*), type=[^']*|, type=[^']*, id='(.*)'(?:, lease=[^']*)?)$`)
)

// ParseIdentities reads the reply to TrafficStatus, by the serial number of each Child SA. Pluto leaves out the ID of a peer with a user name.
// A user's name can imitate another SA's line. That SA then has two, and its peer counts as unknown.
func ParseIdentities(reply Reply) map[int]Identity {
	identities := map[int]Identity{}
	for _, line := range reply.Lines() {
		start := trafficSerialPattern.FindStringSubmatch(line)
		if start == nil {
			continue
		}
		serial, _ := strconv.Atoi(start[1]) // it is all digits
		_, repeated := identities[serial]
		identities[serial] = Identity{}
		if m := trafficPattern.FindStringSubmatch(line); m != nil && !repeated {
			identities[serial] = Identity{ID: strings.Clone(m[2]), User: strings.Clone(m[1])}
		}
	}
	return identities
}

// HasID reports whether the peer's is the one that a client has named in a request, where it has no escapes.
func (i Identity) HasID(id string) bool { return id != "" && i.ID == escapeID(id) }

// escapeID writes an identity as pluto's traffic status does: in the escapes of C, with as few octal digits as will do.
func escapeID(id string) string {
	const controls, letters = "\a\b\t\n\v\f\r", "abtnvfr"
	var text strings.Builder
	for i, b := range []byte(id) {
		beforeDigit := i+1 < len(id) && id[i+1] >= '0' && id[i+1] <= '9'
		switch at := strings.IndexByte(controls, b); {
		case b >= ' ' && b <= '~':
			text.WriteByte(b)
		case at >= 0:
			text.WriteString(`\` + letters[at:at+1])
		case beforeDigit:
			fmt.Fprintf(&text, `\%03o`, b)
		default:
			fmt.Fprintf(&text, `\%o`, b)
		}
	}
	return text.String()
}

// addPeerID finds "our id=ID" in a line of a connection's listing, and "their id=ID" unless peers with different identities may fit.
func (c *Connection) addPeerID(detail string) {
	_, own, _ := strings.Cut(detail, "; our id=")
	own, _, _ = strings.Cut(own, "; their idtype: ")
	c.OwnID = strings.Clone(own)
	_, id, _ := strings.Cut(detail, "; their id=")
	anyID := id == "(none)" || strings.HasPrefix(id, "%") || strings.Contains(id, "*")
	if !anyID && !c.Instance {
		c.PeerID = escapeID(id)
	}
}

// addCertificate finds "mycert=NICKNAME;", which Libreswan 4 has on a connection's second line, and 5 on one of its own.
func (c *Connection) addCertificate(detail string) {
	if _, nickname, found := strings.Cut(detail, "mycert="); found && !c.Instance {
		nickname, _, _ = strings.Cut(nickname, ";")
		c.Certificate = strings.Clone(nickname)
	}
}

var outdatedCertificate = regexp.MustCompile(`: (?:left|right) certificate '(.+)' is expired or not yet valid`)

// OutdatedCertificate gives the nickname of the certificate for whose dates pluto has refused to load a connection, or "".
func OutdatedCertificate(refusal string) string {
	if match := outdatedCertificate.FindStringSubmatch(refusal); match != nil {
		return match[1]
	}
	return ""
}
