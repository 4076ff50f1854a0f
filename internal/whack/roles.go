package whack

import (
	"regexp"
	"strings"
)

// Roles puts into the log of Libreswan 4.6 what later ones say themselves: whether pluto was the initiator of an SA that is established.
// Only a responder chooses from the other side's proposals, and it logs that first. Its zero value is for a new pluto.
type Roles struct {
	// responding has the serial numbers of the latest states that have done so, each at the index of its low bits.
	responding [1 << 14]uint32
}

var rolelessPattern = regexp.MustCompile(`^(?:(proposal) |established Child SA |established IKE SA; )`)

// Complete returns the next line of the log, with the role if it lacks one.
func (r *Roles) Complete(line string) string {
	if !strings.Contains(line, ": established ") && !strings.Contains(line, " chosen from remote proposals ") {
		return line
	}
	about, message := splitSubject(line)
	m := rolelessPattern.FindStringSubmatch(message)
	if m == nil || about.serial == 0 {
		return line
	}
	serial, prefix := uint32(about.serial), strings.TrimSuffix(line, message)
	slot := &r.responding[serial%uint32(len(r.responding))]
	switch {
	case m[1] != "":
		*slot = serial
		return line
	case *slot == serial:
		return prefix + "responder " + line[len(prefix):]
	default:
		return prefix + "initiator " + line[len(prefix):]
	}
}
