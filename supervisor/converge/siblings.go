package converge

import (
	"net/netip"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

// When an IKE SA ends, Libreswan 4 revives the connection that owned it. It forgets the other connections whose Child SAs,
// or requests for one, were under that IKE SA. This file initiates those again.

const (
	// forgottenVariant is that of the initiate for a connection that pluto seems to have forgotten without our seeing how.
	forgottenVariant = 1
	// orphanVariant is that of the down for a Child SA without its IKE SA.
	orphanVariant = 2
	// forgottenAfter is longer than pluto ever waits before it revives a connection.
	forgottenAfter = 6 * time.Minute
)

// droppedSiblings finds the connections that have lost their Child SA, or their request for one, and that pluto won't revive.
// 4.x lists no parent for a request, so any IKE SA with that peer counts. A request that the peer refused leaves its IKE SA standing.
func droppedSiblings(roster *state.Roster, before, after []whack.State) map[string]bool {
	lasting, tended := map[int]bool{}, map[string]bool{}
	for _, s := range after {
		lasting[s.Serial] = true
		tended[s.Name] = tended[s.Name] || !s.IsIKE()
	}
	lostPeers := map[netip.Addr]bool{}
	for _, s := range before {
		if c, _ := roster.Get(s.Name); s.IsIKE() && !lasting[s.Serial] {
			lostPeers[c.Remote.Host], tended[s.Name] = true, true
		}
	}
	dropped := map[string]bool{}
	for _, s := range before {
		c, loaded := roster.Get(s.Name)
		lost := len(s.SAs) > 0 || s.AskingForChild() && lostPeers[c.Remote.Host]
		if lost && loaded && !tended[s.Name] && !c.Template() {
			dropped[s.Name] = true
		}
	}
	return dropped
}

// planOrphan is for a Child SA that pluto goes on listing after it has deleted its IKE SA, with which the peer has deleted it too.
// Pluto takes the connection for up, so that must end before an initiate does anything.
func (r *round) planOrphan(s subject) {
	if !r.options.Quirks.DropsSiblings || !s.conn.Up || s.conn.Template() {
		return
	}
	orphaned := false
	for _, child := range r.states[s.entry.Name] {
		if child.IsIKE() {
			continue
		}
		// In IKEv1 a Child SA may outlive its IKE SA.
		if !child.IsIKEv2Child() || child.Parent == 0 || r.serials[child.Parent] {
			return
		}
		orphaned = true
	}
	if orphaned {
		key := step{op: health.ActionDown, variant: orphanVariant}
		why := cause{"pluto has deleted its IKE SA along with another connection", true}
		r.take(s, key, s.ladder.begin(key, why, r.now), Action{restarts: true})
	}
}

// isForgotten reports whether pluto means to keep a connection up, and shows no sign of trying.
func (r *round) isForgotten(s subject) bool {
	return r.options.Quirks.DropsSiblings && s.conn.Up && !s.conn.GivesUp && !s.conn.Template() && len(r.states[s.entry.Name]) == 0
}

func (r *round) beginForDropped(s subject) {
	key := initiateStep(s.conn, netip.Addr{})
	open := s.ladder.opened(key)
	// The roster may be from before our own initiate, which is what made pluto want the connection up.
	if r.dropped[s.entry.Name] && (s.conn.Up || open != nil && open.done) {
		why := cause{"pluto has dropped it along with another connection's IKE SA", true}
		if open != nil {
			why.repair = open.repair
			delete(s.ladder.attempts, key)
		}
		s.ladder.begin(key, why, r.now)
	}
	if r.isForgotten(s) {
		key.variant = forgottenVariant
		s.ladder.begin(key, cause{"it is meant to be up, and pluto has stopped trying", true}, r.now.Add(forgottenAfter))
	}
}
