package converge

import (
	"errors"
	"testing"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
)

func policyGroup(name string, networks ...string) []whack.Connection {
	all := []whack.Connection{{Name: name, Group: true, Local: whack.End{Host: first}}}
	for _, network := range networks {
		all = append(all, whack.Connection{Name: name + "#" + network, Local: whack.End{Host: first}})
	}
	return all
}

// withGroups has "private" with two networks, "clear" with none, and "waiting" without its address. Another address has just come.
func withGroups() *Facts {
	f := &Facts{Poll: 1, Groups: Groups{Files: map[string]string{"private": "1", "clear": "1"}}}
	f.Host = Host{Changes: 1, host: devices{first: "eth0", late: "eth0"}, pluto: devices{first: "eth0"}}
	f.load(policyGroup("private", "10.0.1.0/24", "10.0.2.0/24"))
	f.NoteGroups()
	return f
}

func (f *Facts) load(connections []whack.Connection) {
	waiting := whack.Connection{Name: "waiting", Group: true, Unoriented: true, Local: whack.End{Host: late.Next()}}
	f.Loaded = whack.NewLoaded(append(append(policyGroup("clear"), waiting), connections...))
}

func TestARestartTakesThePlaceOfAListenThatWouldHarmAGroup(t *testing.T) {
	const listen, restart, neither = status.ActionListen, status.ActionRestart, status.Action("")
	edit := func(group string) func(*Facts) { return func(f *Facts) { f.Groups.Files[group] = "2" } }
	deleteOne := func(f *Facts) { f.load(policyGroup("private", "10.0.1.0/24")) }
	redefine := func(f *Facts) { f.load(policyGroup("private")) }
	addGroup := func(f *Facts) {
		f.load(append(policyGroup("private", "10.0.1.0/24", "10.0.2.0/24"), policyGroup("new")...))
	}
	groupsAddressComes := func(f *Facts) { f.Host.host[late.Next()] = "eth0" }
	for name, tt := range map[string]struct {
		changes []func(*Facts)
		want    status.Action
	}{
		"nothing has changed":            {nil, listen},
		"a file is edited":               {[]func(*Facts){edit("private")}, restart},
		"an empty group's file is":       {[]func(*Facts){edit("clear")}, restart},
		"a file without a group is":      {[]func(*Facts){edit("block")}, listen},
		"no group has a network to lose": {[]func(*Facts){edit("clear"), func(f *Facts) { f.load(nil) }}, listen},
		"a group is new":                 {[]func(*Facts){edit("new"), addGroup}, listen},
		"a group is defined anew":        {[]func(*Facts){edit("private"), redefine}, listen},
		"a client has deleted a network": {[]func(*Facts){deleteOne}, restart},
		"the replay has deleted it":      {[]func(*Facts){deleteOne, func(f *Facts) { f.Poll = 0 }}, listen},
		"a group's address is away":      {[]func(*Facts){func(f *Facts) { delete(f.Host.host, first) }}, restart},
		"a group's address has come":     {[]func(*Facts){groupsAddressComes}, restart},
		"pluto has left that one out":    {[]func(*Facts){groupsAddressComes, func(f *Facts) { f.Host.Changes = 0 }}, listen},
		"the secrets are not whole":      {[]func(*Facts){edit("private"), func(f *Facts) { f.Host.SecretsErr = errors.New("empty") }}, neither},
		"the address has gone again":     {[]func(*Facts){edit("private"), func(f *Facts) { delete(f.Host.host, late) }}, neither},
	} {
		f := withGroups()
		for _, change := range tt.changes {
			change(f)
		}
		have, err := f.ConfirmListen(listenOn("c", late))
		if have.Op != tt.want || (err != nil) != (tt.want == neither) || (have.Cause == status.CauseReload) != (tt.want == restart) {
			t.Errorf("%s: want %q, have %+v, %v", name, tt.want, have, err)
		}
	}
}

func TestAClientsAddIsNotCutOffByARestart(t *testing.T) {
	f := withGroups()
	f.Groups.Files["private"] = "2"
	listen, needed := f.ListenForAdd(whack.Request{Name: "c", Bytes: late.AsSlice()})
	if have, err := f.ConfirmListen(listen); !needed || err == nil {
		t.Errorf("needed: %v; have %+v", needed, have)
	}
}

func TestAnEditNeedsARestartOnlyForAGroupThatCannotBeFilled(t *testing.T) {
	text := &libreswan.Text{Sections: map[string]libreswan.Settings{
		"private": "right=%opportunisticgroup\n", "block": "right=%group\n", "c": "right=192.0.2.2\n",
	}}
	for name, tt := range map[string]struct {
		edit    Edit
		restart bool
	}{
		"another group is added":    {Edit{Added: []string{"block"}}, true},
		"a plain section is":        {Edit{Added: []string{"c"}}, false},
		"the edited file's changes": {Edit{Added: []string{"block"}, Changed: []string{"private"}}, false},
	} {
		f := withGroups()
		f.Groups.Files["private"] = "2"
		if reason := f.RestartForGroups(tt.edit, text); (reason != "") != tt.restart {
			t.Errorf("%s: have %q", name, reason)
		}
	}
}
