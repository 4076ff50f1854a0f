package whack

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/internal/xfrm"
)

// A Loaded is pluto's loaded connections, indexed. A nil list of connections is empty.
type Loaded struct {
	// Connections leaves out the instances of templates.
	Connections []Connection

	byName     map[string]Connection
	aliases    map[string]bool
	bySection  map[string][]Connection
	bySelector map[xfrm.Selector][]Connection
	byPeer     map[netip.Addr][]Connection // templates are under the invalid address

	bareShunts    map[netip.Prefix][]BareShunt // by destination
	ShuntLifetime time.Duration
}

// NewLoaded indexes a listing's connections.
func NewLoaded(connections []Connection) *Loaded {
	r := &Loaded{
		byName: map[string]Connection{}, aliases: map[string]bool{}, bySection: map[string][]Connection{},
		bySelector: map[xfrm.Selector][]Connection{}, byPeer: map[netip.Addr][]Connection{},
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

// LoadedIn is NewLoaded with the listing's opportunistic shunts.
func LoadedIn(listing Listing) *Loaded {
	r := NewLoaded(listing.Connections)
	r.bareShunts, r.ShuntLifetime = map[netip.Prefix][]BareShunt{}, listing.ShuntLifetime
	for _, shunt := range listing.BareShunts {
		r.bareShunts[shunt.Dst] = append(r.bareShunts[shunt.Dst], shunt)
	}
	return r
}

// With returns a list of connections that also has these connections, by name alone.
func (r *Loaded) With(names []string) *Loaded {
	connections := slices.Clone(r.Connections)
	for _, name := range names {
		connections = append(connections, Connection{Name: name})
	}
	return NewLoaded(connections)
}

// Get finds a connection by name.
func (r *Loaded) Get(name string) (c Connection, ok bool) {
	if r != nil {
		c, ok = r.byName[name]
	}
	return c, ok
}

// Has reports whether name is a connection, or a definition with subnets= that pluto has made several of.
func (r *Loaded) Has(name string) bool {
	_, ok := r.Get(name)
	return ok || r != nil && r.aliases[name]
}

// HasSectionWithout reports whether pluto has made connections of name's section, and name is none of them.
func (r *Loaded) HasSectionWithout(name string) bool {
	return !r.Has(name) && len(r.MadeOf(Section(name))) > 0
}

// HasLeftItsGroup reports whether name is that of a network which a policy group no longer has.
func (r *Loaded) HasLeftItsGroup(name string) bool {
	group, _ := r.Get(Section(name))
	return group.Group && !r.Has(name)
}

// MadeOf lists the connections that pluto has made of a section.
func (r *Loaded) MadeOf(section string) []Connection {
	if r == nil {
		return nil
	}
	if c, loaded := r.byName[section]; loaded {
		return append([]Connection{c}, r.bySection[section]...)
	}
	return r.bySection[section]
}

// OfSection lists those of a connection's section, but for a policy group itself, which has no traffic.
func (r *Loaded) OfSection(name string) []Connection {
	return slices.DeleteFunc(slices.Clone(r.MadeOf(Section(name))), func(c Connection) bool { return c.Group })
}

// At lists the connections whose own policy has exactly that key.
func (r *Loaded) At(key xfrm.Key) []Connection {
	if r == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(r.bySelector[key.Outline().Selector]), func(c Connection) bool { return !c.Owns(key) })
}

// Owns reports whether the named connection's own policy has exactly that key.
func (r *Loaded) Owns(name string, key xfrm.Key) bool {
	return slices.ContainsFunc(r.At(key), func(c Connection) bool { return c.Name == name })
}

// RoutedAt finds the connection that a trap or shunt belongs to.
func (r *Loaded) RoutedAt(key xfrm.Key) (Connection, bool) {
	for _, c := range r.At(key) {
		if c.Routed {
			return c, true
		}
	}
	return Connection{}, false
}

func (r *Loaded) HasBareShunt(key xfrm.Key) bool {
	return slices.ContainsFunc(r.bareShunts[key.Dst], func(shunt BareShunt) bool { return shunt.Is(key) })
}

// Claimant finds the connection for a tunnel by its selector and hosts, preferring the one that it had.
// Without hosts, which go with the SAs, the name or the very selector must do.
func (r *Loaded) Claimant(key xfrm.Key, local, peer netip.Addr, had string) string {
	if r == nil {
		return ""
	}
	fits := func(c Connection) bool {
		return !c.Shunt && !c.Group && (!peer.IsValid() || c.Covers(key, local, peer))
	}
	c, stillLoaded := r.byName[had]
	if stillLoaded && (fits(c) || !c.Parsed) {
		return had
	}
	candidates := [][]Connection{r.At(key)}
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
func (r *Loaded) Templates() []Connection { return r.byPeer[netip.Addr{}] }

var expansionPattern = regexp.MustCompile(`/\d+x\d+$|#[0-9a-f:.]+/\d+(-\(.*\))?$`)

// Section is the name of the config section behind a connection: subnets= makes "name/1x2" of "name",
// and a policy group makes "name#192.0.2.0/24".
func Section(name string) string {
	if !strings.Contains(name, "/") {
		return name
	}
	return expansionPattern.ReplaceAllString(name, "")
}
