package supervisor

import (
	"context"
	"errors"
	"fmt"
	"net"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

const (
	firstLink, hiddenLink = "ipsec1", "ipsec1-kept"

	// The decoy's addresses are nobody's, so it is never oriented and touches nothing.
	decoyName    = "pluto-supervisor"
	decoySection = "conn " + decoyName + "\n\tleft=192.0.0.170\n\tright=192.0.0.171\n\tauthby=secret\n\tipsec-interface=1\n"
)

// hideLink gets 4.x past a leftover ipsec1: on finding that, it refuses every ipsec-interface= connection for the rest
// of its life. It looks once, at the first such add. So the link has another name until show has made such an add,
// which is recorded beforehand so as to come before any tunnel needs the link.
func (l *life) hideLink() (show func(context.Context)) {
	if l.build.version.Before5() {
		if _, err := xfrm.RenameLink(firstLink, hiddenLink); err != nil {
			l.problem(health.ProblemPreflight, fmt.Errorf("this pluto won't load ipsec-interface= connections while %s exists, and renaming it failed: %w: delete it and restart", firstLink, err))
		}
	}
	// An earlier supervisor may have been killed in between.
	if _, err := net.InterfaceByName(hiddenLink); err != nil {
		return func(context.Context) {}
	}
	l.builds.Lock()
	decoy, err := l.recorder().Section(l.ctx, decoyName, decoySection)
	l.builds.Unlock()
	return func(ctx context.Context) {
		// If pluto has died, the next one starts over.
		if err == nil {
			_, _ = l.client.Do(ctx, whack.Request{Ops: whack.Add, Name: decoyName, Bytes: decoy})
		}
		if _, renameErr := xfrm.RenameLink(hiddenLink, firstLink); err != nil || renameErr != nil {
			l.problem(health.ProblemPreflight, fmt.Errorf("getting pluto past the leftover link %s: %w", firstLink, errors.Join(err, renameErr)))
		}
		_, _ = l.client.Ask(ctx, whack.Delete, decoyName)
	}
}
