package state

import (
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// A Roster is pluto's loaded connections, indexed. A nil Roster is empty.
type Roster struct {
	// Connections leaves out the instances of templates.
	Connections []whack.Connection

	byName     map[string]whack.Connection
	aliases    map[string]bool
	bySection  map[string][]whack.Connection
	bySelector map[xfrm.Selector][]whack.Connection
	byPeer     map[netip.Addr][]whack.Connection // templates are under the invalid address

	bareShunts    map[netip.Prefix][]whack.BareShunt // by destination
	shuntLifetime time.Duration
}

// NewRoster indexes a listing's connections.
func NewRoster(connections []whack.Connection) *Roster {
	r := &Roster{
		byName: map[string]whack.Connection{}, aliases: map[string]bool{}, bySection: map[string][]whack.Connection{},
		bySelector: map[xfrm.Selector][]whack.Connection{}, byPeer: map[netip.Addr][]whack.Connection{},
	}
	for _, c := range connections {
		for _, oriented := range c.Orientations() {
			for _, selector := range oriented.Selectors() {
				s := outline(xfrm.Key{Selector: selector}).Selector
				r.bySelector[s] = append(r.bySelector[s], oriented)
			}
		}
		if c.Instance {
			continue
		}
		r.Connections, r.byName[c.Name] = append(r.Connections, c), c
		if section := Section(c.Name); section != c.Name {
			r.bySection[section] = append(r.bySection[section], c)
		}
		r.byPeer[c.Remote.Host] = append(r.byPeer[c.Remote.Host], c)
		for _, alias := range c.Aliases {
			r.aliases[alias] = true
		}
	}
	return r
}

// RosterOf is NewRoster with the listing's opportunistic shunts.
func RosterOf(listing whack.Listing) *Roster {
	r := NewRoster(listing.Connections)
	r.bareShunts, r.shuntLifetime = map[netip.Prefix][]whack.BareShunt{}, listing.ShuntLifetime
	for _, shunt := range listing.BareShunts {
		r.bareShunts[shunt.Dst] = append(r.bareShunts[shunt.Dst], shunt)
	}
	return r
}

// With returns a roster that also has these connections, by name alone.
func (r *Roster) With(names []string) *Roster {
	connections := slices.Clone(r.Connections)
	for _, name := range names {
		connections = append(connections, whack.Connection{Name: name})
	}
	return NewRoster(connections)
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

// MadeOf lists the connections that pluto has made of a section.
func (r *Roster) MadeOf(section string) []whack.Connection {
	if r == nil {
		return nil
	}
	if c, loaded := r.byName[section]; loaded {
		return append([]whack.Connection{c}, r.bySection[section]...)
	}
	return r.bySection[section]
}

// ofSection lists those of a connection's section, but for a policy group itself, which has no traffic.
func (r *Roster) ofSection(name string) []whack.Connection {
	return slices.DeleteFunc(slices.Clone(r.MadeOf(Section(name))), func(c whack.Connection) bool { return c.Group })
}

// at lists the connections whose own policy has exactly that key.
func (r *Roster) at(key xfrm.Key) []whack.Connection {
	if r == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(r.bySelector[outline(key).Selector]), func(c whack.Connection) bool { return !c.Owns(key) })
}

// owns reports whether the named connection's own policy has exactly that key.
func (r *Roster) owns(name string, key xfrm.Key) bool {
	return slices.ContainsFunc(r.at(key), func(c whack.Connection) bool { return c.Name == name })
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

func (r *Roster) hasBareShunt(key xfrm.Key) bool {
	return slices.ContainsFunc(r.bareShunts[key.Dst], func(shunt whack.BareShunt) bool { return shunt.Is(key) })
}

func isLiveShunt(p xfrm.Policy) bool {
	return p.Dir == xfrm.Out && p.User == 0 && tagOf(p.Lifetime) == 0 && !isTunnel(p)
}

// concerns reports whether a policy is an outbound trap or shunt, of whatever kind, in a place where pluto may put one.
func (r *Roster) concerns(p xfrm.Policy) bool {
	_, possible := r.installer(p)
	return possible || isLiveShunt(p) && len(r.at(p.Key)) > 0
}

// installer finds a connection for which pluto could install an outbound trap or shunt at any moment.
func (r *Roster) installer(p xfrm.Policy) (name string, found bool) {
	if r == nil || !isLiveShunt(p) {
		return "", false
	}
	for _, c := range r.at(p.Key) {
		if couldInstall(c, p) {
			return c.Name, true
		}
	}
	for _, c := range r.byPeer[netip.Addr{}] {
		if c.Opportunistic && !c.Group && p.Dst.IsSingleIP() && c.Spans(p.Key) {
			return c.Name, true
		}
	}
	return "", false
}

// couldInstall reports whether a trap or shunt is of the kind that routing the connection makes.
func couldInstall(c whack.Connection, p xfrm.Policy) bool {
	if c.Shunt {
		return p.Block || len(p.Templates) == 0
	}
	return len(p.Templates) > 0
}

// claimant finds the connection for a tunnel by its selector and hosts, preferring the one that it had.
// Without hosts, which go with the SAs, the name or the very selector must do.
func (r *Roster) claimant(key xfrm.Key, local, peer netip.Addr, had string) string {
	if r == nil {
		return ""
	}
	fits := func(c whack.Connection) bool {
		return !c.Shunt && !c.Group && (!peer.IsValid() || c.Covers(key, local, peer))
	}
	c, stillLoaded := r.byName[had]
	if stillLoaded && (fits(c) || !c.Parsed) {
		return had
	}
	candidates := [][]whack.Connection{r.at(key)}
	// What an edit has taken from one connection doesn't pass to another that merely has room for it.
	if peer.IsValid() && !stillLoaded {
		candidates = append(candidates, r.byPeer[peer], r.byPeer[netip.Addr{}])
	}
	for _, list := range candidates {
		if i := slices.IndexFunc(list, fits); i >= 0 {
			return list[i].Name
		}
	}
	return ""
}
