package converge

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

// This file decides on --listen, the only request that makes pluto take on a new address or make the connections of a policy group.
// It does harm in three ways:
//   - Pluto drops every connection whose address is away or has moved at that moment. Left alone, pluto and its SAs ride that out.
//   - Pluto reads its secrets again, even if they are half written.
//   - Pluto reads the files of all policy groups again, and merges the old list of their networks with the new one as if both were
//     sorted, which they are not. Unless the new list begins with all of the old one, Libreswan 4 drops networks that are in both,
//     and Libreswan 5 frees an entry twice and aborts.
//
// The first two pass, so the request waits. The third doesn't, so pluto is restarted in its place.

// Groups is the facts about policy groups. Its maps are replaced, never changed in place.
type Groups struct {
	// Files has a stamp of each group's file, from before the last listen or the one that is being decided on.
	Files map[string]string
	// read has the groups as they were after pluto's first listen, or our last.
	read map[string]group
}

// A group is the stamp of a policy group's file, and the names of the connections that pluto has made of it.
type group struct {
	file    string
	members []string
}

func (f *Facts) groupOf(name string) group {
	g := group{file: f.Groups.Files[name]}
	for _, c := range f.Loaded.OfSection(name) {
		g.members = append(g.members, c.Name)
	}
	slices.Sort(g.members)
	return g
}

// NoteGroups comes with the first list of connections after pluto has listened at its start, or for us.
func (f *Facts) NoteGroups() {
	f.Groups.read = map[string]group{}
	for _, c := range f.Loaded.Connections {
		if c.Group {
			f.Groups.read[c.Name] = f.groupOf(c.Name)
		}
	}
}

// harmToGroups says why pluto would not survive reading its groups again with all their networks, or nothing.
// The replaced sections are deleted before it listens.
func (f *Facts) harmToGroups(replaced map[string]bool) string {
	changed, listHasEntries := "", false
	for _, c := range f.Loaded.Connections {
		if !c.Group || replaced[c.Name] {
			continue
		}
		now := f.groupOf(c.Name)
		listHasEntries = listHasEntries || len(now.members) > 0
		if changed == "" && f.groupChanges(c, now) {
			changed = c.Name
		}
	}
	if changed == "" || !listHasEntries {
		return ""
	}
	return fmt.Sprintf("the file or the address of policy group %q has changed, and a running pluto loses networks or aborts over that", changed)
}

// groupChanges reports whether a listen would change the group's part of pluto's list, other than by adding to the list's end.
func (f *Facts) groupChanges(c whack.Connection, now group) bool {
	was, known := f.Groups.read[c.Name]
	definedSince := len(now.members) == 0 && (!known || len(was.members) > 0)
	switch {
	case definedSince:
		return false // the networks of the latest group come last
	case now.file != was.file:
		return true
	case !slices.Equal(now.members, was.members):
		return f.Poll > 0 // before that it is the replay of a client's delete, which each new pluto would get again
	case c.Unoriented:
		// Pluto reads only the groups that it can orient. An address that it has left out at its start, it leaves out again.
		return f.Host.Changes > 0 && (f.Host.IsNew(c.Local.Host) || f.Host.IsNew(c.Remote.Host))
	}
	return len(now.members) > 0 && f.Host.Known() && f.Host.isLost(c.Local.Host)
}

// checkListen fails, with a remedy, if a listen has to wait.
func (f *Facts) checkListen() error {
	if harm := f.Host.harmOfListening(f.Loaded.Connections, f.States); harm != "" {
		return fmt.Errorf("pluto would then drop %s: put that address back where it was", harm)
	}
	if f.Host.SecretsErr != nil {
		return fmt.Errorf("pluto would then read its secrets again, and %w", f.Host.SecretsErr)
	}
	return nil
}

// planListen is for the first connection that waits for an address which has come. One listen serves them all.
func (r *round) planListen() {
	name, addr := r.facts.Host.waiter(r.facts.Loaded.Connections)
	if name == "" || r.intent.Deaf {
		return
	}
	const remedy = `connection %q waits for pluto to listen on %v, but %w, or accept the loss with "ipsec whack --listen"`
	switch harm := r.facts.checkListen(); {
	case harm != nil:
		r.plan.HeldBack = fmt.Errorf(remedy, name, addr, harm)
	case !r.options.Repair:
		r.plan.HeldBack = fmt.Errorf(`connection %q waits for pluto to listen on %v, and repairs are off: run "ipsec whack --listen"`, name, addr)
	default:
		r.plan.Actions = append(r.plan.Actions, listenOn(name, addr))
	}
}

// listenOn is the action for a connection that needs an address. It has no record, since an address is offered only once.
func listenOn(name string, addr netip.Addr) Action {
	return Action{Op: status.ActionListen, Name: name, Addr: addr, Repair: true, Reason: fmt.Sprintf("it needs the address %v, which has come", addr)}
}

// ListenForAdd is for a client's add that names an address which has come, since the client may route or initiate the connection
// before the next poll. The last poll is enough to hold back, which spares a controller a listing for each of its adds.
func (f *Facts) ListenForAdd(add whack.Request) (_ Action, needed bool) {
	action := listenOn(add.Name, f.Host.MentionedBy(add))
	action.clientWaits = true
	return action, action.Addr.IsValid() && f.checkListen() == nil
}

// ListenForGroups is for connections that pluto has just been given, in case one of them is a policy group.
func (f *Facts) ListenForGroups(names ...string) (_ Action, needed bool) {
	for _, name := range names {
		if c, _ := f.Loaded.Get(name); c.Group {
			return Action{Op: status.ActionListen, Name: name, Reason: "pluto reads a policy group's file only then"}, true
		}
	}
	return Action{}, false
}

var errNoListen = errors.New("there is no need to listen before the next poll")

// ConfirmListen has the last word on each listen, and needs facts that have just been read: older ones are enough to hold back,
// but not to go ahead. It returns the listen, or a restart in its place, or why neither is to be.
func (f *Facts) ConfirmListen(listen Action) (Action, error) {
	if listen.Addr.IsValid() && !f.Host.IsNew(listen.Addr) {
		return Action{}, errNoListen
	}
	// A pluto that is still loading has only just taken on the host's addresses and its secrets.
	if err := f.checkListen(); err != nil && f.Poll > 0 {
		return Action{}, err
	}
	harm := f.harmToGroups(nil)
	switch {
	case harm == "":
		return listen, nil
	case listen.clientWaits:
		return Action{}, errNoListen // a restart would cut off the client's request
	}
	reason := fmt.Sprintf("pluto has to listen again for connection %q, but %s", listen.Name, harm)
	return Action{Op: status.ActionRestart, Name: listen.Name, Repair: listen.Repair, Reason: reason, Cause: status.CauseReload}, nil
}

// RestartForGroups says why an edit needs a new pluto, if it defines a policy group that this one can't fill.
func (f *Facts) RestartForGroups(edit Edit, text *libreswan.Text) (reason string) {
	if !slices.ContainsFunc(edit.Defined(), func(section string) bool { return text.Of(section).IsGroup() }) {
		return ""
	}
	if harm := f.Host.harmOfListening(f.Loaded.Connections, f.States); harm != "" {
		return "pluto reads a policy group's file only when it listens, and would then drop " + harm
	}
	return f.harmToGroups(edit.Sections())
}

// EditedGroups names the policy groups that an edit leaves alone, and whose file has changed since pluto has read it.
// With a rehearsal, those are left out that have come out with the networks that pluto has.
func (f *Facts) EditedGroups(edit Edit, rehearsed *whack.Loaded) (names []string) {
	edited, asRehearsed := edit.Sections(), Facts{Loaded: rehearsed}
	for _, c := range f.Loaded.Connections {
		was, known := f.Groups.read[c.Name]
		now := f.groupOf(c.Name)
		if !c.Group || !known || edited[c.Name] || now.file == was.file {
			continue
		}
		if !rehearsed.Has(c.Name) || !slices.Equal(now.members, asRehearsed.groupOf(c.Name).members) {
			names = append(names, c.Name)
		}
	}
	return names
}
