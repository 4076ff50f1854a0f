package state

import (
	"errors"
	"time"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/guard"
	"pluto-supervisor/state/kernel"
)

// This file makes the kernel's guards those that package guard asks for. Nothing else puts or removes one.

const (
	// fenceGrace is how long a guard that another process has deleted stays away, if only a client's connection calls for it. That process
	// may be the client, taking the connection away policy by policy, and a poll fences it within that time.
	fenceGrace = time.Second
	// lossMemory is how long such a deletion counts as a sign of that.
	lossMemory = 10 * time.Second
)

// guards are ours in the kernel, as of the last dump and our own changes since.
type guards struct {
	inKernel guard.Set
	// inherited is set once those of an earlier supervisor are among them.
	inherited bool
	// lost has the time at which each was last found missing, by the key of its selector, unless a flush explains that.
	lost     map[xfrm.Key]time.Time
	lastLoss time.Time
	// flushed is set from the news of a flush until the next dump, which may be the first to show what that has taken.
	flushed bool
	// restUntil is before when a client's request doesn't wait for them.
	restUntil time.Time
}

func (g *guards) note(policies []xfrm.Policy) {
	there := guard.In(policies)
	for key := range g.inKernel {
		if p, stillThere := there[key]; stillThere {
			g.inKernel[key] = p
			continue
		}
		delete(g.inKernel, key)
		if !g.flushed {
			g.lastLoss = time.Now()
			g.lost[kernel.WithUser(key, 0)] = g.lastLoss
		}
	}
	g.flushed = false
}

func (g *guards) lostOfLate() map[xfrm.Key]bool {
	keys := map[xfrm.Key]bool{}
	for key, at := range g.lost {
		if time.Since(at) < lossMemory {
			keys[key] = true
		} else {
			delete(g.lost, key)
		}
	}
	return keys
}

// deletions plans those of guards.
func deletions(policies []xfrm.Policy) (p kernel.Plan) {
	for _, policy := range policies {
		p.Add(kernel.DeletePolicy{Key: policy.Key})
	}
	return p
}

// explainLosses is for a flush, which is no client's doing.
func (k *Keeper) explainLosses() {
	k.snap.ExplainLosses()
	clear(k.guards.lost)
	k.guards.lastLoss = time.Time{}
}

// inheritGuards takes on those that a supervisor finds at its start. It returns the selectors among them that the intent doesn't close.
// Beside another IKE daemon they may be another supervisor's, and only those that we would put ourselves become ours.
func (k *Keeper) inheritGuards(dump xfrm.Dump, adopt bool) (unexplained map[xfrm.Key]bool) {
	if k.guards.inherited {
		return nil
	}
	k.guards.inherited, unexplained = true, map[xfrm.Key]bool{}
	intent := k.intent()
	ours, explained := guard.For(intent), guard.For(guard.Intent{Connections: intent.Connections})
	for key, p := range guard.In(dump.Policies) {
		if _, isOurs := ours[key]; isOurs || adopt {
			k.guards.inKernel[key] = p
		}
		_, isExplained := explained[key]
		unexplained[kernel.WithUser(key, 0)] = !isExplained
	}
	return unexplained
}

func (k *Keeper) intent() guard.Intent {
	intent := guard.Intent{Found: k.guards.inKernel, Tunnels: make([]guard.Tunnel, 0, len(k.snap.Selectors))}
	if k.config.Intent != nil {
		intent.Connections = k.config.Intent()
	}
	for key, record := range k.snap.Selectors {
		if record.Guarded {
			_, routed := k.conns.RoutedAt(key)
			intent.Tunnels = append(intent.Tunnels, guard.Tunnel{Name: record.Name, Key: key, Carries: record.Carries, Routed: routed && !record.NoPolicy})
		}
	}
	return intent
}

// withGuards puts the guards that are missing, runs a change of the kernel, and then removes the guards that are not wanted.
// If any is still missing, all stay.
func (k *Keeper) withGuards(change func() error) error {
	g, intent := &k.guards, k.intent()
	wanted := guard.For(intent)
	due := wanted
	if time.Since(g.lastLoss) < fenceGrace {
		due = guard.For(intent.WithoutClients())
	}

	missing, unwanted := guard.Diff(g.inKernel, wanted)
	var puts kernel.Plan
	for _, p := range missing {
		if _, isDue := due[p.Key]; isDue {
			puts.Add(kernel.Put{Policy: p})
		}
	}
	refused, putErr := puts.Try(k.config.Kernel)
	for i, sequence := range puts {
		if p := sequence[0].(kernel.Put); refused[i] == nil {
			g.inKernel[p.Key] = p.Policy
		}
	}

	err := change()
	if putErr != nil || len(puts) < len(missing) {
		return errors.Join(putErr, err)
	}
	removals := deletions(unwanted)
	refused, removeErr := removals.Try(k.config.Kernel)
	for i, sequence := range removals {
		if refused[i] == nil {
			delete(g.inKernel, sequence[0].(kernel.DeletePolicy).Key)
		}
	}
	return errors.Join(err, removeErr)
}

// Guard makes the guards follow the intent. With hit, another process may have removed some.
// It reports whether it has done all, and should otherwise be called again in a while.
func (k *Keeper) Guard(hit bool) (done bool, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.guard(hit)
}

func (k *Keeper) guard(hit bool) (done bool, err error) {
	began := time.Now()
	if hit {
		k.takeNews()
		if _, err := k.read(); err != nil {
			return false, err
		}
	}
	inGrace := time.Since(k.guards.lastLoss) < fenceGrace
	err = k.withGuards(func() error { return nil })
	k.guards.restUntil = time.Now().Add(10 * time.Since(began))
	return err == nil && !inGrace, err
}

// GuardUnlessBusy is Guard for a client's request. A controller may delete ten thousand connections in a row,
// and each must not cost a pass over all the others. So most requests of such a burst leave the guards to the next Guard.
func (k *Keeper) GuardUnlessBusy() (done bool, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if time.Now().Before(k.guards.restUntil) {
		return false, nil
	}
	return k.guard(false)
}

// CloseAgain enters the selectors of those keys that were our guards' or bridges', after a flush has removed all of them, and closes them.
func (k *Keeper) CloseAgain(keys []xfrm.Key) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, key := range keys {
		if key.User == kernel.GuardUser || key.User == kernel.BridgeUser {
			record := k.snap.Selectors[kernel.WithUser(key, 0)]
			record.Guarded = true
			k.snap.Selectors[kernel.WithUser(key, 0)] = record
		}
	}
	_, err := k.guard(false)
	return err
}
