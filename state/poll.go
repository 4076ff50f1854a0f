package state

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/guard"
	"pluto-supervisor/state/kernel"
)

// ErrOutdated means that the kernel was changed under a poll, which should be tried again.
var ErrOutdated = errors.New("the poll was overtaken by events")

// A Lister gives pluto's account of itself. It is told whether a policy has turned up that only a fresh list of connections could explain.
type Lister func(unexplained bool) (*whack.Loaded, []whack.State, error)

// Poll reads the kernel, then asks pluto, and brings the snapshot and the guards up to date.
// Pluto may take long, so the keeper goes on retiring meanwhile.
func (k *Keeper) Poll(list Lister, asked func(string) bridge.Intent) (bridge.Findings, error) {
	k.mu.Lock()
	earlierHints, losses := k.takeNews().Hints, k.losses()
	dump, err := k.read()
	looks, outdated := k.looks, k.outdated
	unexplained := slices.ContainsFunc(dump.Policies, k.isUnexplained)
	k.mu.Unlock()
	if err != nil {
		return bridge.Findings{}, err
	}
	conns, states, err := list(unexplained)
	if err != nil {
		return bridge.Findings{}, err
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	k.conns, k.latest = conns, conns
	news := k.takeNews()
	if k.outdated != outdated || k.missedPolicy(dump) {
		return bridge.Findings{}, ErrOutdated
	}
	k.inferFlush(dump)
	retireHasLooked := k.looks != looks
	k.lossesSeen = losses
	closed := sync.OnceValue(func() guard.Set { return guard.For(guard.Intent{Connections: k.intent().Connections}) })
	s := bridge.Judge(bridge.Poll{
		Look: k.lookAt(dump, news), States: states, IntentOf: asked, ClaimTimeout: k.config.ClaimTimeout,
		IsClosed: func(key xfrm.Key) bool { return closed()[kernel.WithUser(key, guard.User)].Block },
	})
	k.snap = s.Snap
	// A loss that has fenced one connection, or is being repaired, says nothing of the next that a client declares there.
	maps.DeleteFunc(k.guards.lost, func(key xfrm.Key, _ time.Time) bool {
		record := k.snap.Selectors[key]
		return record.LossExplained || len(s.Found.Fenced) > 0 && record.Name == ""
	})
	defer k.save()

	s.Found.Policies = len(dump.Policies)
	k.observed = map[bridge.ObservedPolicy]bool{}
	for _, p := range dump.Policies {
		if bridge.Concerns(conns, p) {
			k.observed[bridge.Observe(p)] = true
		}
	}
	stillListed := map[uint32]bool{}
	for id := range s.Snap.Listed {
		if k.closing[id.SPI] {
			stillListed[id.SPI] = true
		}
	}
	k.closing = stillListed
	k.forgetHints(earlierHints, s.View)
	k.confirmDrift(&s.Found)

	if err = k.withGuards(func() error { return s.Plan.Apply(k.config.Kernel) }); err != nil {
		k.snap.ExplainLosses() // a guard may be missing because we could not put it
		k.snap.NoteOrphans(s.Orphans)
	}
	// While there is anything to retire, Retire must see every movement of the counters itself.
	if len(k.snap.Kept) == 0 {
		k.noteCounters(s.View)
	} else if retireHasLooked {
		return s.Found, errors.Join(err, k.lookAgain())
	}
	return s.Found, k.takeStock(s.View, s.Plan, err)
}

// isUnexplained reports whether a trap or shunt may be one that pluto has installed by itself since it last listed its connections.
func (k *Keeper) isUnexplained(p xfrm.Policy) bool {
	if !bridge.Concerns(k.latest, p) || k.observed[bridge.Observe(p)] {
		return false
	}
	_, recorded := k.snap.Selectors[p.Key]
	c, routed := k.latest.RoutedAt(p.Key)
	return !recorded || !routed || c.Opportunistic
}

// missedPolicy reports whether a policy of pluto's that the dump lacks is there after all. A long dump comes in parts, and
// skips a policy that is replaced between two of them, as in a rekey. Taken for deleted, that would fence its connection.
func (k *Keeper) missedPolicy(dump xfrm.Dump) bool {
	there := make(map[xfrm.Key]bool, len(k.snap.Selectors))
	for _, p := range dump.Policies {
		if p.Dir == xfrm.Out {
			there[p.Key] = true
		}
	}
	var missing []xfrm.Key
	for key, record := range k.snap.Selectors {
		if !record.NoPolicy && !there[key] {
			missing = append(missing, key)
		}
	}
	if missing == nil {
		return false
	}
	again, err := k.view()
	return err != nil || slices.ContainsFunc(missing, func(key xfrm.Key) bool { return again.Selector(key).Live != nil })
}

// confirmDrift keeps only what the last poll found too. An SA that came or went between dump and listing looks like drift once.
func (k *Keeper) confirmDrift(found *bridge.Findings) {
	suspected := map[bridge.Drift]bool{}
	found.Drift = slices.DeleteFunc(found.Drift, func(d bridge.Drift) bool {
		suspected[d] = true
		return !k.drift[d]
	})
	k.drift, found.Unsure = suspected, found.Narrowed || len(suspected) > len(found.Drift)
}

// forgetHints drops those of the hints, which are older than the view, whose SAs have gone.
func (k *Keeper) forgetHints(hints map[uint32]whack.Established, v *kernel.View) {
	for id := range v.SAs {
		delete(hints, id.SPI)
	}
	k.news.Lock()
	defer k.news.Unlock()
	maps.DeleteFunc(k.news.Hints, func(spi uint32, _ whack.Established) bool { return hints[spi].Out == spi })
}
