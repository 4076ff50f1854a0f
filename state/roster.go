package state

import (
	"net/netip"
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// A Roster is pluto's loaded connections, indexed. A nil Roster is empty.
type Roster struct {
	// Connections leaves out the instances of templates.
	Connections []whack.Connection

	byName     map[string]whack.Connection
	aliases    map[string]bool
	bySelector map[xfrm.Selector][]whack.Connection
	byPeer     map[netip.Addr][]whack.Connection // templates are under the invalid address
}

// NewRoster indexes a listing's connections.
func NewRoster(connections []whack.Connection) *Roster {
	r := &Roster{
		byName: map[string]whack.Connection{}, aliases: map[string]bool{},
		bySelector: map[xfrm.Selector][]whack.Connection{}, byPeer: map[netip.Addr][]whack.Connection{},
	}
	for _, c := range connections {
		for _, s := range c.Selectors() {
			r.bySelector[s] = append(r.bySelector[s], c)
		}
		if c.Instance {
			continue
		}
		r.Connections, r.byName[c.Name] = append(r.Connections, c), c
		r.byPeer[c.Remote.Host] = append(r.byPeer[c.Remote.Host], c)
		for _, alias := range c.Aliases {
			r.aliases[alias] = true
		}
	}
	return r
}

// Get finds a connection by name.
func (r *Roster) Get(name string) (c whack.Connection, ok bool) {
	if r != nil {
		c, ok = r.byName[name]
	}
	return c, ok
}

// Loaded reports whether name is a connection, or a definition with subnets= that pluto has made several of.
func (r *Roster) Loaded(name string) bool {
	_, ok := r.Get(name)
	return ok || r != nil && r.aliases[name]
}

// at lists the connections whose own policy has exactly that key.
func (r *Roster) at(key xfrm.Key) []whack.Connection {
	if r == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(r.bySelector[outline(key).Selector]), func(c whack.Connection) bool { return !c.Owns(key) })
}

// routedAt finds the connection that a trap or shunt belongs to.
func (r *Roster) routedAt(key xfrm.Key) (whack.Connection, bool) {
	for _, c := range r.at(key) {
		if c.Routed {
			return c, true
		}
	}
	return whack.Connection{}, false
}

// claimant finds the connection for a tunnel by its selector and hosts, preferring the one that it had.
// Without hosts, which go with the SAs, the name or the very selector must do.
func (r *Roster) claimant(key xfrm.Key, local, peer netip.Addr, had string) string {
	if r == nil {
		return ""
	}
	fits := func(c whack.Connection) bool {
		return !c.Shunt && (!peer.IsValid() || c.Covers(key, local, peer))
	}
	if c, ok := r.byName[had]; ok && (fits(c) || !c.Parsed) {
		return had
	}
	candidates := [][]whack.Connection{r.at(key)}
	if peer.IsValid() {
		candidates = append(candidates, r.byPeer[peer], r.byPeer[netip.Addr{}])
	}
	for _, list := range candidates {
		if i := slices.IndexFunc(list, fits); i >= 0 {
			return list[i].Name
		}
	}
	return ""
}
