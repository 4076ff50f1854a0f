package state

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/guard"
	"pluto-supervisor/state/kernel"
	"pluto-supervisor/state/natt"
)

// This file carries the kernel from one pluto to the next, or to none.

// death reads the kernel, for when pluto has gone.
func (k *Keeper) death() (bridge.Death, error) {
	dump, err := k.read()
	if err != nil {
		return bridge.Death{}, err
	}
	news := k.takeNews() // after the dump, or a flush between the two would pass for a client's deletes
	k.inferFlush(dump)
	d := bridge.Death{Look: k.lookAt(dump, news), Latest: k.latest, Observed: k.observed, Adopt: !k.config.OtherIKE()}
	d.Unexplained = k.inheritGuards(dump, d.Adopt)
	return d, nil
}

// Bridge makes a dead pluto's tunnels safe from the next one, and returns the connections that it finds fenced.
func (k *Keeper) Bridge() (fenced []string, err error) {
	// What the next pluto finds untagged counts as foreign from then on, so a kernel that can't be read is worth waiting for.
	const tries, pause = 10, 500 * time.Millisecond
	for try := 1; ; try++ {
		fenced, err = k.tryBridge(try == tries)
		if !errors.Is(err, errUnread) {
			return fenced, err
		}
		time.Sleep(pause)
	}
}

var errUnread = errors.New("the kernel can't be read")

func (k *Keeper) tryBridge(last bool) (fenced []string, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	done, _ := k.config.Kernel.TakeTurn() // the next pluto can't wait longer than that
	defer done()
	k.stopQueueing()
	var b bridge.Bridging
	d, err := k.death()
	switch {
	case err == nil:
		b = bridge.Build(d)
		k.snap = b.Snap
	case last:
		k.snap.KeepUnseen()
	default:
		return nil, errUnread
	}
	k.outdated++
	k.conns, k.latest, k.drift, k.observed = nil, nil, nil, nil
	clear(k.closing)
	// Nobody can declare a connection while there is no pluto, so the claim timeout begins again with the next.
	for _, record := range k.snap.Kept {
		record.Waiting = time.Time{}
	}
	k.news.Lock()
	k.news.Logged = bridge.Logged{Hints: map[uint32]whack.Established{}}
	k.news.Unlock()
	k.save() // first: only the file can tell a adopted tunnel's SAs from those that replace them
	var after *kernel.View
	if err == nil {
		k.noteCounters(b.View)
		after = b.View.After(b.Plan, k.snap)
		err = k.withGuards(func() error {
			// A keepalive needs only the SA, and costs a tenth of what its bridge does. Each second that it waits, more peers ask.
			k.keepAlive(after.Kept)
			refused, err := b.Plan.Try(k.config.Kernel)
			if err != nil {
				k.snap = b.After(refused)
			}
			return err
		})
	}
	if err != nil {
		k.snap.ExplainLosses() // a guard may be missing because we could not put it
		k.save()
		return b.Fenced, fmt.Errorf("the kernel has refused a part of the bridging, which is tried again: %w", err)
	}
	return b.Fenced, k.summarise(after)
}

// UntilDistinct is how long the next pluto must wait. Only its age tells a policy without a tag from one that replaces it,
// and the kernel counts that in whole seconds.
func (k *Keeper) UntilDistinct() (wait time.Duration) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, record := range k.snap.Kept {
		for _, p := range record.Adopted.Policies {
			wait = max(wait, time.Until(time.Unix(int64(p.Added)+1, 0)))
		}
	}
	return min(wait, time.Second) // the clock may have been set back
}

// Busy reports whether Retire has anything to look after.
func (k *Keeper) Busy() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return len(k.snap.Kept) > 0
}

// Retire retires what has been replaced. It returns the tunnels whose replacement the peer ignores.
func (k *Keeper) Retire() (retry []bridge.Peering, changed bool, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.snap.Kept) == 0 || k.handingOver {
		return nil, false, nil
	}
	news, unfinishedErr := k.takeNews(), k.finishBridging()
	dump, err := k.read()
	if err != nil {
		return nil, false, err
	}
	retired, retry := bridge.Retire(k.lookAt(dump, news))
	k.snap = retired.Snap
	before := len(k.kept)
	err = errors.Join(unfinishedErr, k.finish(retired.View, retired.Plan))
	if len(k.snap.Kept) > 0 {
		k.keepAlive(k.groups)
	}
	return retry, len(retired.Plan) > 0 || len(k.kept) != before || retired.HasNews, err
}

// keepAlive serves the bridges that are left after a look. A keepalive for an SA that has just been deleted would have the kernel
// ask pluto for another. What it sends must not pass for their traffic at the next look.
func (k *Keeper) keepAlive(kept map[kernel.Tag]*kernel.Kept) {
	for _, t := range k.config.Keepalives.Serve(natt.BridgesIn(kept), time.Now()) {
		for _, sa := range kernel.Carriers(t.SAs) {
			if slices.ContainsFunc(t.Policy.Templates, func(pinned xfrm.Template) bool { return pinned.SPI == sa.SPI }) {
				k.packets[sa.SAID]++
				k.keepaliveBytes[sa.SPI] += t.Policy.KeepaliveSize()
			}
		}
	}
}

// noteQuestions adds to a new summary which of its peers have asked for an answer.
func (k *Keeper) noteQuestions() {
	bridged := map[netip.Addr]bool{}
	for _, kept := range k.kept {
		if kept.Bridged {
			bridged[kept.Peer] = true
		}
	}
	k.config.Questions.Hear(bridged, time.Now())
	for i := range k.kept {
		k.kept[i].Asked = k.config.Questions.First(k.kept[i].Peer)
	}
}

// finishBridging repeats what the kernel has refused.
func (k *Keeper) finishBridging() error {
	var errs []error
	for _, record := range k.snap.Kept {
		refused, err := kernel.Plan{record.Unfinished}.Try(k.config.Kernel)
		record.Unfinished, errs = refused[0], append(errs, err)
	}
	return errors.Join(errs...)
}

// Limit is for a pluto that has no successor. Its SAs get their time limit; its policies and the guards stay, so it fails closed.
func (k *Keeper) Limit() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	d, err := k.death()
	if err != nil {
		return err
	}
	limited := bridge.Limit(d)
	k.snap = limited.Snap
	k.save()
	return k.withGuards(func() error { return limited.Plan.Apply(k.config.Kernel) })
}

// An Ending says how far a teardown goes.
type Ending int

// The endings. DryRun only says what Open would remove.
const (
	Open Ending = iota
	StayClosed
	DryRun
)

// Teardown removes all that a stopped pluto and we have left in the kernel, and says what that was. The guards go last, if they go.
func (k *Keeper) Teardown(ending Ending) ([]string, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if ending != DryRun {
		k.stopQueueing()
	}
	d, err := k.death()
	if err != nil {
		return nil, err
	}
	p := bridge.Clear(d)
	if ending != StayClosed {
		_, all := guard.Diff(k.guards.inKernel, nil)
		p = append(p, deletions(all)...)
	}

	var removed []string
	for _, c := range slices.Concat(p...) {
		removed = append(removed, c.String())
	}
	slices.Sort(removed)
	if removed = slices.Compact(removed); ending == DryRun {
		return removed, nil
	}
	k.snap, k.kept = kernel.NewSnapshot(), nil
	if k.config.Dir != "" {
		_ = os.Remove(k.path()) // it says nothing that the kernel doesn't contradict
	}
	return removed, p.Apply(k.config.Kernel)
}
