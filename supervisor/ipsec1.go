package supervisor

import (
	"fmt"
	"net"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/xfrm"
)

// A 4.x pluto that finds an ipsec1 which it didn't make, when it loads an ipsec-interface= connection, refuses all such
// connections for the rest of its life. Deleting the link would stop its traffic, so it has another name during each load.
// It must have its own again before the connection is routed or comes up.
const firstLink, hiddenLink = "ipsec1", "ipsec1-kept"

// findLeftoverLink comes before pluto's start. An earlier supervisor may have been killed with the link hidden.
func (l *life) findLeftoverLink() {
	l.renameLink(hiddenLink, firstLink)
	_, err := net.InterfaceByName(firstLink)
	l.leftoverLink = err == nil && l.build.Version.Before5()
}

func (l *life) hideLink() {
	if l.leftoverLink {
		l.renameLink(firstLink, hiddenLink)
	}
}

func (l *life) showLink() {
	if l.leftoverLink {
		l.renameLink(hiddenLink, firstLink)
	}
}

func (l *life) renameLink(from, to string) {
	if err := xfrm.RenameLink(from, to); err != nil {
		l.problem(health.ProblemPreflight, fmt.Errorf("ipsec-interface= connections won't load, because renaming the leftover link %s failed: %w: delete it and restart", from, err))
	}
}
