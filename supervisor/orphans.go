package supervisor

import (
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// orphans finds the connections whose request for a Child SA has ended together with another connection's IKE SA.
// When an IKE SA times out, Libreswan 4 revives its owner and what was established under it, and drops such requests.
// It lists no parent for them, so any IKE SA with that peer counts. A request that the peer refused leaves its IKE SA standing.
func orphans(roster *state.Roster, before, after []whack.State) (found []whack.Connection) {
	if !slices.ContainsFunc(before, whack.State.AskingForChild) {
		return nil
	}
	lasting, tended := map[int]bool{}, map[string]bool{}
	for _, s := range after {
		lasting[s.Serial], tended[s.Name] = true, true
	}
	lost := map[netip.Addr]bool{}
	for _, s := range before {
		if c, _ := roster.Get(s.Name); s.Settled() && len(s.SAs) == 0 && !lasting[s.Serial] {
			lost[c.Remote.Host], tended[s.Name] = true, true
		}
	}
	for _, s := range before {
		if c, loaded := roster.Get(s.Name); loaded && s.AskingForChild() && !tended[s.Name] && !c.Template() && lost[c.Remote.Host] {
			found, tended[s.Name] = append(found, c), true
		}
	}
	return found
}

// adopt enters a debt for each orphan that is meant to be up.
func (l *life) adopt(before, after []whack.State) {
	if !l.build.Version.Before5() {
		return
	}
	for _, c := range orphans(l.roster, before, after) {
		p := peering(c, c.Remote.Host)
		if d := l.debts[p]; (d == nil && c.Up || d != nil && d.due.IsZero()) && l.stillWanted(c.Name) {
			l.Log.Warn("pluto dropped an initiate along with an IKE SA; initiating again", "connection", c.Name)
			l.debts[p] = &debt{due: time.Now()}
		}
	}
}
