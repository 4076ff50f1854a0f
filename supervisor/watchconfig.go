package supervisor

import (
	"context"
	"errors"
	"time"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/supervisor/session"
)

// This file follows the config's files: to show an edit as pending, and with --watch-config to apply it.

const (
	// A program may write a file in several steps and close it in between, or delete it and make it anew. So the files must stay
	// as they are for settleEdit before they are applied unasked, and for settleRemoval if that would remove connections.
	settleEdit    = 2 * time.Second
	settleRemoval = 10 * time.Second
	// recheckPending is how soon it shows that clients have applied a pending edit by their own requests.
	recheckPending = time.Second
)

// follow returns when ctx ends.
func (r *reloader) follow(ctx context.Context, apply bool) {
	installation := r.shared.Installation
	for known, pending := "", false; ctx.Err() == nil; {
		stamp, edited := r.awaitEdit(ctx, known, pending)
		switch {
		case !edited || stamp == installation.Accepted():
			pending = r.inTurn(ctx, r.showPending)
		case !r.isRunning():
			// The next pluto may well start with these files.
			wait.Sleep(ctx, wait.UntilPulse(time.Second))
			continue
		case apply && !r.staysAsItIs(ctx, stamp):
			continue
		case apply:
			r.reloadUnlessStopping(ctx)
			pending = r.inTurn(ctx, r.showPending)
		default:
			var took time.Duration
			pending = r.inTurn(ctx, func() bool {
				defer func(began time.Time) { took = time.Since(began) }(time.Now())
				return r.look(ctx)
			})
			wait.Sleep(ctx, min(4*took, time.Minute)) // a controller may rewrite a long config all the time
		}
		if edited {
			known = stamp
		}
	}
}

// awaitEdit also returns when it is time to look at a pending edit again.
func (r *reloader) awaitEdit(ctx context.Context, known string, pending bool) (stamp string, edited bool) {
	if pending {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, recheckPending)
		defer cancel()
	}
	return r.shared.Installation.AwaitEdit(ctx, known)
}

func (r *reloader) inTurn(ctx context.Context, f func() bool) bool {
	if !r.takeTurn(ctx) {
		return false
	}
	defer r.endTurn()
	return f()
}

// look reviews the files, and reports whether they differ from what pluto has.
func (r *reloader) look(ctx context.Context) (pending bool) {
	if r.shared.Installation.Text().Stamp == r.reloaded {
		return r.showPending() // the reload has heard from pluto too, and so knows more
	}
	r.last, r.refusal = r.shared.Installation.Review(ctx)
	if errors.Is(r.refusal, pluto.ErrBeingWritten) || ctx.Err() != nil {
		r.refusal = nil // another look follows the writing
	}
	return r.showPending()
}

// staysAsItIs waits for as long as the edit calls for, and reports whether the files still have that stamp.
func (r *reloader) staysAsItIs(ctx context.Context, stamp string) bool {
	installation, patience := r.shared.Installation, settleEdit
	if review, err := installation.Review(ctx); err == nil {
		if preview, _ := session.Preview(r.shared.Store.Ledger, review); len(preview.Removed) > 0 {
			patience = settleRemoval
		}
	}
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	installation.AwaitEdit(waiting, stamp)
	return ctx.Err() == nil && installation.Text().Stamp == stamp
}

// reloadUnlessStopping doesn't wait for a reload that needs the loop after that has ended. The stop ends such a reload.
func (r *reloader) reloadUnlessStopping(ctx context.Context) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		r.reload(ctx, false)
	}()
	select {
	case <-done:
	case <-ctx.Done():
	}
}
