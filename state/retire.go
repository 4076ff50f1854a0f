package state

import (
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/xfrm"
)

const (
	// idleAfter is how long an old inbound SA must have been silent before it goes.
	idleAfter = time.Second
	// quietAfter is how long both the old and the new SAs may be silent before we take the new ones on trust.
	quietAfter = 2 * time.Second
	// retryAfter is how long the peer may ignore the new SAs before we negotiate again.
	// It doubles each time, since that also interrupts the peer's other tunnels.
	retryAfter = 5 * time.Second
	// quietEnough is how long a bridged tunnel must have been seen without a packet to need no turn of its own.
	quietEnough = 2 * time.Second
)

// progress is what we have seen of a kept tunnel's handover.
type progress struct {
	// received is when an old inbound SA last carried a packet, or when the outbound side was retired if that is later.
	received time.Time
	// used is when any of the old SAs last did, and quietFor how long they had been without one at the last look.
	used     time.Time
	quietFor time.Duration
	// successor is the new outbound SA, and since is when it appeared or was last given up on.
	successor xfrm.SAID
	since     time.Time
	retries   int
}

// Retire decides, by packets and not by pluto's word, when what was kept has no more use.
// It also returns the tunnels whose replacement the peer ignores.
func Retire(look Look) (_ Result, ignored []Peering) {
	r := retirer{Look: look, Result: look.begin()}
	r.shared = r.view.sharedPeers()
	for id, record := range r.snap.kept {
		if group := r.view.kept[id]; group != nil && record.unfinished == nil {
			r.tunnel(group, record)
		}
	}
	return r.Result, r.retry
}

type retirer struct {
	Look
	Result
	shared map[netip.Addr]bool
	retry  []Peering
}

func (r *retirer) tunnel(k *kept, record *keptRecord) {
	if record.discarded {
		r.plan.add(record.discard(k)...)
		return
	}
	if outdated := !record.ends.IsZero() && !r.now.Before(record.ends); outdated && len(k.outSAs)+len(k.inSAs) > 0 {
		r.plan.add(k.dismantle()...)
		return
	}
	p := &record.progress
	if p.received.IsZero() || slices.ContainsFunc(k.inSAs, r.moved) {
		p.received = r.now
	}
	if p.used.IsZero() || p.received.Equal(r.now) || slices.ContainsFunc(k.outSAs, r.moved) {
		p.used = r.now
	}
	p.quietFor = r.now.Sub(p.used)
	if !k.bridged() {
		r.drain(k, p)
		return
	}
	if len(k.outSAs) == 0 {
		r.plan.add(k.dismantle()...)
		return
	}
	local, peer := k.hosts()
	exclusive := slices.ContainsFunc(k.inBridges, func(in *xfrm.Policy) bool { return len(in.Templates) > 0 && in.Templates[0].Reqid != 0 })
	var retired []change
	remaining := 0
	for _, s := range k.sites {
		if s.bridge == nil {
			continue
		}
		r.keepAhead(k, s) // the inbound bridges need that even if the outbound one goes now
		t := r.view.tunnelAt(s)
		if wider := r.view.byKey[record.wider[s.key]]; !t.whole && wider != nil {
			t = r.view.tunnelAt(wider)
		}
		if t.whole && len(t.inSAs) > 0 {
			// In both cases the inbound bridge would turn the new SA's packets away.
			if t.peer != peer || t.local != local || exclusive {
				r.plan.add(k.dismantle()...)
				return
			}
			if r.proven(record.name, t, p) {
				if s.stale != nil { // a wider policy has not replaced the old ones, and would not outrank them
					retired = append(retired, deleteStales(append(inboundAt(s, k.staleIn), s.stale)...)...)
				}
				retired = append(retired, deletePolicy{s.bridge.Key})
				continue
			}
			if r.now.Sub(p.since) > retryAfter<<min(p.retries, 7)+Stagger("", local, peer) {
				r.retry, p.since, p.retries = append(r.retry, Peering{record.name, local, peer}), r.now, p.retries+1
			}
		}
		remaining++
		r.repin(k, *s.bridge)
	}
	if remaining == 0 {
		retired, p.received = append(retired, deleteSAs(k.outSAs)...), r.now
	}
	r.plan.add(retired...)
	if r.shared[peer] && !exclusive {
		r.narrow(k)
	}
}

// proven reports whether outbound traffic can move to the new SAs.
func (r *retirer) proven(name string, t tunnel, p *progress) bool {
	newest := generationOf(carriers(t.outSAs), 0)
	if p.successor != newest.SAID {
		p.successor, p.since = newest.SAID, r.now
	}
	return r.initiated(name, newest) || slices.ContainsFunc(t.inSAs, func(sa xfrm.SA) bool { return sa.Packets > 0 }) ||
		min(r.now.Sub(p.since), r.now.Sub(p.received)) > quietAfter
}

// keepAhead is for a bridge that its connection's new trap or tunnel outranks, as after its subnets were narrowed.
func (r *retirer) keepAhead(k *kept, s *site) {
	if s.live == nil || len(s.live.Templates) == 0 || s.live.Priority == 0 || s.live.Priority >= s.bridge.Priority {
		return
	}
	for _, bridge := range append(inboundAt(s, k.inBridges), s.bridge) {
		bridge.Priority, bridge.Lifetime.HardAdd = s.live.Priority-1, r.bridgeSeconds(k.outSAs[0])
		r.plan.add(put{*bridge})
	}
}

// repin follows the peer, if it shows that it uses another generation than the one that the bridge is pinned to.
func (r *retirer) repin(k *kept, bridge xfrm.Policy) {
	generation, sure := inUse(k.outSAs, k.inSAs, r.moved)
	lost := slices.ContainsFunc(bridge.Templates, func(t xfrm.Template) bool {
		return !slices.ContainsFunc(k.outSAs, func(sa xfrm.SA) bool { return sa.SPI == t.SPI })
	})
	if templates := pinned(bridge.Templates, k.outSAs, generation); (sure || lost) && !slices.Equal(templates, bridge.Templates) {
		bridge.Templates, bridge.Lifetime.HardAdd = templates, r.bridgeSeconds(generationOf(carriers(k.outSAs), generation))
		r.plan.add(put{bridge})
	}
}

// narrow shuts the inbound bridges to all but the old SA, once someone else has turned up at the peer's address.
func (r *retirer) narrow(k *kept) {
	generation, _ := inUse(k.outSAs, k.inSAs, r.moved)
	for _, wide := range k.inBridges {
		bridge := *wide
		bridge.Templates, bridge.Lifetime.HardAdd = pinned(bridge.Templates, k.inSAs, generation), r.bridgeSeconds(k.outSAs[0])
		r.plan.add(put{bridge})
	}
}

// drain removes the rest of a tunnel that has no outbound bridge, once it no longer receives, or nothing lets its packets in.
func (r *retirer) drain(k *kept, p *progress) {
	changes := deleteSAs(k.outSAs)
	if len(k.inBridges) == 0 || r.now.Sub(p.received) > idleAfter {
		if len(k.sites) == 0 {
			changes = append(changes, deleteStales(k.staleIn...)...)
		}
		changes = slices.Concat(changes, deletePolicies(k.inBridges...), deleteSAs(k.inSAs))
	}
	r.plan.add(changes...)
}
