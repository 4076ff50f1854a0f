package bridge

import (
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

const (
	// IdleAfter is how long an old inbound SA must have been silent before it goes.
	IdleAfter = time.Second
	// quietAfter is how long both the old and the new SAs may be silent before we take the new ones on trust.
	quietAfter = 2 * time.Second
	// retryAfter is how long the peer may ignore the new SAs before we negotiate again.
	// It doubles each time, since that also interrupts the peer's other tunnels.
	retryAfter = 5 * time.Second
	// QuietEnough is how long a bridged tunnel must have been seen without a packet to need no turn of its own.
	QuietEnough = 2 * time.Second
)

// Retire decides, by packets and not by pluto's word, when what was kept has no more use.
// It also returns the tunnels whose replacement the peer ignores.
func Retire(look Look) (_ Result, ignored []Peering) {
	r := retirer{Look: look, Result: look.begin()}
	r.shared = r.View.SharedPeers()
	for id, record := range r.Snap.Kept {
		if group := r.View.Kept[id]; group != nil && record.Unfinished == nil {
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

func (r *retirer) tunnel(k *kernel.Kept, record *kernel.KeptRecord) {
	if record.Discarded {
		r.Plan.Add(record.Discard(k)...)
		return
	}
	if outdated := !record.Ends.IsZero() && !r.Now.Before(record.Ends); outdated && len(k.OutSAs)+len(k.InSAs) > 0 {
		r.Plan.Add(k.Dismantle()...)
		return
	}
	p := &record.Progress
	if p.Received.IsZero() || slices.ContainsFunc(k.InSAs, r.moved) {
		p.Received = r.Now
	}
	if p.Used.IsZero() || p.Received.Equal(r.Now) || slices.ContainsFunc(k.OutSAs, r.moved) {
		p.Used = r.Now
	}
	p.QuietFor = r.Now.Sub(p.Used)
	if !k.Bridged() {
		r.drain(k, p)
		return
	}
	if len(k.OutSAs) == 0 {
		r.Plan.Add(k.Dismantle()...)
		return
	}
	local, peer := k.Hosts()
	exclusive := slices.ContainsFunc(k.InBridges, func(in *xfrm.Policy) bool { return len(in.Templates) > 0 && in.Templates[0].Reqid != 0 })
	var retired []kernel.Change
	remaining := 0
	for _, s := range k.Selectors {
		if s.Bridge == nil {
			continue
		}
		r.keepAhead(k, s) // the inbound bridges need that even if the outbound one goes now
		t := r.View.TunnelAt(s)
		if wider := r.View.ByKey[record.Wider[s.Key]]; !t.Whole && wider != nil {
			t = r.View.TunnelAt(wider)
		}
		if t.Whole && len(t.InSAs) > 0 {
			// In both cases the inbound bridge would turn the new SA's packets away.
			if t.Peer != peer || t.Local != local || exclusive {
				r.Plan.Add(k.Dismantle()...)
				return
			}
			if r.proven(record.Name, t, p) {
				if s.Stale != nil { // a wider policy has not replaced the old ones, and would not outrank them
					retired = append(retired, kernel.DeleteStales(append(kernel.InboundAt(s, k.StaleIn), s.Stale)...)...)
				}
				retired = append(retired, kernel.DeletePolicy{Key: s.Bridge.Key})
				continue
			}
			if r.Now.Sub(p.Since) > retryAfter<<min(p.Retries, 7)+Stagger("", local, peer) {
				r.retry, p.Since, p.Retries = append(r.retry, Peering{record.Name, local, peer}), r.Now, p.Retries+1
			}
		}
		remaining++
		r.repin(k, *s.Bridge)
	}
	if remaining == 0 {
		retired, p.Received = append(retired, kernel.DeleteSAs(k.OutSAs)...), r.Now
	}
	r.Plan.Add(retired...)
	if r.shared[peer] && !exclusive {
		r.narrow(k)
	}
}

// proven reports whether outbound traffic can move to the new SAs.
func (r *retirer) proven(name string, t kernel.Tunnel, p *kernel.Progress) bool {
	newest := generationOf(kernel.Carriers(t.OutSAs), 0)
	if p.Successor != newest.SAID {
		p.Successor, p.Since = newest.SAID, r.Now
	}
	return r.initiated(name, newest) || slices.ContainsFunc(t.InSAs, func(sa xfrm.SA) bool { return sa.Packets > 0 }) ||
		min(r.Now.Sub(p.Since), r.Now.Sub(p.Received)) > quietAfter
}

// keepAhead is for a bridge that its connection's new trap or tunnel outranks, as after its subnets were narrowed.
func (r *retirer) keepAhead(k *kernel.Kept, s *kernel.Selector) {
	if s.Live == nil || len(s.Live.Templates) == 0 || s.Live.Priority == 0 || s.Live.Priority >= s.Bridge.Priority {
		return
	}
	for _, bridge := range append(kernel.InboundAt(s, k.InBridges), s.Bridge) {
		bridge.Priority, bridge.Lifetime.HardAdd = s.Live.Priority-1, r.BridgeSeconds(k.OutSAs[0])
		r.Plan.Add(kernel.Put{Policy: *bridge})
	}
}

// repin follows the peer, if it shows that it uses another generation than the one that the bridge is pinned to.
func (r *retirer) repin(k *kernel.Kept, bridge xfrm.Policy) {
	generation, sure := inUse(k.OutSAs, k.InSAs, r.moved)
	lost := slices.ContainsFunc(bridge.Templates, func(t xfrm.Template) bool {
		return !slices.ContainsFunc(k.OutSAs, func(sa xfrm.SA) bool { return sa.SPI == t.SPI })
	})
	if templates := pinned(bridge.Templates, k.OutSAs, generation); (sure || lost) && !slices.Equal(templates, bridge.Templates) {
		bridge.Templates, bridge.Lifetime.HardAdd = templates, r.BridgeSeconds(generationOf(kernel.Carriers(k.OutSAs), generation))
		r.Plan.Add(kernel.Put{Policy: bridge})
	}
}

// narrow shuts the inbound bridges to all but the old SA, once someone else has turned up at the peer's address.
func (r *retirer) narrow(k *kernel.Kept) {
	generation, _ := inUse(k.OutSAs, k.InSAs, r.moved)
	for _, wide := range k.InBridges {
		bridge := *wide
		bridge.Templates, bridge.Lifetime.HardAdd = pinned(bridge.Templates, k.InSAs, generation), r.BridgeSeconds(k.OutSAs[0])
		r.Plan.Add(kernel.Put{Policy: bridge})
	}
}

// drain removes the rest of a tunnel that has no outbound bridge, once it no longer receives, or nothing lets its packets in.
func (r *retirer) drain(k *kernel.Kept, p *kernel.Progress) {
	changes := kernel.DeleteSAs(k.OutSAs)
	if len(k.InBridges) == 0 || r.Now.Sub(p.Received) > IdleAfter {
		if len(k.Selectors) == 0 {
			changes = append(changes, kernel.DeleteStales(k.StaleIn...)...)
		}
		changes = slices.Concat(changes, kernel.DeletePolicies(k.InBridges...), kernel.DeleteSAs(k.InSAs))
	}
	r.Plan.Add(changes...)
}
