package intent

import (
	"bytes"
	"net/netip"
	"slices"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/guard"
)

// Request is a request that pluto has acted on.
type Request struct {
	Ops  whack.Op
	Name string
	// Definition is the request's bytes, for an add. Key is for a key, and Settings are whatever else it sets.
	Definition []byte
	Key        whack.Setting
	Settings   []whack.Setting
	Build      string
	KeyID      string
	// RemoteHost is the peer that an initiate names, if it does.
	RemoteHost netip.Addr
	// Supersedes is set for an add that takes the place of a replayed connection. What clients had asked of that still holds.
	Supersedes bool
	// Pid and Args, without the program's name, are the client's, as far as they are known.
	Pid   int
	Args  libreswan.Args
	Reply whack.Reply
}

// lastAdd is addconn's last connection, to which the keys that it sends next belong.
type lastAdd struct {
	name string
	pid  int
}

// Record enters a request, with its operations in the order in which pluto carries them out.
func (l *Ledger) Record(t Request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	failed := t.Reply.Err() != nil
	switch {
	// Beside other operations, a failure may be theirs.
	case t.Ops.Has(whack.Add) && (!failed || t.Ops.Has(whack.Route|whack.Initiate) && t.Reply.Added()):
		l.add(t)
	case t.Ops.Has(whack.Delete | whack.Replace):
		l.delete(t.Name)
	}
	for _, s := range t.Settings {
		// Pluto refuses some debugging in FIPS mode. It refuses no other setting, so a failure is another operation's.
		if !failed || s.Option != whack.OptionDebug {
			l.set(t, s)
		}
	}
	if t.Ops.Has(whack.Key) && !failed {
		l.key(t)
	}
	if deaf := t.Ops.Has(whack.Unlisten); t.Ops.Has(whack.Listen|whack.Unlisten) && deaf != l.globals.Deaf {
		globals := l.globals
		globals.Deaf = deaf
		l.commit(record{Globals: &storedGlobals{Globals: globals}})
	}
	if t.Ops.Has(whack.Route|whack.Unroute|whack.Initiate|whack.Down) && !t.Reply.HasCode(whack.CodeNotListening) {
		l.choose(t, failed)
	}
}

func (t Request) recording(request []byte) Recording {
	return Recording{
		Requests: [][]byte{request}, Build: t.Build,
		Args: t.Args.Without(libreswan.OptXauthPass, libreswan.OptCtlSocket, libreswan.OptRundir),
	}
}

func (l *Ledger) add(t Request) {
	old, existed := l.entries[t.Name]
	e := Entry{Name: t.Name, Origin: FromWhack, Serial: l.serial + 1, Recording: t.recording(t.Definition), Shadows: existed && (old.Origin != FromWhack || old.Shadows)}
	// Its tunnel may outlast the old definition, and needs its inbound guards. And if its address is away, that is still the host's.
	e.Traffic = old.Traffic
	e.Traffic.Selectors = nil
	if t.Supersedes && !old.Idle() {
		e.Route, e.Trapped, e.Up, e.Targets = old.Route, old.Trapped, old.Up, old.Targets
	}
	if t.Ops.Has(whack.Replace) {
		e.Origin, e.Args, e.Config = FromAddconn, nil, t.Args.Value(libreswan.OptConfig, "")
		e.Anonymous = t.Args == nil
		l.lastAdd = lastAdd{t.Name, t.Pid}
		// NetworkManager gives its definitions on standard input.
		e.Elsewhere = e.Config == "-"
	}
	r := record{Put: []Entry{e}}
	for name := range l.members[t.Name] {
		if whack.Section(name) == t.Name {
			r.Drop = append(r.Drop, name)
		}
	}
	l.commit(r)
}

func (l *Ledger) delete(name string) {
	r := record{Closed: l.opening(name)}
	for _, e := range l.reach(name) {
		if e.Origin == FromWhack && !e.Shadows && whack.Section(e.Name) == e.Name {
			r.Drop = append(r.Drop, e.Name)
		} else {
			r.Put = append(r.Put, Entry{Name: e.Name, Origin: FromConfig, Serial: e.Serial, Aliases: e.Aliases, Deleted: true})
		}
	}
	l.commit(r)
}

func (l *Ledger) key(t Request) {
	if e := l.entries[l.lastAdd.name]; l.isKeyOf(e, t) {
		e.Requests = append(slices.Clone(e.Requests), t.Key.Bytes)
		l.commit(record{Put: []Entry{e}})
		return
	}
	l.set(t, t.Key)
}

func (l *Ledger) set(t Request, setting whack.Setting) {
	s := Setting{Serial: l.settings.serial + 1, Recording: t.recording(nil)}.Encoded(setting, t.Build)
	r := record{Unset: l.settings.undoneBy(s)}
	// Two toggles leave pluto as it was, so neither is kept.
	if !s.Toggle || len(r.Unset) == 0 {
		r.Set = []Setting{s}
	}
	l.commit(r)
}

// isKeyOf reports whether a request is one of the keys, one for each end, that addconn sends after its last connection.
// A client in another PID namespace has no pid to tell by, but its key is for an identity that the connection names.
func (l *Ledger) isKeyOf(last Entry, t Request) bool {
	const addAndTwoKeys = 3
	if len(last.Requests) == 0 || len(last.Requests) >= addAndTwoKeys || t.Pid != l.lastAdd.pid {
		return false
	}
	return t.Pid != 0 || bytes.Contains(last.Requests[0], []byte("\x00"+t.KeyID+"\x00"))
}

func (l *Ledger) choose(t Request, failed bool) {
	var r record
	for _, e := range l.reach(t.Name) {
		if e.Deleted {
			continue
		}
		e.Pending = e.Pending && failed // an earlier try may have installed a policy, which the next poll finds
		if t.Ops.Has(whack.Route) && !failed {
			e.Route, e.Fenced, e.Strikes = Yes, false, 0
		}
		if t.Ops.Has(whack.Unroute) && !failed {
			e.Route, e.Trapped = No, false
		}
		// An initiate that fails leaves pluto trying.
		if t.Ops.Has(whack.Initiate) && !t.Reply.HasCode(whack.CodeUnknownName) {
			e.Up, e.Fenced, e.Strikes = Yes, false, 0
			if t.RemoteHost.IsValid() && !slices.Contains(e.Targets, t.RemoteHost) {
				e.Targets = append(slices.Clone(e.Targets), t.RemoteHost)
			}
		}
		if t.Ops.Has(whack.Down) {
			e.Up, e.Peers, e.Targets, e.DownAt = No, nil, nil, uint64(time.Now().Unix())
		}
		r.Put = append(r.Put, e)
	}
	l.commit(r)
}

// NotePending comes before a route, an initiate or a down goes to pluto.
func (l *Ledger) NotePending(name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	var r record
	for _, e := range l.reach(name) {
		if !e.Deleted && !e.WantsRoute() {
			e.Pending = true
			r.Put = append(r.Put, e)
		}
	}
	l.commit(r)
}

// Redefine gives a connection the definition that addconn has just read from config, and keeps all else that is known of it.
func (l *Ledger) Redefine(name, config string, recording Recording) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e, ok := l.entries[name]
	if ok && e.Origin == FromWhack {
		return
	}
	if !ok {
		e = Entry{Name: name, Serial: l.serial + 1}
	}
	if !e.Deleted {
		e.Origin, e.Config, e.Recording = FromAddconn, config, recording
		// A restart is about to put it in force. That must not open the subnets of its last definition until pluto lists the new ones.
		if e.Traffic.Passthrough && !e.InForce() {
			e.Traffic = guard.Traffic{}
		}
		l.commit(record{Put: []Entry{e}})
	}
}
