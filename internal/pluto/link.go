package pluto

import (
	"fmt"
	"net"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/xfrm"
)

// A 4.x pluto that finds an ipsec1 which it didn't make, when it loads an ipsec-interface= connection, refuses all such
// connections for the rest of its life. Deleting the link would stop its traffic, so it has another name during each load.
// It must have its own again before the connection is routed or comes up.
const firstLink, hiddenLink = "ipsec1", "ipsec1-kept"

// A leftoverLink is that link, as far as one pluto is concerned.
type leftoverLink struct {
	mustHide bool
	problem  func(status.ProblemCode, error)
}

// findLeftoverLink comes before pluto's start. An earlier supervisor may have been killed with the link hidden.
func findLeftoverLink(quirks libreswan.Quirks, problem func(status.ProblemCode, error)) leftoverLink {
	l := leftoverLink{problem: problem}
	l.rename(hiddenLink, firstLink)
	_, err := net.InterfaceByName(firstLink)
	l.mustHide = err == nil && quirks.RefusesLeftoverLink
	return l
}

func (l leftoverLink) hide() {
	if l.mustHide {
		l.rename(firstLink, hiddenLink)
	}
}

func (l leftoverLink) show() {
	if l.mustHide {
		l.rename(hiddenLink, firstLink)
	}
}

func (l leftoverLink) rename(from, to string) {
	if err := xfrm.RenameLink(from, to); err != nil {
		l.problem(status.ProblemPreflight, fmt.Errorf("ipsec-interface= connections may not work, because renaming the leftover link %s failed: %w: delete it and restart", from, err))
	}
}
