package state

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"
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
				s := xfrm.Key{Selector: selector}.Outline().Selector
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
	return slices.DeleteFunc(slices.Clone(r.bySelector[key.Outline().Selector]), func(c whack.Connection) bool { return !c.Owns(key) })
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

// Templates lists the connections that take any peer.
func (r *Roster) Templates() []whack.Connection { return r.byPeer[netip.Addr{}] }

var expansionPattern = regexp.MustCompile(`/\d+x\d+$|#[0-9a-f:.]+/\d+(-\(.*\))?$`)

// Section is the name of the config section behind a connection: subnets= makes "name/1x2" of "name",
// and a policy group makes "name#192.0.2.0/24".
func Section(name string) string {
	if !strings.Contains(name, "/") {
		return name
	}
	return expansionPattern.ReplaceAllString(name, "")
}
