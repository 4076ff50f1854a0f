package supervisor

import (
	"context"
	"errors"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/watch"
)

// This file acts on changes to Libreswan's config and programs.

var errUpgraded = errors.New(`Libreswan's programs have changed since pluto started: run "pluto-supervisor restart", which keeps the traffic`) //nolint:staticcheck // a name

// watchPrograms raises a problem once the installed programs are no longer the running pluto's.
func (l *life) watchPrograms(ctx context.Context) {
	follower := l.watcher.Follow(l.Install)
	defer follower.Close()
	if _, changed := follower.Await(ctx, l.build.stamp); changed {
		l.problem(health.ProblemUpgrade, errUpgraded)
	}
}

// awaitMending returns a channel that is closed once files no longer have that stamp, unless stop is called first.
func (s *supervisor) awaitMending(ctx context.Context, files watch.Files, stamp string) (mended <-chan struct{}, stop func()) {
	ctx, stop = context.WithCancel(ctx)
	changed := make(chan struct{})
	go func() {
		follower := s.watcher.Follow(files)
		defer follower.Close()
		if _, ok := follower.Await(ctx, stamp); ok {
			close(changed)
		}
	}()
	return changed, stop
}

// awaitWhole keeps a pluto from starting on files that are only half written. A process may keep one open for good, so the wait has an end.
func (l *life) awaitWhole(files watch.Files) {
	const patience = 10 * time.Second
	files.Stamp() // which finds the includes
	for began := time.Now(); watch.BeingWritten(files) && sleep(l.ctx, 20*time.Millisecond); files.Stamp() {
		if time.Since(began) > patience {
			l.Log.Warn("a process keeps pluto's config or secrets open for writing; starting pluto on them as they are")
			return
		}
	}
}
