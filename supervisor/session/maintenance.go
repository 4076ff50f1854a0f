package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state"
	"pluto-supervisor/supervisor/converge"
)

// This file has what a running pluto is told for the verbs suspend, resume and renew.

// RefuseSuspended answers a client that would change a suspended connection, and is empty for any other request.
func RefuseSuspended(config Config, r whack.Request) whack.Reply {
	if !r.Ops.Has(whack.Add|whack.Replace|whack.Delete|whack.Route|whack.Unroute|whack.Initiate) || !config.Store.Ledger.IsSuspended(r.Name) {
		return ""
	}
	return whack.Line(whack.CodeClientProblem, fmt.Sprintf(`pluto-supervisor: %q is suspended: run "pluto-supervisor resume" for it first`, r.Name))
}

// Unload has pluto end a section's tunnels and forget it, as if it had been removed. The ledger has it as suspended already.
func (t Turn) Unload(ctx context.Context, section string) error {
	s := t.s
	if _, err := s.listAll(ctx); err != nil {
		return err
	}
	facts, err := t.Poll(ctx)
	if err != nil {
		return err
	}
	handover := converge.PlanHandover(converge.Edit{Removed: []string{section}}, facts, func(whack.Connection) string { return "" })
	obstacle, _ := t.Obstacle(handover)
	s.loadedStale, s.toldSincePlan = true, true
	s.config.Report.KernelError(s.config.Store.Keeper.Release([]string{section}, false))
	if obstacle != "" {
		if err := t.TellPeers(ctx, handover); err != nil {
			return err
		}
		s.replacePluto(ctx, status.CauseOperator, "a suspension needs a new pluto, because "+obstacle)
		return ctx.Err()
	}
	return s.renew(ctx, handover, func() error { return nil })
}

// LoadAgain gives pluto a section that is no longer suspended, and leaves its initiate to the planner. It returns pluto's refusal.
func (t Turn) LoadAgain(ctx context.Context, section string) (refusal, err error) {
	s := t.s
	if _, err := s.listAll(ctx); err != nil || s.facts.Loaded.Has(section) {
		return nil, err
	}
	definitions := s.ownDefinitions(ctx, section)
	s.loadedStale, s.toldSincePlan = true, true
	rejected, err := t.Load(ctx, definitions)
	if err != nil {
		return nil, err
	}
	if len(definitions.Names) == 0 {
		refusal = errNoDefinition
	} else if rejected[section] != "" {
		refusal = errors.New(rejected[section])
	}
	return refusal, s.resume(ctx, []string{section})
}

// ownDefinitions is what the ledger has of a section, or else the applied config. It is empty if neither has it.
func (s *Session) ownDefinitions(ctx context.Context, section string) pluto.Definitions {
	definitions := pluto.Definitions{Requests: map[string][][]byte{}}
	for _, e := range s.config.Store.Ledger.Reach(section) {
		if e.Replayable(s.protocol.Build) {
			definitions.Names, definitions.Requests[e.Name] = append(definitions.Names, e.Name), e.Requests
		}
	}
	if len(definitions.Names) == 0 {
		definitions = Turn{s}.Read(ctx, s.start.Setup.Applied, []string{section})
	}
	return definitions
}

// presentDefinitions is for giving pluto back sections that it has now.
func (s *Session) presentDefinitions(ctx context.Context, sections []string) (pluto.Definitions, error) {
	all := pluto.Definitions{Requests: map[string][][]byte{}}
	for _, section := range sections {
		var definitions pluto.Definitions
		var err error
		if members := s.facts.Loaded.MadeOf(section); s.facts.Contacting[section] && len(members) > 0 {
			definitions, err = s.definitionsAgain(ctx, members[0].Name, true)
		} else {
			definitions = s.ownDefinitions(ctx, section)
		}
		if len(definitions.Names) == 0 {
			return all, fmt.Errorf("connection %q: %w", section, cmp.Or(err, errNoDefinition))
		}
		all = all.With(definitions)
	}
	return all, nil
}

// A Renewal is what has been begun for the verb renew.
type Renewal struct {
	// Names are the connections that are to get new SAs. Others are those of them that only share an IKE SA with the one that was asked for.
	Names, Others []string
	// Restart is why that takes a new pluto, and Refusal why nothing was done.
	Restart string
	Refusal error
}

// Renew has pluto forget a section's SAs, IKE SA included, while their traffic goes on. The planner then initiates them.
// The renewal is filled in even if it ends pluto.
func (t Turn) Renew(ctx context.Context, section string, renewal *Renewal) error {
	s := t.s
	facts, err := t.Poll(ctx)
	if err != nil {
		return err
	}
	connections := facts.Loaded.MadeOf(section)
	// One that an earlier renewal has left on its bridge is renewed again, which tries a mended key at once.
	hasTunnel := func(c whack.Connection) bool {
		return facts.IsEstablished(c) || slices.ContainsFunc(facts.Kept, func(k state.Kept) bool { return k.Name == c.Name && k.Bridged })
	}
	cannotCall := func(c whack.Connection) bool {
		return !converge.IsCallable(c) || facts.IsEstablished(c) && facts.Found.Connections[c.Name].BehindNAT
	}
	switch {
	case !slices.ContainsFunc(connections, hasTunnel):
		renewal.Refusal = fmt.Errorf(`connection %q has no SAs to renew: "pluto-supervisor status" with its name says why`, section)
		return nil
	case slices.ContainsFunc(connections, cannotCall):
		renewal.Refusal = fmt.Errorf(`only the peers of connection %q can call: have them connect again, or end their tunnels with "ipsec whack --deleteid"`, section)
		return nil
	}
	skipped, err := t.RereadSecrets(ctx)
	if err != nil {
		return err
	}
	// A key that pluto lacks would make the renewal prove the old one, or fail for nothing.
	if t.Secrets().Check() != nil {
		renewal.Refusal = errors.Join(skipped...)
		return nil //nolint:nilerr // a refusal is no failure of pluto's
	}

	handover := facts.PlanRenewal(section, connections)
	definitions, err := s.presentDefinitions(ctx, handover.Ending)
	if renewal.Refusal = err; err != nil {
		return ctx.Err()
	}
	for _, c := range facts.Loaded.Connections {
		if handover.Bridged[c.Name] && hasTunnel(c) {
			renewal.Names = append(renewal.Names, c.Name)
		}
	}
	renewal.Others = slices.DeleteFunc(slices.Clone(renewal.Names), func(name string) bool { return whack.Section(name) == section })
	if renewal.Restart, _ = t.Obstacle(handover); renewal.Restart != "" {
		s.replacePluto(ctx, status.CauseOperator, "a renewal needs a new pluto, because "+renewal.Restart)
		return ctx.Err()
	}
	return s.renew(ctx, handover, func() error {
		rejected, err := t.Load(ctx, definitions)
		for section, words := range rejected {
			renewal.Refusal = errors.Join(renewal.Refusal, fmt.Errorf("pluto no longer takes connection %q, whose traffic is on its old SAs: %s", section, words))
		}
		return err
	})
}
