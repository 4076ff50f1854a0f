package intent

import (
	"net/netip"
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/guard"
)

// An Origin is who declared a connection.
type Origin string

// The origins. Pluto loads those of the first by itself, so the ledger has no definition for them.
const (
	FromConfig  Origin = "config"
	FromWhack   Origin = "whack"
	FromAddconn Origin = "addconn"
)

// A Choice is what a client last asked for. The empty one leaves it to the config.
type Choice string

// The wishes.
const (
	Yes Choice = "yes"
	No  Choice = "no"
)

// A Recording is requests as a client sent them, and the means to encode them again for another build.
type Recording struct {
	Requests [][]byte `json:"requests,omitempty"`
	Build    string   `json:"build,omitempty"`
	// Args are whack's, if they could be read. They never hold a password.
	Args []string `json:"args,omitempty"`
}

// An Entry is what the ledger knows of one connection. Its slices are never changed in place.
type Entry struct {
	Name   string `json:"name"`
	Origin Origin `json:"origin"`
	// Serial is the order of declaration.
	Serial uint64 `json:"serial"`
	Recording
	// Config is the file that addconn read, if it named one. Elsewhere is set if our own view of that file lacked the connection.
	// Anonymous is set if addconn ran in another PID namespace, so that we could not see which file it read.
	Config    string   `json:"config,omitempty"`
	Elsewhere bool     `json:"elsewhere,omitempty"`
	Anonymous bool     `json:"anonymous,omitempty"`
	Aliases   []string `json:"aliases,omitempty"`

	// Auto is what the config asks for, if the connection is the config's. A client's add ends that, as it does in pluto,
	// until an operator's restart. Route and Up are what clients have asked for since.
	Auto  libreswan.Auto `json:"auto,omitempty"`
	Route Choice         `json:"route,omitempty"`
	Up    Choice         `json:"up,omitempty"`
	// DownAt is when a client last took it down, in seconds of the wall clock.
	DownAt uint64 `json:"down_at,omitempty"`
	// Targets are the peers towards which clients have initiated a template.
	Targets []netip.Addr `json:"targets,omitempty"`
	// Pending is set from when a route, an initiate or a down goes to pluto until its outcome is known. Pluto may have installed a policy for it.
	Pending bool `json:"pending,omitempty"`

	// Peers are those that it was last seen up with. Trapped is set if it was last seen down, with a trap.
	Peers   []netip.Addr `json:"peers,omitempty"`
	Role    bridge.Role  `json:"role,omitempty"`
	Trapped bool         `json:"trapped,omitempty"`

	// Traffic is as pluto last listed it with this host as one of its ends.
	Traffic guard.Traffic `json:"traffic,omitzero"`

	// Deleted marks a connection that a client deleted and that pluto would load again.
	Deleted bool `json:"deleted,omitempty"`
	// Shadows is set if the config may have another connection of this name.
	Shadows bool `json:"shadows,omitempty"`
	Fenced  bool `json:"fenced,omitempty"`
	// Suspended is set from an operator's suspend until the resume. Pluto is not to have the connection, and its traffic is closed.
	Suspended bool `json:"suspended,omitempty"`
	// Resuming is set from a resume until the tunnel that is asked for is back. Its traffic stays closed meanwhile, whatever its auto=.
	Resuming bool `json:"resuming,omitempty"`
	// Strikes counts the plutos in a row that ended while they were busy with this connection.
	Strikes int `json:"strikes,omitempty"`
}

// strikeLimit is more than chance would give.
const strikeLimit = 3

// SetAside reports whether the connection is no longer replayed, because it seems to kill pluto.
func (e Entry) SetAside() bool { return e.Strikes >= strikeLimit }

// Idle reports whether the connection is to be neither routed nor initiated.
func (e Entry) Idle() bool { return e.Deleted || e.Fenced || e.Suspended || e.SetAside() }

// groups lists the other names by which a request can reach the connection.
func (e Entry) groups() []string {
	if section := whack.Section(e.Name); section != e.Name && !slices.Contains(e.Aliases, section) {
		return append(slices.Clone(e.Aliases), section)
	}
	return e.Aliases
}

// Globals are the part of the ledger that belongs to no connection, but for the settings.
type Globals struct {
	// Deaf is set after --unlisten.
	Deaf bool `json:"deaf,omitempty"`
	// Reload is set from an operator's restart or an orderly stop until the next pluto is ready.
	Reload bool `json:"reload,omitempty"`
	// Config is the digest of the applied config that the entries and sections are in line with, or Unsettled.
	// It is empty until a pluto has been ready.
	Config string `json:"config,omitempty"`
}

// Unsettled is the digest of no config.
const Unsettled = "unsettled"
