package session

import (
	"cmp"
	"path/filepath"

	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/intent"
)

// This file relates what clients add and delete to the files on the disk. A controller may edit those, and apply the edit by its own requests.
// The ledger then has the requests, and the applied config stays as it is.

// noteClientsAdd comes when a client has had addconn read a connection. It finds those that addconn has read from a file that we can't
// see, which a restart must not take for removed. If the file was pluto's config, the section is no longer pending.
func (s *Session) noteClientsAdd(name string, addconn gate.Caller) {
	ledger, section := s.config.Store.Ledger, whack.Section(name)
	e, _ := ledger.Get(name)
	file, isOurs := cmp.Or(e.Config, s.start.Setup.Config), e.FollowsConfig(s.start.Setup.Config)
	if e.Elsewhere || !isOurs && s.seesConfigOf(addconn) {
		return
	}
	config, err := s.config.Installation.Peek(s.start.Build, file)
	if err != nil {
		return // half written, which tells nothing
	}
	settings, there := config.Text().Sections[section]
	switch {
	case there && isOurs:
		ledger.NoteSections(map[string]libreswan.Settings{section: settings}, nil)
	case !there && !s.seesConfigOf(addconn):
		ledger.Update([]string{name}, func(e *intent.Entry) { e.Elsewhere = true })
	}
}

// seesConfigOf reports whether the files that an addconn has read are those that we would read again for its connection.
// If they lack the connection later on, they have been edited.
// It is not enough that the config file is the same, since a container can share that and have includes of its own.
func (s *Session) seesConfigOf(addconn gate.Caller) bool {
	named := libreswan.Args(addconn.Args).Value(libreswan.OptConfig, "")
	theirs, ours := cmp.Or(named, libreswan.DefaultConfig), cmp.Or(named, s.start.Setup.Config)
	return proc.SeesOurFiles(addconn.Pid) && filepath.IsAbs(theirs) && proc.SameFile(theirs, ours)
}

// noteClientsDelete keeps deleted connections from piling up. The ledger needs a note of one only while a config would bring it back.
func (s *Session) noteClientsDelete(name string) {
	ledger := s.config.Store.Ledger
	var obsolete []string
	for _, e := range ledger.Reach(name) {
		section := whack.Section(e.Name)
		if parent, _ := ledger.Get(section); e.Deleted && len(parent.Requests) == 0 && !s.mayBeInAConfig(section) {
			obsolete = append(obsolete, e.Name)
		}
	}
	ledger.Drop(obsolete)
}

func (s *Session) mayBeInAConfig(section string) bool {
	if _, applied := s.start.Setup.Applied.Text().Sections[section]; applied {
		return true
	}
	onDisk, err := s.config.Installation.Peek(s.start.Build, s.start.Setup.Config)
	if err != nil {
		return true
	}
	_, there := onDisk.Text().Sections[section]
	return there
}

// sourceOf is the config from which addconn can read a client's connection again: the applied one if that has the section as the client
// gave it, and otherwise the client's own file.
func (r refresh) sourceOf(e intent.Entry) (*libreswan.Config, error) {
	file, section := cmp.Or(e.Config, r.setup.Config), whack.Section(e.Name)
	given, _ := r.config.Store.Ledger.Section(section)
	if file == r.setup.Config && (r.yields(e) || r.anyMayBeEdited || given == r.setup.Applied.Text().Of(section)) {
		return r.setup.Applied, nil
	}
	return r.config.Installation.Peek(r.build, file)
}
