// Package natt does for tunnels without a pluto what needs no IKE keys: it holds their UDP ports, and sends keepalives to NATs and peers.
package natt

import (
	"errors"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

// keepaliveInterval is a quarter of pluto's own, since we can't know what the config asked for.
const keepaliveInterval = 5 * time.Second

// A Hold keeps ESP in UDP flowing while there is no pluto: it has a socket on each port that SAs use,
// and sends NAT keepalives for the SAs that no pluto manages.
type Hold struct {
	// Opened, if set, is told of each new socket.
	Opened func(xfrm.Port, *xfrm.EncapSocket)
	// Prune closes a socket when its port is no longer in use.
	Prune bool
	// ServeStock, if set and true, has Watch also serve the tunnels of a stock pluto, which have no guard and only look like pluto's.
	// That carries their NAT-T through the first start of a supervisor.
	ServeStock func() bool
	// Keepalives, which may be nil, are for Watch.
	Keepalives *Keepalives

	mu      sync.Mutex
	sockets map[xfrm.Port]*xfrm.EncapSocket
	// deniedSince is since when another process has had the kernel's turn at each round of Watch.
	deniedSince time.Time
	sent        time.Time
}

// Adopt takes on a socket from an earlier process.
func (h *Hold) Adopt(file *os.File) error {
	socket, port, err := xfrm.AdoptEncap(file)
	if err == nil {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.add(port, socket)
	}
	return err
}

func (h *Hold) add(port xfrm.Port, socket *xfrm.EncapSocket) {
	if h.sockets == nil {
		h.sockets = map[xfrm.Port]*xfrm.EncapSocket{}
	}
	h.sockets[port] = socket
}

func localPort(out xfrm.SA) xfrm.Port { return xfrm.Port{Number: out.SrcPort, IPv6: out.Src.Is6()} }

// AppendEncapsulated appends the SAs that are ESP in UDP.
func AppendEncapsulated(list []xfrm.SA, sas ...xfrm.SA) []xfrm.SA {
	for _, sa := range sas {
		if sa.SrcPort != 0 {
			list = append(list, sa)
		}
	}
	return list
}

// Serve does what is due for these encapsulated outbound SAs.
func (h *Hold) Serve(managed, unmanaged []xfrm.SA) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	var errs []error
	used := map[xfrm.Port]bool{}
	for _, sa := range slices.Concat(managed, unmanaged) {
		port := localPort(sa)
		if !used[port] && h.sockets[port] == nil {
			socket, err := xfrm.ListenEncap(port)
			if errs = append(errs, err); err == nil {
				if h.add(port, socket); h.Opened != nil {
					h.Opened(port, socket)
				}
			}
		}
		used[port] = true
	}
	for port, socket := range h.sockets {
		if h.Prune && !used[port] {
			errs = append(errs, socket.Close())
			delete(h.sockets, port)
		}
	}
	if len(unmanaged) > 0 && time.Since(h.sent) >= keepaliveInterval {
		h.sent = time.Now()
		done := map[[2]netip.AddrPort]bool{}
		for _, sa := range unmanaged {
			path := [2]netip.AddrPort{netip.AddrPortFrom(sa.Src, sa.SrcPort), netip.AddrPortFrom(sa.Dst, sa.DstPort)}
			if socket := h.sockets[localPort(sa)]; socket != nil && !done[path] {
				_ = socket.Keepalive(sa.Src, path[1]) // where this has no route, neither has the tunnel
			}
			done[path] = true
		}
	}
	return errors.Join(errs...)
}

// Ports lists the held ports' numbers.
func (h *Hold) Ports() []uint16 {
	h.mu.Lock()
	defer h.mu.Unlock()
	var ports []uint16
	for port := range maps.Keys(h.sockets) {
		ports = append(ports, port.Number)
	}
	slices.Sort(ports)
	return slices.Compact(ports)
}

// mayLimit keeps the hold's limits from wiping out the tags of a supervisor that is still bridging, which can take long on a busy host.
// Any user's process can sit on the turn, though, and that must not leave the SAs without a limit for ever.
func (h *Hold) mayLimit(hasTurn bool) bool {
	const longestBridging = 10 * time.Minute
	h.mu.Lock()
	defer h.mu.Unlock()
	if hasTurn {
		h.deniedSince = time.Time{}
	} else if h.deniedSince.IsZero() {
		h.deniedSince = time.Now()
	}
	return hasTurn || time.Since(h.deniedSince) >= longestBridging
}

// Watch is one round of the hold command, which has only the kernel to go by. It serves every guarded or kept tunnel,
// and if abandoned says after the dump that no IKE daemon is there, gives their SAs a time limit. It returns how many got one.
func (h *Hold) Watch(host kernel.Kernel, keepFor time.Duration, abandoned func() bool) (int, error) {
	done, taken := host.TakeTurn()
	defer done()
	mayLimit := h.mayLimit(taken)
	dump, err := kernel.Read(host)
	if err != nil {
		return 0, err
	}
	v, alone := kernel.NewView(dump, kernel.NewSnapshot()), abandoned()
	var p kernel.Plan
	var sas []xfrm.SA
	unmanaged := BridgesIn(v.Kept)
	stock := h.ServeStock != nil && h.ServeStock()
	for _, s := range v.Selectors {
		t := v.TunnelAt(s)
		if s.Guard != nil || stock && t.LooksLikePlutos() {
			sas = AppendEncapsulated(sas, t.OutSAs...)
		}
		if s.Guard != nil && t.Whole {
			unmanaged = append(unmanaged, Tunnel{*s.Live, t.OutSAs})
		}
		if s.Guard != nil && alone && mayLimit {
			p.Add(kernel.Clock{Now: time.Now(), KeepFor: keepFor}.LimitAll(t)...)
		}
	}
	for _, k := range v.Kept {
		sas = AppendEncapsulated(sas, k.OutSAs...)
	}
	if alone {
		h.Keepalives.Serve(unmanaged, time.Now())
		return len(slices.Concat(p...)), errors.Join(h.Serve(nil, sas), p.Apply(host))
	}
	return 0, h.Serve(sas, nil)
}
