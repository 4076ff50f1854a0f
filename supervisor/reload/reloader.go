// Package reload is the way from the config's files to the applied config, from which every pluto starts.
//
// Invariants:
//   - Only a reload, an operator's restart and the supervisor's start replace the applied config, and only with files that pass.
//     A recovery reads the files only if there is no applied config that Libreswan takes.
//   - The applied config is replaced before pluto is touched. So whatever fails in the midst of the work, the next pluto ends in its state.
//   - No edit is taken back unasked, but for a section that pluto rejects after all.
package reload

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/report"
	"pluto-supervisor/supervisor/session"
)

// Config is what a Reloader needs.
type Config struct {
	session.Config
	// Watch has the files reloaded whenever they have changed.
	Watch bool
	// AwaitReady returns when pluto is ready, or why it can't start.
	AwaitReady func(context.Context) error
	// Stored fails if a change of the intent would not outlast the supervisor.
	Stored func() error
}

// A Reloader serves one reload at a time. Any goroutine may call it.
type Reloader struct {
	config Config
	// turn has a value while a reload or a look at the files is under way.
	turn chan struct{}
	// started is set once the supervisor's start has had its look at the files. Only ForPluto touches it.
	started bool
	// unrehearsed is a start that has applied an edit on addconn's word, until PutBackAfterStart has seen to it.
	unrehearsed atomic.Pointer[job]

	mu sync.Mutex
	// last is what Libreswan has made of the files when they were last read, and refusal why they are not applied.
	last    pluto.Review
	refusal error
}

// New makes a reloader.
func New(config Config) *Reloader { return &Reloader{config: config, turn: make(chan struct{}, 1)} }

// inTurn reports false if ctx ends before f has its turn.
func (r *Reloader) inTurn(ctx context.Context, f func()) bool {
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
		f()
		return true
	case <-ctx.Done():
		return false
	}
}

func (r *Reloader) isRunning() bool { return r.config.Board.Shared().State == status.Running }

// Reload returns when the files are in force, as far as Libreswan takes them, and the wait that was asked for is over.
func (r *Reloader) Reload(ctx context.Context, options status.ReloadOptions) status.Reload {
	j := &job{Reloader: r, options: options}
	// A client that hangs up must not leave the work half done. The edit may have cut its own way to this host.
	work := context.WithoutCancel(ctx)
	if options.DryRun {
		work = ctx
	} else {
		defer r.config.Board.BeginReload()()
	}
	if !r.inTurn(ctx, func() { j.run(work) }) {
		j.refuse(ctx.Err())
	}
	if options.Wait > 0 && !options.DryRun {
		j.prove(work)
	}
	if !options.DryRun && len(j.result.Refused) == 0 {
		j.refuse(r.config.Stored())
	}
	j.result.DryRun, j.result.Applied = options.DryRun, j.applied != nil
	return j.result
}

// A job is one reload, however many plutos that takes.
type job struct {
	*Reloader
	options status.ReloadOptions

	// files is the review of the files as they are. The candidate may have sections of them taken back.
	files     pluto.Review
	candidate candidate
	// before is the config that was in force when the job began, and applied the last one that the job has put in force.
	before, applied *libreswan.Config
	// autosBefore and closedBefore are what a revert goes back to.
	autosBefore  map[string]libreswan.Auto
	closedBefore []intent.Closed
	// touched has the tunnels that were up, and must be negotiated anew.
	touched []tunnel

	// result has the edit as it was first found, and the last refusals.
	result    status.Reload
	described bool
	// rejections has the sections that pluto has rejected after all, and that have been put back.
	rejections []status.Refusal
}

// refuse takes a nil error for none.
func (j *job) refuse(why error) {
	if why != nil {
		j.result.Refused = append(j.result.Refused, status.Refusal{Message: status.Text(why.Error())})
	}
}

func (j *job) run(ctx context.Context) {
	ledger := j.config.Store.Ledger
	entries := ledger.Entries()
	j.before, j.closedBefore = j.config.Store.Applied.Config(), ledger.Closed()
	j.refuse(j.seeThrough(ctx, j.readFiles))
	j.result.Refused = slices.Concat(j.rejections, j.result.Refused)
	if j.options.DryRun {
		return
	}
	j.result.Lost = report.Lost(ledger.Losses(entries, ledger.Entries()))
	refusal := j.result.Err()
	if refusal != nil {
		j.config.Log.Error("a reload has not applied all of the config", "error", refusal)
	}
	j.noteFiles(j.files, refusal)
}

// readFiles makes the files the candidate. They may have changed since the last try.
func (j *job) readFiles(ctx context.Context) (err error) {
	files, err := j.config.Installation.Files(ctx)
	if err != nil {
		j.files = pluto.Review{}
		return err
	}
	if j.applied != nil && j.files.Config.Digest() == files.Digest() {
		return nil
	}
	j.candidate, err = j.consider(ctx, files, true)
	j.files, j.result.Unchecked = j.candidate.Review, j.candidate.Unchecked
	if err != nil {
		return err
	}
	return j.checkEmptied(j.files)
}

// seeThrough gives the candidate to one pluto after another, until one has outlived the work.
func (j *job) seeThrough(ctx context.Context, choose func(context.Context) error) error {
	const tries = 6
	for range tries {
		j.result.Refused = nil
		inForce := j.config.Store.Applied.Config()
		if err := choose(ctx); err != nil {
			return err
		}
		if j.candidate.blocks(anyFault) {
			j.result.Refused = refusalsOf(j.candidate.Faults)
			return nil
		}
		if j.options.DryRun && !j.isRunning() {
			j.foresee()
			return nil
		}

		if !j.isRunning() {
			j.describeOnce(j.preview(j.candidate.Review)) // a pluto that starts meanwhile may leave nothing to find
		}
		if startErr := j.config.AwaitReady(ctx); startErr != nil {
			// The edit may be what lets a pluto start.
			if j.applied != nil || !j.commit(inForce, j.candidate.Config) {
				return startErr
			}
			continue
		}
		// A pluto that has started without an applied config has taken the files.
		if inForce == nil {
			inForce = j.config.Store.Applied.Config()
		}
		if j.offer(&application{job: j, inForce: inForce}) {
			return nil
		}
	}
	return errors.New(`pluto keeps ending under the reload: see "pluto-supervisor status"`)
}

// offer reports false if the work must be done again: pluto has ended, or a restart has applied another config meanwhile.
func (j *job) offer(a *application) (done bool) {
	order := session.Order{Work: a.run, Done: make(chan error, 1)}
	select {
	case j.config.Inbox.Orders <- order:
		return <-order.Done == nil && !a.again
	case <-time.After(time.Second):
		return false
	}
}

// commit makes next the applied config, unless that is no longer inForce.
func (j *job) commit(inForce, next *libreswan.Config) bool {
	if !j.config.Store.Applied.Replace(inForce, next) {
		return false
	}
	j.applied = next
	j.mu.Lock() // a pluto that starts for this reload must not be compared with the files as they were before it
	j.last, j.refusal = pluto.Review{Config: j.files.Config, Autos: j.files.Autos}, nil
	j.mu.Unlock()
	// The digest alone would not tell: the same files can differ from what clients have added.
	j.config.Store.Ledger.UpdateGlobals(func(g *intent.Globals) { g.Config = intent.Unsettled })
	return true
}

func (j *job) describeOnce(described status.Reload) {
	if !j.described {
		described.Refused, described.Unchecked = j.result.Refused, j.result.Unchecked
		j.result, j.described = described, true
	}
}

// foresee is a dry run that has no pluto to ask.
func (j *job) foresee() {
	j.describeOnce(j.preview(j.candidate.Review))
	edit, known := j.compare(j.candidate.Review, nil)
	j.foreseeLosses(edit)
	j.result.LostUnknown = j.result.LostUnknown || !known
	j.result.Refused = refusalsOf(j.candidate.reported())
}

// checkEmptied fails if an edit removes connections, and a file has nothing in it that had something before.
func (r *Reloader) checkEmptied(review pluto.Review) error {
	inForce := r.config.Store.Applied.Config()
	for _, file := range review.Config.Text().Blank {
		if inForce == nil || slices.Contains(inForce.Text().Blank, file) {
			continue
		}
		if edit, _ := r.compare(review, nil); len(edit.Removed) > 0 {
			return fmt.Errorf("%s is empty, as after a write that was cut short: to remove connections such as %q, put a comment in it", file, edit.Removed[0])
		}
		break
	}
	return nil
}

// pause comes after a poll that has failed. Nothing has been touched by then, so the same pluto may get the order again.
func pause(ctx context.Context) { wait.Sleep(ctx, time.Second) }
