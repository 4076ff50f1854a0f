package reload

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
	"pluto-supervisor/supervisor/session"
)

// This file gives a candidate to a running pluto, or has that replaced if it can't take it.

// An application is a job's turn with one pluto.
type application struct {
	*job
	// inForce is the applied config that the candidate was judged against.
	inForce *libreswan.Config
	// again is set if the job needs another turn.
	again bool

	turn     session.Turn
	facts    converge.Facts
	edit     converge.Edit
	handover converge.Handover
	// routeOwners are the connections whose routes may go with their old definitions.
	routeOwners []string
	// groups has the policy groups whose file has other networks than pluto, and restart says why it takes a new pluto.
	groups  []string
	restart string
}

func (a *application) run(ctx context.Context, turn session.Turn) error {
	var err error
	a.turn = turn
	if a.facts, err = turn.Poll(ctx); err != nil {
		a.again = true
		pause(ctx)
		return ctx.Err()
	}
	a.decide()
	if nickname := turn.ReplacedCertificate(ctx); nickname != "" {
		a.restart = cmp.Or(a.restart, fmt.Sprintf("the certificate %q has changed in the NSS database", nickname))
	}
	if err := a.check(ctx); err != nil {
		if ctx.Err() != nil { // pluto has ended, and the check with it
			return ctx.Err()
		}
		if !a.described {
			a.result = status.Reload{Unchecked: a.result.Unchecked}
		}
		a.refuse(err)
		return nil
	}
	a.describe()
	if a.options.DryRun {
		a.edit.Changed = slices.Concat(a.edit.Changed, a.groups)
		a.foreseeLosses(a.edit)
		a.result.Refused = refusalsOf(a.candidate.reported())
		a.refuse(turn.Secrets().Check())
		return nil
	}

	if a.applied == nil {
		a.autosBefore, a.touched = turn.Setup().Autos, a.tunnelsTouched()
	}
	if a.again = !a.commit(a.inForce, a.candidate.Config); a.again {
		return nil
	}
	return a.carryOut(ctx)
}

func (a *application) carryOut(ctx context.Context) error {
	turn := a.turn
	skipped, err := turn.RereadSecrets(ctx)
	if err != nil {
		return err
	}
	turn.Begin()
	if a.restart != "" {
		a.handover.PrepareRestart(a.routeOwners, a.facts)
		if err := turn.TellPeers(ctx, a.handover); err != nil {
			return err
		}
		a.again = true
		turn.ReplacePluto(ctx, a.restart)
		return nil
	}

	// A revert has no definitions yet.
	definitions := a.candidate.Definitions.Of(a.edit.Sections())
	defined := definitions.Sections()
	definitions = definitions.With(turn.Read(ctx, a.applied, slices.DeleteFunc(a.edit.Defined(), func(section string) bool { return defined[section] })))
	if err := turn.LetGo(ctx, a.handover); err != nil {
		return err
	}
	rejected, err := turn.Load(ctx, definitions)
	if err != nil {
		return err
	}
	restored, err := a.putBack(ctx, rejected)
	if err != nil {
		return err
	}
	if err := turn.Finish(ctx, a.applied, a.candidate.Autos, a.edit, definitions, slices.Concat(a.handover.Siblings, restored)); err != nil {
		return err
	}
	a.config.Store.Ledger.UpdateGlobals(func(g *intent.Globals) { g.Config = a.applied.Digest() })

	// The running pluto has had the last word on the secrets.
	lacking := slices.DeleteFunc(a.candidate.reported(), func(f status.Fault) bool { return f.Kind == status.FaultSecret })
	a.result.Refused = append(a.result.Refused, refusalsOf(lacking)...)
	for _, secret := range skipped {
		a.refuse(secret)
	}
	return nil
}
