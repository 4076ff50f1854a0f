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

// trafficPattern is anchored at both ends, and the peer's text is the last of its kind in the line, so none of that can pass for a field.
var trafficPattern = regexp.MustCompile(
	`(?s)^#(\d+): ".*?"[^,]*(?:, username=(.*), type=[^']*|, type=[^']*, id='(.*)'(?:, lease=[^']*)?)$`)

// ParseIdentities reads the reply to TrafficStatus, by the serial number of each Child SA. Pluto leaves out the ID of a peer with a user name.
func ParseIdentities(reply Reply) map[int]Identity {
	identities := map[int]Identity{}
	for _, line := range reply.Lines() {
		if m := trafficPattern.FindStringSubmatch(line); m != nil {
			serial, _ := strconv.Atoi(m[1]) // it is all digits
			identities[serial] = Identity{ID: strings.Clone(m[3]), User: strings.Clone(m[2])}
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

// fixedID finds "their id=ID" in a line of a connection's listing. It is empty if peers with different identities may fit.
func fixedID(detail string) string {
	_, id, _ := strings.Cut(detail, "; their id=")
	if id == "(none)" || strings.HasPrefix(id, "%") || strings.Contains(id, "*") {
		return ""
	}
	return escapeID(id)
}
