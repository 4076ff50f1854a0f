package reload

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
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

// Follow returns when ctx ends.
func (r *Reloader) Follow(ctx context.Context) {
	// The first pluto may well start with the files as they are.
	for shown := r.config.Board.Shared(); shown.State != status.Running && shown.Pluto.Error == ""; shown = r.config.Board.Shared() {
		if !wait.Sleep(ctx, wait.UntilPulse(time.Second)) {
			return
		}
	}
	unlessStopping(ctx, func() { _ = r.PutBackAfterStart(ctx) }) // the status has the error
	for known, pending := "", false; ctx.Err() == nil; {
		stamp, edited := r.awaitEdit(ctx, known, pending)
		switch {
		case !edited:
		case r.config.Store.Applied.Config() == nil:
			wait.Sleep(ctx, wait.UntilPulse(time.Second)) // the next pluto takes the files
			continue
		case !r.config.Watch || known == "" && r.areApplied(ctx):
			var took atomic.Int64 // the work may outlast a stop
			r.inTurn(ctx, func() {
				began := time.Now()
				r.look(ctx)
				took.Store(int64(time.Since(began)))
			})
			wait.Sleep(ctx, min(4*time.Duration(took.Load()), time.Minute)) // a controller may rewrite a long config all the time
		case !r.staysAsItIs(ctx, stamp):
			continue
		default:
			unlessStopping(ctx, func() { r.Reload(ctx, status.ReloadOptions{}) })
		}
		if edited {
			known = stamp
		}
		r.inTurn(ctx, func() { pending = r.showPending() })
	}
}

// awaitEdit also returns when it is time to look at a pending edit again.
func (r *Reloader) awaitEdit(ctx context.Context, known string, pending bool) (stamp string, edited bool) {
	if pending {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, recheckPending)
		defer cancel()
	}
	return r.config.Installation.AwaitEdit(ctx, known)
}

func (r *Reloader) areApplied(ctx context.Context) bool {
	files, err := r.config.Installation.Files(ctx)
	applied := r.config.Store.Applied.Config()
	return err == nil && applied != nil && files.Digest() == applied.Digest()
}

// look has addconn read the files, unless a reload or a start has heard of just these from pluto too, and so knows more.
func (r *Reloader) look(ctx context.Context) {
	files, err := r.config.Installation.Files(ctx)
	r.mu.Lock()
	isKnown := err == nil && r.last.Config != nil && r.last.Config.Digest() == files.Digest()
	r.mu.Unlock()
	var c candidate
	if err == nil && !isKnown {
		c, err = r.consider(ctx, files, false)
	}
	if isKnown || errors.Is(err, pluto.ErrBeingWritten) || ctx.Err() != nil { // another look follows the writing
		return
	}
	if err == nil {
		err = errors.Join(errorOf(c.fresh), r.checkEmptied(c.Review))
	}
	r.noteFiles(c.Review, err)
}

// staysAsItIs waits for as long as the edit calls for, and reports whether the files still have that stamp.
func (r *Reloader) staysAsItIs(ctx context.Context, stamp string) bool {
	r.config.Board.Update(func(f *health.Facts) { f.Unapplied = "an edit of the config is about to be applied" })
	installation, patience := r.config.Installation, settleEdit
	if files, err := installation.Files(ctx); err == nil {
		if review, _ := installation.Review(ctx, files, pluto.Depth{}); len(r.preview(review).Removed) > 0 {
			patience = settleRemoval
		}
	}
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	installation.AwaitEdit(waiting, stamp)
	return ctx.Err() == nil && installation.Stamp() == stamp
}

// unlessStopping doesn't wait for work that needs the loop after that has ended. The stop ends such work.
func unlessStopping(ctx context.Context, work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	select {
	case <-done:
	case <-ctx.Done():
	}
}

// noteFiles takes the latest word on the files. The review has no config if they could not be read.
func (r *Reloader) noteFiles(review pluto.Review, refusal error) {
	r.mu.Lock()
	r.last, r.refusal = pluto.Review{Config: review.Config, Autos: review.Autos}, refusal
	r.mu.Unlock()
	r.showPending()
}

// showPending makes the status say how the files differ from what pluto has, and reports whether they do.
func (r *Reloader) showPending() (pending bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	applied := r.config.Store.Applied.Config()
	areApplied := r.last.Config != nil && applied != nil && r.last.Config.Digest() == applied.Digest()
	var problem error
	switch {
	case applied == nil: // the status says why pluto can't start
	case areApplied && r.config.Store.Ledger.Globals().Config != applied.Digest(): // a pluto is about to have them
	case r.refusal != nil && !areApplied:
		problem = fmt.Errorf("pluto runs on the config that was last applied, and not on the files as they are now: %w", r.refusal)
	case r.last.Config != nil:
		if differences := sumUp(r.preview(r.last)); differences != "" {
			problem = fmt.Errorf(`the config differs from what pluto has (%s): run %s`, differences, status.Command("reload", status.OwnUnit()))
		}
	}
	r.config.Report.Problem(status.ProblemConfig, problem)
	// With --watch-config, the files are what is asked for.
	r.config.Board.Update(func(f *health.Facts) {
		if f.Unapplied = ""; problem != nil && r.config.Watch {
			f.Unapplied = strings.ReplaceAll(problem.Error(), "\n", "; ")
		}
	})
	return problem != nil
}
