package supervisor

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
)

const (
	// declarerFirst is how long a client that has just declared an inherited tunnel gets to initiate it itself.
	declarerFirst = 2 * time.Second
	// suspicion is how long after an initiate the end of pluto may be its doing.
	suspicion = 5 * time.Second
)

// A debt is a connection that was up, or was asked to be, and that this pluto has yet to bring up.
// We have to initiate it: a bridge hides the trap, and a peer that still sees ESP has no reason to.
type debt struct {
	// due is zero when there is nothing more to try.
	due   time.Time
	tries int
	tried time.Time
}

func peering(c whack.Connection, peer netip.Addr) state.Peering {
	if !c.Template() {
		peer = c.Remote.Host
	}
	return state.Peering{Name: c.Name, Local: c.Local.Host, Peer: peer}
}

// owe enters the ledger's debts.
func (l *life) owe(now time.Time) {
	for _, e := range l.ledger.Entries() {
		c, loaded := l.roster.Get(e.Name)
		peers := e.Peers
		if len(peers) == 0 && (e.Up == state.Yes || l.held.has(e.Name)) && !c.Template() {
			peers = []netip.Addr{c.Remote.Host}
		}
		for _, peer := range peers {
			if loaded && !c.Shunt && !c.Leases && !e.Idle() {
				l.debts[peering(c, peer)] = &debt{due: now.Add(state.Stagger(e.Role, c.Local.Host, peer))}
			}
		}
	}
}

// reckon enters the debts of kept tunnels, and strikes off those that are paid or void.
func (l *life) reckon(now time.Time, found state.Findings) {
	kept := map[state.Peering]bool{}
	for _, k := range l.keeper.Kept() {
		c, loaded := l.roster.Get(k.Name)
		if !loaded || c.Leases || !k.Claimed || k.Draining || c.Template() && !k.Peer.IsValid() {
			continue
		}
		p := peering(c, k.Peer)
		if kept[p] = true; l.debts[p] == nil {
			l.debts[p] = &debt{due: now.Add(declarerFirst + state.Stagger("", p.Local, p.Peer))}
		}
	}
	for p, d := range l.debts {
		c, _ := l.roster.Get(p.Name)
		o := found.Connections[p.Name]
		paid := o != nil && slices.ContainsFunc(o.Peers, func(up state.Peering) bool { return !c.Template() || up.Peer == p.Peer })
		switch {
		case paid, !l.stillWanted(p.Name), c.Template() && d.tries > 0 && !kept[p] && now.After(d.due):
			delete(l.debts, p)
		case d.tries > 0 && !kept[p] && !c.Template():
			d.due = time.Time{} // pluto has been told, and its own rules take it from here
		}
	}
}

func (l *life) stillWanted(name string) bool {
	e, ok := l.ledger.Get(name)
	return ok && !e.Idle() && l.ledger.Standing(name) == state.Declared && l.roster.Loaded(name)
}

// owed returns the names of the connections with debts, and when the next one is due.
func (l *life) owed() (names map[string]bool, next time.Time) {
	names = map[string]bool{}
	for p, d := range l.debts {
		names[p.Name], next = true, sooner(next, d.due)
	}
	return names, next
}

// collect initiates what is due and not already under way, by the states as they were listed at that time.
// It has the gate's turn, so it stops after a round's time, and then reports that there is more.
// One peer's connections go back to back, since INITIAL_CONTACT costs the siblings.
func (l *life) collect(ctx context.Context, states []whack.State, listed time.Time) (more bool) {
	const round = 250 * time.Millisecond
	bridged := l.bridged()
	// The states are newer than the kernel dump, so they can have a tunnel that has yet to pay its debt.
	busy, justUp := map[string]bool{}, map[state.Peering]bool{}
	for _, s := range states {
		if busy[s.Name] = busy[s.Name] || !s.Settled(); len(s.SAs) > 0 {
			c, _ := l.roster.Get(s.Name)
			justUp[peering(c, s.SAs[0].Dst)] = true
		}
	}
	// While one of them may be what kills pluto, they go one by one, and the innocent first.
	strikes := map[string]int{}
	for p := range l.debts {
		if e, _ := l.ledger.Get(p.Name); e.Strikes > 0 {
			strikes[p.Name] = e.Strikes
		}
	}
	order := slices.SortedFunc(maps.Keys(l.debts), func(a, b state.Peering) int {
		return cmp.Or(cmp.Compare(strikes[a.Name], strikes[b.Name]), a.Peer.Compare(b.Peer), cmp.Compare(a.Name, b.Name))
	})
	began := time.Now()
	for _, p := range order {
		d := l.debts[p]
		// States from before the last try don't show how that went.
		if d.due.IsZero() || time.Now().Before(d.due) || d.tried.After(listed) {
			continue
		}
		if busy[p.Name] || justUp[p] || !l.stillWanted(p.Name) || l.ledger.Globals().Deaf || strikes[p.Name] > 0 && len(l.lastInitiated()) > 0 {
			d.due = time.Now().Add(time.Second << min(d.tries, 5))
			continue
		}
		if time.Since(began) > round {
			return true
		}
		d.tried = time.Now()
		d.due = d.tried.Add(min(5*time.Second<<min(d.tries, 10), 5*time.Minute))
		d.tries++
		host := ""
		if c, _ := l.roster.Get(p.Name); c.Template() {
			host = p.Peer.String()
		}
		l.pacer.begin()
		if _, err := l.client.Submit(ctx, l.client.Protocol.Request(whack.Initiate, p.Name, host)); err != nil {
			return false
		}
		if !bridged[p.Name] {
			sleep(ctx, leastPace)
		} else if !l.pacer.await(ctx, p.Peer) {
			return false
		}
	}
	return false
}

// lastInitiated names the connections that we initiated just before pluto last spoke, and that are not up yet.
func (l *life) lastInitiated() []string {
	var names []string
	for p, d := range l.debts {
		if d.tries > 0 && l.client.Heard().Sub(d.tried) < suspicion && !slices.Contains(names, p.Name) {
			names = append(names, p.Name)
		}
	}
	return names
}
