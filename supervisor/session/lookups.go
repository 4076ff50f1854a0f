package session

import (
	"context"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"pluto-supervisor/internal/wait"
	"pluto-supervisor/supervisor/converge"
)

const (
	// lookupPause is the time between two lookups of one name, and lookupLimit the longest that one may take.
	lookupPause = 10 * time.Second
	lookupLimit = 20 * time.Second
	// mostLookups is how many may be under way at once. Each takes a descriptor.
	mostLookups = 8
)

// lookups finds the addresses of the peers that the planner asks for, apart from the gate's turn and from pluto.
type lookups struct {
	// moved hears when a name no longer has the address that pluto calls.
	moved wait.Nudge
	// more hears when a peer is wanted that was not.
	more wait.Nudge

	mu sync.Mutex
	// found has a key for each peer that is wanted, with its last answer if there is one.
	found map[converge.NamedPeer][]netip.Addr
}

// want takes the place of the last call. It never waits.
func (l *lookups) want(peers []converge.NamedPeer) {
	l.mu.Lock()
	defer l.mu.Unlock()
	found := map[converge.NamedPeer][]netip.Addr{}
	for _, peer := range peers {
		answer, wanted := l.found[peer]
		found[peer] = answer
		if !wanted {
			l.more.Send()
		}
	}
	l.found = found
}

func (l *lookups) answers() map[converge.NamedPeer][]netip.Addr {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.found)
}

// serve returns when ctx ends.
func (l *lookups) serve(ctx context.Context) {
	for {
		l.more.Clear()
		peers := slices.Collect(maps.Keys(l.answers()))
		l.lookUpAll(ctx, peers)
		if len(peers) > 0 {
			if !wait.Sleep(ctx, lookupPause) {
				return
			}
			continue
		}
		select {
		case <-ctx.Done():
			return
		case <-l.more:
		}
	}
}

func (l *lookups) lookUpAll(ctx context.Context, peers []converge.NamedPeer) {
	var underWay sync.WaitGroup
	defer underWay.Wait()
	places := make(chan struct{}, mostLookups)
	for _, peer := range peers {
		places <- struct{}{}
		underWay.Go(func() {
			defer func() { <-places }()
			l.note(peer, lookUp(ctx, peer))
		})
	}
}

func (l *lookups) note(peer converge.NamedPeer, answer []netip.Addr) {
	l.mu.Lock()
	defer l.mu.Unlock()
	last, wanted := l.found[peer]
	if !wanted {
		return
	}
	l.found[peer] = answer
	if len(answer) > 0 && !slices.Contains(answer, peer.Addr) && !slices.Equal(answer, last) {
		l.moved.Send()
	}
}

// lookUp keeps to the family of the connection. A failure is no answer, and so leaves pluto with the address that it has.
func lookUp(ctx context.Context, peer converge.NamedPeer) []netip.Addr {
	ctx, cancel := context.WithTimeout(ctx, lookupLimit)
	defer cancel()
	network := "ip4"
	if peer.Addr.Is6() {
		network = "ip6"
	}
	answer, _ := net.DefaultResolver.LookupNetIP(ctx, network, peer.Name)
	for i, addr := range answer {
		answer[i] = addr.Unmap()
	}
	return slices.DeleteFunc(answer, netip.Addr.IsUnspecified)
}
