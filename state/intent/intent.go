package intent

import (
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
)

// This file reads an entry as intent: what the config and the clients last asked for. A client's wish outranks the config's auto=.

// WantsRoute reports whether the connection is meant to have a policy in the kernel even while it is down.
func (e Entry) WantsRoute() bool {
	return e.Route == Yes || e.Route == "" && e.Auto == libreswan.AutoRoute
}

// WantsUp reports whether the connection is meant to be established.
func (e Entry) WantsUp() bool {
	return e.Up == Yes || e.Up == "" && e.Auto == libreswan.AutoStart
}

// TakenDown reports whether a client has taken the connection down, and no peer has brought it up since.
func (e Entry) TakenDown() bool { return e.Up == No && len(e.Peers) == 0 }

// AddedByClient reports whether a client's add has taken the connection out of the reach of the config's auto=.
func (e Entry) AddedByClient() bool { return e.Origin != FromConfig && e.Auto == "" }

// Overrides reports whether the entry's definition may differ from the one that pluto finds under its name in the applied config.
// A client may have had addconn read an edit that nobody has applied.
func (e Entry) Overrides(config string) bool {
	return e.Origin == FromWhack || e.Origin == FromAddconn && (e.AddedByClient() || e.IsFromAnotherFile(config))
}

// IsFromAnotherFile reports whether addconn may have read the entry's definition elsewhere than in that config file.
func (e Entry) IsFromAnotherFile(config string) bool {
	return e.Elsewhere || e.Anonymous || e.Config != "" && e.Config != config
}

// FollowsConfig reports whether the entry is to change with its section of that config file. One that addconn has read
// in another PID namespace does, unless the file lacks the section.
func (e Entry) FollowsConfig(config string) bool {
	return e.Origin == FromConfig || e.Origin == FromAddconn && !e.Elsewhere && (e.Config == "" || e.Config == config)
}

// AddressPool is the range that whack has given the connection to lease from.
func (e Entry) AddressPool() string {
	return libreswan.Args(e.Args).Value(libreswan.OptAddressPool, "")
}

// Replayable reports whether a pluto of that build is to be given the entry's own definition.
func (e Entry) Replayable(build string) bool {
	return len(e.Requests) > 0 && e.Build == build && !e.SetAside()
}

// IntentOf is that of a connection. One that has no entry yet has that of the section that it is made from,
// unless pluto has made the section's connections and this is not among them.
func (l *Ledger) IntentOf(name string, conns *whack.Loaded) bridge.Intent {
	e, ok := l.Get(name)
	if conns.HasLeftItsGroup(name) || !ok && conns.HasSectionWithout(name) {
		return bridge.Intent{LeftItsSection: true}
	}
	if !ok {
		e, ok = l.Get(whack.Section(name))
	}
	if !ok || e.Deleted {
		return bridge.Intent{}
	}
	return bridge.Intent{
		Known: true, FromConfig: e.Origin == FromConfig, Automatic: e.isAutomatic(),
		Routed: e.WantsRoute() && !e.Fenced && !e.Suspended, Up: e.WantsUp() && !e.Fenced && !e.Suspended, Fenced: e.Fenced,
		WasUp: len(e.Peers) > 0 && !e.Fenced, Trapped: e.Trapped, TakenDown: e.TakenDown(), Pending: e.Pending, DownAt: e.DownAt,
	}
}
