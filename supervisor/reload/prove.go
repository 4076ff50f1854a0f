package reload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/supervisor/session"
)

// This file is for --wait and --revert: it follows the tunnels that a reload has touched, and takes the edit back for those that don't return.

// A tunnel is a connection that was up when a reload came.
type tunnel struct {
	// name is the one that it had, and successor the connection or section that is to carry its traffic now.
	name, successor string
	peers           int
}

// tunnelsTouched leaves out those that the edit ends on purpose.
func (a *application) tunnelsTouched() (touched []tunnel) {
	successorOf, edited := a.successorOf(), a.edit.Sections()
	for _, c := range a.facts.Loaded.Connections {
		// A tunnel that is still on the bridge of an earlier reload is up too.
		section, peers := whack.Section(c.Name), len(a.facts.Found.Bridged[c.Name])
		if observed := a.facts.Found.Connections[c.Name]; observed != nil {
			peers = max(peers, len(observed.Peers))
		}
		isTouched := a.restart != "" || edited[section] || a.handover.Bridged[c.Name]
		// Only traffic brings an opportunistic tunnel back.
		if !isTouched || peers == 0 || c.Opportunistic {
			continue
		}
		t := tunnel{name: c.Name, successor: c.Name, peers: peers}
		switch isRemoved := slices.Contains(a.edit.Removed, section); {
		case isRemoved:
			t.successor = successorOf(c)
		case edited[section] && a.candidate.Rehearsed != nil:
			t.successor = cmp.Or(successorOf(c), section)
		case edited[section]:
			t.successor = section
		}
		if t.successor != "" {
			touched = append(touched, t)
		}
	}
	return touched
}

// lack says why a tunnel doesn't carry traffic on new SAs, or nothing if it does. The connections are those of its successor's section.
func (j *job) lack(t tunnel, connections []status.Connection) string {
	carries := func(c status.Connection) bool { return c.State == status.Up && c.Traffic != status.Blocked }
	// One that is named must be up. Of a whole section some must be, and all that are meant to be.
	if at := slices.IndexFunc(connections, func(c status.Connection) bool { return c.Name == status.Text(t.successor) }); at >= 0 {
		connections = connections[at : at+1]
	}
	anyCarries := slices.ContainsFunc(connections, carries)
	for _, c := range connections {
		if !carries(c) && (!anyCarries || c.Wanted || c.State == status.Bridged) {
			return c.Summary()
		}
	}
	if !anyCarries {
		return fmt.Sprintf("pluto has no connection %q", t.successor)
	}
	if e, _ := j.config.Store.Ledger.Get(t.successor); t.peers > 1 && len(e.Peers) < t.peers {
		return fmt.Sprintf("%d of the %d peers of connection %q are back", len(e.Peers), t.peers, t.successor)
	}
	return ""
}

// unproven has the tunnels that don't carry traffic on new SAs now, and why.
func (j *job) unproven() (tunnels []tunnel, reasons []status.Refusal) {
	bySection := map[string][]status.Connection{}
	for _, c := range j.config.Board.Shared().Connections {
		bySection[whack.Section(c.Name)] = append(bySection[whack.Section(c.Name)], c)
	}
	for _, t := range j.touched {
		if lack := j.lack(t, bySection[status.Text(whack.Section(t.successor))]); lack != "" {
			message := fmt.Sprintf("the tunnel of %q has no new SAs that carry its traffic after %v: %s", t.name, j.options.Wait, lack)
			tunnels, reasons = append(tunnels, t), append(reasons, status.Refusal{Name: status.Text(t.name), Message: message})
		}
	}
	return tunnels, reasons
}

// prove waits outside the reloader's turn, so that an operator can mend the edit meanwhile.
func (j *job) prove(ctx context.Context) {
	if j.applied == nil {
		return
	}
	deadline := time.Now().Add(j.options.Wait)
	if j.options.Revert {
		// The old SAs of an edited connection would end after the claim timeout, and must last until the last definition has new ones.
		sections := map[string]bool{}
		for _, t := range j.touched {
			sections[whack.Section(t.successor)] = true
		}
		j.config.Store.Keeper.Prolong(func(name string) bool { return sections[whack.Section(name)] }, j.options.Wait)
	}
	failed, reasons := j.unproven()
	for len(failed) > 0 && time.Now().Before(deadline) && j.config.Board.Shared().State != status.Stopping {
		wait.Sleep(ctx, min(100*time.Millisecond, time.Until(deadline)))
		failed, reasons = j.unproven()
	}
	if j.result.Failed = reasons; len(failed) == 0 {
		return
	}
	j.config.Log.Error("a reload has left tunnels without new SAs", "tunnels", len(failed), "first", reasons[0].Message)
	if j.options.Revert {
		j.inTurn(ctx, func() { j.refuse(j.revert(ctx, failed)) })
	}
}

// revert gives the failed tunnels their last definitions.
func (j *job) revert(ctx context.Context, failed []tunnel) error {
	ledger := j.config.Store.Ledger
	if j.config.Store.Applied.Config() != j.applied {
		return errors.New("nothing is taken back, since another reload or a restart has applied a config meanwhile")
	}
	target, sections := j.wayBack(failed)
	if len(sections) == 0 {
		return nil
	}
	// These definitions have been in force, and need no review.
	back := &job{Reloader: j.Reloader, before: j.applied}
	back.candidate.Review = pluto.Review{Config: target, Autos: libreswan.AutosTakingBack(j.candidate.Autos, sections, j.autosBefore)}
	back.refuse(back.seeThrough(ctx, func(context.Context) error { return nil }))
	back.result.Refused = slices.Concat(back.rejections, back.result.Refused)
	if err := back.result.Err(); err != nil {
		return fmt.Errorf("the edit could not be taken back: %w", err)
	}
	// What only the edit had closed, such as a mistyped subnet, is nobody's.
	ledger.RestoreClosed(sections, j.closedBefore)
	j.config.Report.KernelError(j.config.Store.Guard())
	j.config.Report.Publish()

	j.result.Reverted = status.Texts(sections)
	j.result.Lost = slices.DeleteFunc(j.result.Lost, func(lost status.Leftover) bool { return slices.Contains(j.result.Reverted, whack.Section(lost.Name)) })
	for _, section := range sections {
		j.config.Report.Note(section, status.EventReverted, "its edit has failed the wait of the reload")
	}
	j.config.Log.Warn("an edit is taken back", "sections", session.Some(sections))
	j.noteFiles(j.files, fmt.Errorf("the edit of %s is taken back, because %s", strings.Join(session.Some(j.result.Reverted), ", "), j.result.Failed[0].Message))
	return nil
}

// wayBack is the config in which those tunnels are as they were, and the sections that differ in it.
func (j *job) wayBack(failed []tunnel) (target *libreswan.Config, sections []string) {
	if j.before == nil {
		return nil, nil
	}
	then, now := j.before.Text(), j.applied.Text()
	differs := func(section string) bool { return then.Sections[section] != now.Sections[section] }
	// Any tunnel may have failed over "config setup", and that belongs to the files as a whole.
	if then.Setup != now.Setup {
		target, sections = j.before, slices.AppendSeq(slices.Collect(maps.Keys(then.Sections)), maps.Keys(now.Sections))
	}
	for _, t := range failed {
		sections = append(sections, whack.Section(t.name), whack.Section(t.successor))
	}
	slices.Sort(sections)
	sections = slices.DeleteFunc(slices.Compact(sections), func(section string) bool { return !differs(section) })
	if target != nil {
		return target, append(sections, "config setup")
	}
	return j.applied.TakingBack(sections, j.before), sections
}
