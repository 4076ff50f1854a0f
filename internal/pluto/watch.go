package pluto

import (
	"context"
	"time"

	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/watch"
)

// This file waits for changes to Libreswan's config and programs.

func (in *installation) AwaitUpgrade(ctx context.Context, running *Build) bool {
	_, changed := in.awaitChange(ctx, in.config.Install, running.stamp)
	return changed
}

func (in *installation) Mended(ctx context.Context) <-chan struct{} {
	mended, files, stamp := make(chan struct{}), in.inputs, in.inputsStamp
	go func() {
		if _, changed := in.awaitChange(ctx, files, stamp); changed {
			close(mended)
		}
	}()
	return mended
}

func (in *installation) awaitChange(ctx context.Context, files watch.Files, known string) (stamp string, changed bool) {
	follower := in.config.Watcher.Follow(files)
	defer follower.Close()
	return follower.Await(ctx, known)
}

// awaitWholeForStart keeps a pluto from starting on files that are only half written.
func (in *installation) awaitWholeForStart(ctx context.Context, files watch.Files) {
	if !awaitWhole(ctx, files) && ctx.Err() == nil {
		in.config.Log.Warn("a process keeps pluto's secrets open for writing; starting pluto on them as they are")
	}
}

// awaitWhole reports whether no process has the files open for writing. One may keep a file open for good, so the wait has an end.
func awaitWhole(ctx context.Context, files watch.Files) bool {
	const patience = 10 * time.Second
	for began := time.Now(); time.Since(began) < patience; {
		files.Stamp() // which finds the includes
		if !watch.BeingWritten(files) {
			return true
		}
		if !wait.Sleep(ctx, 20*time.Millisecond) {
			break
		}
	}
	return false
}
