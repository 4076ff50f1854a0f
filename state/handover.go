package state

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/kernel"
)

// This file carries tunnels from one definition of their connection to the next.

// CheckHandOver says why HandOver would lose the SAs of one of these connections, if it would.
func (k *Keeper) CheckHandOver(names map[string]bool) error {
	if len(names) == 0 {
		return nil
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	v, err := k.view()
	if err != nil {
		return fmt.Errorf("the SAs can't be read: %w", err)
	}
	for _, s := range v.Selectors {
		name := k.snap.Selectors[s.Key].Name
		if !names[name] {
			continue
		}
		t := v.TunnelAt(s)
		for _, sa := range slices.Concat(t.OutSAs, t.InSAs) {
			if sa.Unrestorable != nil {
				return fmt.Errorf("an SA of connection %q could not be put back: %w", name, sa.Unrestorable)
			}
		}
	}
	return nil
}

// HandOver gives the tunnels of these connections bridges, and keeps their SAs in the kernel while letGo has the running pluto forget them.
// From then on they are kept like those of a pluto that has died. After an error, only the end of this pluto makes sure of that.
func (k *Keeper) HandOver(names map[string]bool, letGo func() error) error {
	tagged, err := k.beginHandOver(names)
	if err == nil {
		var letGoErr error
		spareErr := k.config.Kernel.Spare(tagged.termsOf, func() { letGoErr = letGo() })
		err = errors.Join(letGoErr, spareErr)
	}
	return errors.Join(err, k.endHandOver(tagged))
}

// handedOver has the lifetimes that tag the SAs of the bridged tunnels.
type handedOver struct {
	byID   map[xfrm.SAID]xfrm.Lifetime
	byFlow map[kernel.Flow]xfrm.Lifetime
	// newer says for each SA how many newer ones its flow had at the start. Overtaken has the flows that have got another since.
	newer     map[xfrm.SAID]int
	overtaken map[kernel.Flow]bool
	// senders has the outbound bridges, by the SPIs that they send on.
	senders map[uint32][]xfrm.Policy
}

func (h handedOver) termsOf(sa xfrm.SA) (xfrm.Terms, bool) {
	lifetime, ok := h.lifetimeOf(sa)
	return xfrm.Terms{Lifetime: lifetime, Senders: h.senders[sa.SPI]}, ok
}

// lifetimeOf also covers an SA that pluto has added to such a tunnel since. The peer may have moved to that already, as when both ends
// are reloaded together. It notes such an SA, since the others of its flow are a generation older from then on.
func (h handedOver) lifetimeOf(sa xfrm.SA) (xfrm.Lifetime, bool) {
	flow := kernel.FlowOf(sa)
	lifetime, known := h.byID[sa.SAID]
	if !known {
		lifetime, ours := h.byFlow[flow]
		if ours {
			h.overtaken[flow] = true
		}
		return lifetime, ours
	}
	newer := h.newer[sa.SAID]
	if h.overtaken[flow] {
		newer++
	}
	lifetime.SoftUse = uint64(kernel.TagOf(lifetime).WithGeneration(newer))
	return lifetime, true
}

// beginHandOver puts the bridges, and has the kernel queue the outbound packets that come while their SA is away.
func (k *Keeper) beginHandOver(names map[string]bool) (handedOver, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.handingOver = true
	d, err := k.death()
	if err != nil {
		return handedOver{}, err
	}
	b := bridge.BuildFor(d, names)
	k.snap = b.Snap
	k.outdated++
	k.snap.Queueing = k.snap.Queueing || k.config.Kernel.DropsWithoutSA()
	k.save()

	// Pluto removes its policies itself. And the SAs get their tags only once it has let go: it would take their soft expiry for a reason to rekey.
	var bridging kernel.Plan
	tagged := handedOver{
		byID: map[xfrm.SAID]xfrm.Lifetime{}, byFlow: map[kernel.Flow]xfrm.Lifetime{},
		newer: map[xfrm.SAID]int{}, overtaken: map[kernel.Flow]bool{}, senders: map[uint32][]xfrm.Policy{},
	}
	for _, c := range slices.Concat(b.Plan...) {
		if limit, ok := c.(kernel.LimitSA); ok {
			flow := kernel.FlowOf(b.View.SAs[kernel.Unmarked(limit.SAID)])
			tagged.byID[limit.SAID], tagged.byFlow[flow] = limit.Lifetime, limit.Lifetime
			tagged.newer[limit.SAID] = max(0, slices.Index(kernel.IDs(b.View.Flows[flow]), limit.SAID))
		} else if !bridge.TouchesPlutosPolicy(c) {
			bridging.Add(c)
		}
		if bridge, ok := c.(kernel.Put); ok && bridge.User == kernel.BridgeUser && bridge.Dir == xfrm.Out {
			for _, template := range bridge.Templates {
				tagged.senders[template.SPI] = append(tagged.senders[template.SPI], bridge.Policy)
			}
		}
	}
	if err := bridging.Apply(k.config.Kernel); err != nil {
		return handedOver{}, err
	}
	if k.snap.Queueing {
		_ = k.config.Kernel.SetDropsWithoutSA(false) // where we may not, the packets of that moment are lost
	}
	return tagged, nil
}

// stopQueueing gives the namespace its own setting back, also after a supervisor that was killed in a handover.
func (k *Keeper) stopQueueing() {
	if k.snap.Queueing {
		_ = k.config.Kernel.SetDropsWithoutSA(true) // where we may not, we have not changed it either
		k.snap.Queueing = false
		k.save()
	}
}

// endHandOver tags the SAs that pluto has not deleted, as when it dies in the midst of that.
func (k *Keeper) endHandOver(tagged handedOver) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.handingOver = false
	k.stopQueueing()
	v, err := k.view()
	if err != nil {
		return err
	}
	var rest kernel.Plan
	for _, sa := range v.SAs {
		if lifetime, ours := tagged.lifetimeOf(sa); ours && kernel.TagOf(sa.Lifetime) == 0 {
			rest.Add(kernel.LimitSA{SAID: sa.SAID, Lifetime: lifetime})
		}
	}
	return k.finish(v, rest)
}

// Reassign is for the selectors and all that is kept of the connections whose definition has ended. What a successor has traffic of
// passes to that, and the rest goes at once.
func (k *Keeper) Reassign(ended func(name string) bool, successors bridge.Successors) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	// No connection has this name, so the successors keep what they have, even if it was theirs already.
	const nobody = "\x00"
	successorOf := func(name string, key xfrm.Key) string {
		if successor := successors.Of(name, key); successor != "" {
			return successor
		}
		return nobody
	}
	if len(k.snap.Kept) > 0 {
		v, err := k.view()
		if err != nil {
			return err
		}
		for id, record := range k.snap.Kept {
			if group := v.Kept[id]; group != nil && len(group.Selectors) > 0 && ended(record.Name) {
				record.Name = successorOf(record.Name, group.Selectors[0].Key)
			}
		}
	}
	for key, record := range k.snap.Selectors {
		if ended(record.Name) {
			record.Name = successorOf(record.Name, key)
			k.snap.Selectors[key] = record
		}
	}
	defer k.save()
	return k.release(func(name string) bool { return name == nobody }, false)
}

// Outdate has the old SAs of these connections end after the claim timeout at the latest. They were negotiated for another definition,
// and their peer may no longer be one that is let in.
func (k *Keeper) Outdate(edited func(name string) bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	changed := false
	for _, record := range k.snap.Kept {
		if edited(record.Name) {
			record.Progress.Contact = 0 // the new definition doesn't send it
			changed = record.EndBy(time.Now().Add(k.config.ClaimTimeout)) || changed
		}
	}
	if changed {
		k.save()
	}
}

// Prolong puts off the end that Outdate has set for the old SAs of these connections.
func (k *Keeper) Prolong(edited func(name string) bool, by time.Duration) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, record := range k.snap.Kept {
		if edited(record.Name) && !record.Ends.IsZero() {
			record.Ends = record.Ends.Add(by)
		}
	}
	k.save()
}

// NoteContact enters where INITIAL_CONTACT stands for all that is kept of these connections.
func (k *Keeper) NoteContact(names map[string]bool, stage kernel.Contact) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, record := range k.snap.Kept {
		if p := &record.Progress; names[record.Name] {
			p.Contact, p.Since = stage, time.Now()
		}
	}
	k.kept = slices.Clone(k.kept)
	for i, kept := range k.kept {
		if names[kept.Name] {
			k.kept[i].Contact = stage
		}
	}
}
