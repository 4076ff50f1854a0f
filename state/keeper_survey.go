package state

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/guard"
)

// ErrOutdated means that the kernel was changed under a survey, which should be tried again.
var ErrOutdated = errors.New("the survey was overtaken by events")

// A Lister gives pluto's account of itself. It is told whether a policy has turned up that only a fresh roster could explain.
type Lister func(unexplained bool) (*Roster, []whack.State, error)

// Survey reads the kernel, then asks pluto, and brings the snapshot and the guards up to date.
// Pluto may take long, so the keeper goes on tending meanwhile.
func (k *Keeper) Survey(list Lister, standing func(string) Standing) (Findings, error) {
	k.mu.Lock()
	earlierHints, outdated, losses := k.takeNews().hints, k.outdated, k.losses()
	dump, err := k.read()
	unexplained := slices.ContainsFunc(dump.Policies, k.isUnexplained)
	k.mu.Unlock()
	if err != nil {
		return Findings{}, err
	}
	roster, states, err := list(unexplained)
	if err != nil {
		return Findings{}, err
	}

	k.mu.Lock()
	defer k.mu.Unlock()
	k.roster, k.latest = roster, roster
	news := k.takeNews()
	if k.outdated != outdated || k.missedPolicy(dump) {
		return Findings{}, ErrOutdated
	}
	k.inferFlush(dump)
	k.lossesSeen = losses
	closed := sync.OnceValue(func() guard.Set { return guard.For(guard.Intent{Connections: k.intent().Connections}) })
	s := Judge(Poll{
		Look: k.lookAt(dump, news), states: states, standing: standing, claimTimeout: k.config.ClaimTimeout,
		isClosed: func(key xfrm.Key) bool { return closed()[withUser(key, guard.User)].Block },
	})
	k.snap = s.snap
	defer k.save()

	s.found.Policies = len(dump.Policies)
	k.sighted = map[sighting]bool{}
	for _, p := range dump.Policies {
		if concerns(roster, p) {
			k.sighted[sightingOf(p)] = true
		}
	}
	stillListed := map[uint32]bool{}
	for id := range s.snap.listed {
		if k.condemned[id.SPI] {
			stillListed[id.SPI] = true
		}
	}
	k.condemned = stillListed
	k.forgetHints(earlierHints, s.view)
	k.confirmDrift(&s.found)

	if err = k.withGuards(func() error { return s.plan.apply(k.config.Kernel) }); err != nil {
		k.snap.excuseAll() // a guard may be missing because we could not put it
		k.snap.noteOrphans(s.orphans)
	}
	if len(k.snap.kept) == 0 {
		return s.found, errors.Join(err, k.takeStock(s.view, false))
	}
	// Tend may have been at work since the dump; and it must see every movement of the counters itself.
	fresh, lookErr := k.view()
	if lookErr == nil {
		lookErr = k.summarise(fresh)
	}
	return s.found, errors.Join(err, lookErr)
}

// isUnexplained reports whether a trap or shunt may be one that pluto has installed by itself since it last listed its connections.
func (k *Keeper) isUnexplained(p xfrm.Policy) bool {
	if !concerns(k.latest, p) || k.sighted[sightingOf(p)] {
		return false
	}
	_, recorded := k.snap.sites[p.Key]
	c, routed := k.latest.routedAt(p.Key)
	return !recorded || !routed || c.Opportunistic
}

// missedPolicy reports whether a policy of pluto's that the dump lacks is there after all. A long dump comes in parts, and
// skips a policy that is replaced between two of them, as in a rekey. Taken for deleted, that would fence its connection.
func (k *Keeper) missedPolicy(dump xfrm.Dump) bool {
	there := make(map[xfrm.Key]bool, len(k.snap.sites))
	for _, p := range dump.Policies {
		if p.Dir == xfrm.Out {
			there[p.Key] = true
		}
	}
	var missing []xfrm.Key
	for key, record := range k.snap.sites {
		if !record.vacant && !there[key] {
			missing = append(missing, key)
		}
	}
	if missing == nil {
		return false
	}
	again, err := k.view()
	return err != nil || slices.ContainsFunc(missing, func(key xfrm.Key) bool { return again.site(key).live != nil })
}

// confirmDrift keeps only what the last survey found too. An SA that came or went between dump and listing looks like drift once.
func (k *Keeper) confirmDrift(found *Findings) {
	suspected := map[Drift]bool{}
	found.Drift = slices.DeleteFunc(found.Drift, func(d Drift) bool {
		suspected[d] = true
		return !k.drift[d]
	})
	k.drift, found.Unsure = suspected, found.Narrowed || len(suspected) > len(found.Drift)
}

// forgetHints drops those of the hints, which are older than the view, whose SAs have gone.
func (k *Keeper) forgetHints(hints map[uint32]whack.Established, v *view) {
	for id := range v.sas {
		delete(hints, id.SPI)
	}
	k.news.Lock()
	defer k.news.Unlock()
	maps.DeleteFunc(k.news.hints, func(spi uint32, _ whack.Established) bool { return hints[spi].Out == spi })
}
