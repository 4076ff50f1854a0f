package session

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/whack"
)

// This file finds out whether pluto takes the sections of an edit, before anything that works has to go for them.

// trialName is the name under which pluto gets a definition on trial, since it takes no second connection of one name.
const trialName = "pluto-supervisor.trial"

// A trial is the new definitions of an edit, and what has come of them.
type trial struct {
	// definitions has the requests by connection, and refusals Libreswan's words by section.
	definitions map[string][][]byte
	refusals    map[string]string
	// listed has the connections as pluto has listed them, under their true names, if that was asked for.
	listed []whack.Connection
}

func (t trial) refused(section string) bool { return t.refusals[section] != "" }

// readForTrial has addconn read sections, and refuses those that it makes nothing of or complains about.
func (s *Session) readForTrial(ctx context.Context, review pluto.Review, sections []string) trial {
	wanted := map[string]bool{}
	for _, section := range sections {
		wanted[section] = true
	}
	definitions, said := readDefinitions(ctx, s.config.Installation, s.start.Build, review.Config, wanted)
	t := trial{definitions: definitions, refusals: map[string]string{}}
	read := map[string]bool{}
	for name := range definitions {
		read[whack.Section(name)] = true
	}
	complaints := libreswan.NewComplaints(review.Warnings, said)
	for _, section := range sections {
		namesIt := slices.DeleteFunc(slices.Clone(complaints), func(line string) bool { return !strings.Contains(line, `"`+section+`"`) })
		switch {
		case len(namesIt) > 0:
			t.refusals[section] = strings.Join(namesIt, "; ")
		case !read[section] && len(complaints) > 0:
			t.refusals[section] = strings.Join(complaints[:min(len(complaints), 3)], "; ")
		case !read[section]:
			t.refusals[section] = "addconn makes no connection of it"
		}
	}
	return t
}

// try loads all definitions under other names for a moment. It fails if pluto can't be reached.
func (s *Session) try(ctx context.Context, t *trial, list bool) error {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(t.definitions)), func(name string) bool { return t.refused(whack.Section(name)) })
	if len(names) == 0 {
		return nil
	}
	var adds, deletes []whack.Request
	trueNames := map[string]string{}
	for i, name := range names {
		add, err := s.protocol.Parse(t.definitions[name][0])
		if err != nil {
			return err
		}
		alias := fmt.Sprint(trialName, ".", i)
		trueNames[alias] = name
		adds, deletes = append(adds, s.protocol.AddAs(add, alias)), append(deletes, s.protocol.Request(whack.Delete, alias, ""))
	}
	s.start.Process.BeforeLoad()
	err := s.pluto.DoAll(ctx, adds, func(i int, reply whack.Reply) {
		if reply.Err() != nil || !reply.Added() {
			t.refusals[whack.Section(names[i])] = strings.ReplaceAll(reply.Failure(), adds[i].Name, names[i])
		}
	})
	s.start.Process.AfterLoad()
	if err == nil && list {
		var listing whack.Listing
		listing, err = s.pluto.List(ctx, whack.Status)
		for _, c := range listing.Connections {
			// Libreswan 5 makes several connections of one add with subnets=.
			alias := whack.Section(c.Name)
			if name, onTrial := trueNames[alias]; onTrial {
				c.Name = name + strings.TrimPrefix(c.Name, alias)
				t.listed = append(t.listed, c)
			}
		}
	}
	if err == nil {
		err = s.pluto.DoAll(ctx, deletes, func(int, whack.Reply) {})
	}
	if err != nil {
		return err
	}
	return s.pluto.Probe(ctx) // a pluto that dies ends a reply as if it had rejected the request
}
