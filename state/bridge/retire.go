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
	// movedAfter is how long a peer that was sending on the old SAs must have stopped, before it counts as having moved to wider ones.
	movedAfter = 200 * time.Millisecond
	// QuietEnough is how long a bridged tunnel must have been seen without a packet to need no turn of its own.
	QuietEnough = 2 * time.Second
)

// Retired is what follows from a look at the kept tunnels.
type Retired struct {
	Result
	// HasNews is set if a peer has turned out to need INITIAL_CONTACT, or to ignore the new SAs.
	HasNews bool
}

// Retire decides, by packets and not by pluto's word, when what was kept has no more use.
// It also returns the tunnels whose replacement the peer ignores.
func Retire(look Look) (_ Retired, ignored []Peering) {
	r := retirer{Look: look, Retired: Retired{Result: look.begin()}}
	r.shared = r.View.SharedPeers()
	for id, record := range r.Snap.Kept {
		if group := r.View.Kept[id]; group != nil && record.Unfinished == nil {
			r.tunnel(group, record)
		}
	}
	return r.Retired, r.retry
}

type retirer struct {
	Look
	Retired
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
	if slices.ContainsFunc(k.InSAs, r.moved) {
		p.Received, p.Heard = r.Now, r.Now
	} else if p.Received.IsZero() {
		p.Received = r.Now
	}
	if p.Used.IsZero() || p.Received.Equal(r.Now) || slices.ContainsFunc(k.OutSAs, r.moved) {
		p.Used = r.Now
	}
	p.QuietFor = r.Now.Sub(p.Used)
	if !k.Bridged() {
		r.drain(k, record)
		return
	}
	if len(k.OutSAs) == 0 {
		r.Plan.Add(k.Dismantle()...)
		return
	}
	local, peer := k.Hosts()
	exclusive := slices.ContainsFunc(k.InBridges, func(in *xfrm.Policy) bool { return len(in.Templates) > 0 && in.Templates[0].Reqid != 0 })
	var retired []kernel.Change
	var successorAt xfrm.Key
	remaining := 0
	for _, s := range k.Selectors {
		if s.Bridge == nil {
			continue
		}
		r.keepAhead(k, s) // the inbound bridges need that even if the outbound one goes now
		t, at := r.View.TunnelAt(s), s
		if wider := r.View.ByKey[record.Wider[s.Key]]; !t.Whole && wider != nil {
			t, at = r.View.TunnelAt(wider), wider
			p.Widened = p.Widened || t.Whole && wider != s
		}
		if t.Whole && len(t.InSAs) > 0 {
			// In both cases the inbound bridge would turn the new SA's packets away.
			if t.Peer != peer || t.Local != local || exclusive {
				r.Plan.Add(k.Dismantle()...)
				return
			}
			if r.proven(record.Name, t, p) {
				successorAt = at.Key
				if s.Stale != nil { // a wider policy has not replaced the old ones, and would not outrank them
					retired = append(retired, kernel.DeleteStales(append(kernel.InboundAt(s, k.StaleIn), s.Stale)...)...)
				}
				retired = append(retired, kernel.DeletePolicy{Key: s.Bridge.Key})
				continue
			}
			r.retryInTime(k, record)
		}
		remaining++
		r.repin(k, *s.Bridge)
	}
	if remaining == 0 {
		retired = append(retired, kernel.DeleteSAs(k.OutSAs)...)
		p.Received, p.Moved, p.SuccessorAt = r.Now, r.Now, successorAt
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
	heard := slices.ContainsFunc(t.InSAs, func(sa xfrm.SA) bool { return sa.Packets > 0 })
	quietFor := min(r.Now.Sub(p.Since), r.Now.Sub(p.Received))
	if !p.Widened || p.Contact == kernel.ContactMade {
		// A peer that has answered our request has the new SAs, and may have dropped the old ones. Whether it uses them, drain finds out.
		return r.initiated(name, newest) || heard || quietFor > quietAfter
	}

	// A peer that keeps the old SAs, as strongSwan does, prefers them for being narrower, and refuses their traffic on the new ones.
	// Only a stream that has changed over shows that it has not kept them.
	hasMoved := heard && r.Now.Sub(p.Heard) > movedAfter
	wasStreaming := p.Since.Sub(p.Heard) < IdleAfter
	if hasMoved && wasStreaming {
		return true
	}
	if hasMoved || r.Now.Sub(p.Since) > 2*movedAfter {
		r.needContact(p)
	}
	return hasMoved || quietFor > retryAfter
}

func (r *retirer) needContact(p *kernel.Progress) {
	if p.Contact == 0 {
		p.Contact, r.HasNews = kernel.ContactDue, true
	}
}

// retryInTime is for a tunnel whose peer stays on the old SAs.
func (r *retirer) retryInTime(k *kernel.Kept, record *kernel.KeptRecord) {
	p := &record.Progress
	if local, peer := k.Hosts(); p.Contact != kernel.ContactDue && r.Now.Sub(p.Since) > retryAfter<<min(p.Retries, 7)+Stagger("", local, peer) {
		r.retry, p.Since, p.Retries = append(r.retry, Peering{record.Name, local, peer}), r.Now, p.Retries+1
	}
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
func (r *retirer) drain(k *kernel.Kept, record *kernel.KeptRecord) {
	p, idleAfter := &record.Progress, IdleAfter
	// What the peer sends on narrower SAs may be a trickle. And the planner must get to see that a contact is due.
	if p.Widened && p.Contact != kernel.ContactMade || p.Contact == kernel.ContactDue {
		idleAfter = retryAfter
	}
	// A peer goes back to the old SAs if the new ones end, and then ignores nothing.
	successor := r.View.ByKey[p.SuccessorAt]
	ignored := successor != nil && p.Heard.Sub(p.Moved) > retryAfter && r.View.TunnelAt(successor).Whole
	p.Ignored, r.HasNews = ignored, r.HasNews || ignored != p.Ignored
	if ignored {
		r.needContact(p)
		r.retryInTime(k, record)
	}
	changes := kernel.DeleteSAs(k.OutSAs)
	if len(k.InBridges) == 0 || r.Now.Sub(p.Received) > idleAfter {
		if len(k.Selectors) == 0 {
			changes = append(changes, kernel.DeleteStales(k.StaleIn...)...)
		}
		changes = slices.Concat(changes, kernel.DeletePolicies(k.InBridges...), kernel.DeleteSAs(k.InSAs))
	}
	r.Plan.Add(changes...)
}
