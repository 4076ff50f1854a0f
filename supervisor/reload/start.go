package reload

import (
	"context"
	"errors"
	"fmt"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/session"
)

// This file says which config a new pluto gets.

// A Choice is that config, and what the start is for.
type Choice struct {
	session.Purpose
	Config *libreswan.Config
	// inForce is the applied config, which differs if that is of no use.
	inForce *libreswan.Config
}

// A Start is how the supervisor itself has come to run.
type Start struct {
	// Ordered is set if an operator is known to have started it. The ledger tells of a first start and of an orderly stop.
	Ordered bool
	// Awaited is set if somebody is to hear of files that don't pass, and another try will follow or is theirs to make.
	Awaited bool
}

// ForPluto calls prepare with the config that the next pluto is to get, and with another if Libreswan refuses that.
// It is for one attempt at a time. Only the first call asks how the supervisor has started.
func (r *Reloader) ForPluto(ctx context.Context, start func(context.Context) Start, prepare func(*libreswan.Config) error) (Choice, error) {
	if !r.started {
		if err := r.takeFilesAtStart(ctx, start); err != nil {
			return Choice{}, err
		}
		r.started = true
	}
	// In this order, an order to restart never goes with the config that it has replaced.
	globals := r.config.Store.Ledger.Globals()
	inForce := r.config.Store.Applied.Config()
	choice := Choice{Purpose: session.Purpose{Restart: globals.Reload}, Config: inForce, inForce: inForce}
	var err error
	if inForce != nil {
		err = prepare(inForce)
	}
	// An upgraded Libreswan may refuse what the last one took. The files are then the only hope.
	if _, refused := errors.AsType[pluto.ConfigError](err); refused || inForce == nil {
		choice.Config, err = r.config.Installation.Files(ctx)
		if errors.Is(err, pluto.ErrBeingWritten) && choice.Config != nil {
			r.config.Log.Warn("a process keeps pluto's config open for writing; starting pluto on it as it is")
			err = nil
		}
		if err == nil {
			err = prepare(choice.Config)
		}
	}
	if err != nil {
		return Choice{}, err
	}
	choice.Edit = choice.Restart || globals.Config != choice.Config.Digest()
	return choice, nil
}

func (r *Reloader) takeFilesAtStart(ctx context.Context, start func(context.Context) Start) error {
	ledger := r.config.Store.Ledger
	if r.config.Store.Applied.Config() == nil {
		return nil
	}
	how, globals := start(ctx), ledger.Globals()
	// Otherwise the last supervisor has crashed.
	if !how.Ordered && !globals.Reload && globals.Config != "" {
		return nil
	}
	err := r.TakeFiles(ctx)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil && how.Awaited:
		return err
	case err != nil:
		r.config.Log.Error("the config's files don't pass, so pluto starts on the config that was last applied", "error", err)
	}
	ledger.UpdateGlobals(func(g *intent.Globals) { g.Reload = err == nil })
	return nil
}

// TakeFiles makes the files the applied config for the next pluto, if they pass and that could start.
func (r *Reloader) TakeFiles(ctx context.Context) error {
	for {
		inForce := r.config.Store.Applied.Config()
		review, err := r.judgeForStart(ctx, inForce)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err != nil {
			r.noteFiles(review, err)
			return err
		}
		// Without an applied config, the files become that only once a pluto is ready with them.
		if inForce == nil || r.config.Store.Applied.Replace(inForce, review.Config) {
			r.noteFiles(review, nil)
			if review.Rehearsed == nil && review.Autos != nil {
				r.unrehearsed.Store(&job{Reloader: r, before: inForce, applied: review.Config, files: review, candidate: candidate{Review: review}})
			}
			return nil
		}
	}
}

func (r *Reloader) judgeForStart(ctx context.Context, inForce *libreswan.Config) (pluto.Review, error) {
	files, err := r.config.Installation.Files(ctx)
	if err != nil {
		return pluto.Review{}, err
	}
	review := pluto.Review{Config: files}
	if inForce != nil && inForce.Digest() != files.Digest() {
		// If Libreswan fails to say anything about them, it is for pluto's start to tell.
		if c, err := r.consider(ctx, files, true); err == nil {
			review = c.Review
			if c.blocks(costsAConnection) {
				return review, errorOf(c.fresh)
			}
		}
	}
	hasPlutoToLose := r.isRunning()
	if !hasPlutoToLose && inForce != nil && (review.Autos != nil || inForce.Digest() == files.Digest()) {
		return review, nil
	}
	if err := r.config.Installation.Check(ctx, files, hasPlutoToLose); err != nil {
		return review, fmt.Errorf("the next pluto could not start: %w", err)
	}
	return review, nil
}

// NoteReady comes when a pluto is ready with a choice. With served, no later restart has been ordered meanwhile.
func (r *Reloader) NoteReady(choice Choice, autos map[string]libreswan.Auto, served bool) {
	r.config.Store.Applied.Replace(choice.inForce, choice.Config)
	r.config.Store.Ledger.UpdateGlobals(func(g *intent.Globals) { g.Config, g.Reload = choice.Config.Digest(), g.Reload && !served })
	r.mu.Lock()
	isNews := r.last.Config == nil && r.refusal == nil || choice.inForce != choice.Config
	r.mu.Unlock()
	if isNews && len(choice.Config.Earlier) == 0 {
		r.noteFiles(pluto.Review{Config: choice.Config, Autos: autos}, nil)
	}
	r.showPending()
}
