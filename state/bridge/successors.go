package bridge

import (
	"cmp"
	"slices"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// Successors are the connections that an edit has added or changed. One of them may take over traffic from a definition that is no more.
type Successors struct {
	byName    map[string]whack.Connection
	selectors []xfrm.Selector
	// names has the connection for each of the selectors.
	names []string
	// exact has the first connection with each of them.
	exact map[xfrm.Selector]string
}

// NewSuccessors indexes the connections.
func NewSuccessors(connections []whack.Connection) Successors {
	h := Successors{byName: map[string]whack.Connection{}, exact: map[xfrm.Selector]string{}}
	for _, c := range connections {
		h.byName[c.Name] = c
		for _, oriented := range c.Orientations() {
			for _, selector := range oriented.Selectors() {
				h.selectors, h.names = append(h.selectors, selector), append(h.names, c.Name)
				h.exact[selector] = cmp.Or(h.exact[selector], c.Name)
			}
		}
	}
	return h
}

// Of names the connection that has some of a policy's traffic, if any does: the one of the same name, or else one with that very selector.
func (h Successors) Of(name string, key xfrm.Key) string {
	if c, same := h.byName[name]; same && (c.Spans(key) || len(ownKeys(c, key)) > 0) {
		return name
	}
	if successor := h.exact[key.Selector]; successor != "" {
		return successor
	}
	if at := slices.IndexFunc(h.selectors, key.Overlaps); at >= 0 {
		return h.names[at]
	}
	return ""
}
