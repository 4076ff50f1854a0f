package pluto

import (
	"context"
	"time"

	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/watch"
)

// This file waits for changes to Libreswan's config and programs.

func (in *installation) AwaitUpgrade(ctx context.Context, running *Build) bool {
	return in.awaitChange(ctx, in.config.Install, running.stamp)
}

func (in *installation) Mended(ctx context.Context) <-chan struct{} {
	mended, files, stamp := make(chan struct{}), in.inputs, in.inputsStamp
	go func() {
		if in.awaitChange(ctx, files, stamp) {
			close(mended)
		}
	}()
	return mended
}

func (in *installation) awaitChange(ctx context.Context, files watch.Files, stamp string) bool {
	follower := in.config.Watcher.Follow(files)
	defer follower.Close()
	_, changed := follower.Await(ctx, stamp)
	return changed
}

// awaitWhole keeps a pluto from starting on files that are only half written. A process may keep one open for good, so the wait has an end.
func (in *installation) awaitWhole(ctx context.Context, files watch.Files) {
	const patience = 10 * time.Second
	files.Stamp() // which finds the includes
	for began := time.Now(); watch.BeingWritten(files) && wait.Sleep(ctx, 20*time.Millisecond); files.Stamp() {
		if time.Since(began) > patience {
			in.config.Log.Warn("a process keeps pluto's config or secrets open for writing; starting pluto on them as they are")
			return
		}
	}
}
