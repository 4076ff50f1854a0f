package natt

import (
	"errors"
	"net/netip"
	"os"
	"slices"
	"time"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// This file keeps a peer with liveness checks from giving up on an idle tunnel that has no pluto to answer them.
// A peer that counts traffic doesn't ask for as long as some comes.

// SupervisorsPause is how long a tunnel may send nothing. The hold's is longer, so that it sends only while the supervisor doesn't.
const SupervisorsPause, HoldsPause = 3 * time.Second, 4 * time.Second

// A Tunnel is an outbound policy, and the SAs that it may send on.
type Tunnel struct {
	Policy xfrm.Policy
	SAs    []xfrm.SA
}

// BridgesIn lists the kept tunnels that carry traffic.
func BridgesIn(kept map[kernel.Tag]*kernel.Kept) (tunnels []Tunnel) {
	for _, k := range kept {
		if at := slices.IndexFunc(k.Selectors, func(s *kernel.Selector) bool { return s.Bridge != nil }); at >= 0 {
			tunnels = append(tunnels, Tunnel{*k.Selectors[at].Bridge, k.OutSAs})
		}
	}
	return tunnels
}

// Keepalives sends a packet through each tunnel that has sent none for a while. It is for one goroutine at a time. A nil one sends nothing.
type Keepalives struct {
	Pause time.Duration
	Send  func(p xfrm.Policy, local, peer netip.Addr) error
	// StandsIn is for a hold. It leaves a bridge's first keepalive to the supervisor, since only that can tell its own from traffic.
	StandsIn bool
	// Denied is told once if we may not send any.
	Denied func(error)

	denied bool
	// last is by a tunnel's first SA.
	last map[xfrm.SAID]reading
}

// A reading is how many packets a tunnel has sent, and since when that has been so.
type reading struct {
	packets uint64
	since   time.Time
}

// Serve returns the tunnels through which it has sent one.
func (k *Keepalives) Serve(tunnels []Tunnel, now time.Time) (sent []Tunnel) {
	if k == nil || k.denied {
		return nil
	}
	next := make(map[xfrm.SAID]reading, len(tunnels))
	for _, t := range tunnels {
		carriers := kernel.Carriers(t.SAs)
		if len(carriers) == 0 || !t.Policy.CanKeepAlive() {
			continue
		}
		id, current := carriers[0].SAID, reading{since: now}
		if _, isServed := next[id]; isServed { // one SA can serve several selectors
			continue
		}
		for _, sa := range carriers {
			current.packets += sa.Packets
		}
		last, seen := k.last[id]
		if seen && last.packets == current.packets {
			current = last
		}
		// A tunnel that is new to us may have been idle for long, so that its peer's check is about to come.
		isSupervisors := k.StandsIn && t.Policy.User == kernel.BridgeUser
		if !seen && !isSupervisors || now.Sub(current.since) >= k.Pause {
			current.since = now
			// Any other error is for want of a route, and then the tunnel's own traffic has none either.
			switch err := k.Send(t.Policy, carriers[0].Src, carriers[0].Dst); {
			case err == nil:
				current.packets, sent = current.packets+1, append(sent, t)
			case isDenial(err):
				k.denied = true
				k.Denied(err)
				return sent
			}
		}
		next[id] = current
	}
	k.last = next
	return sent
}

// isDenial tells a socket that we may not have from a packet that a firewall has refused.
func isDenial(err error) bool {
	refused, ok := errors.AsType[*os.SyscallError](err)
	return ok && refused.Syscall == "socket" && errors.Is(err, os.ErrPermission)
}
