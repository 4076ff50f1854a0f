// Package watch tells when a set of files has changed and is whole again.
//
// Only the files' metadata decides that. Inotify's events merely say when to look, so nothing depends on them: they miss
// mounts, and a host may have no inotify instance left. A slow look stays behind them for that.
package watch

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"
)

const (
	// Quiet is how long files must stay as they are before a change counts, since one edit may take several steps.
	Quiet = 250 * time.Millisecond
	// recheck is the time between two looks while files are changing, or while their directory is busy with others.
	recheck = 25 * time.Millisecond
)

// Files is a set of files. Which ones may depend on what they say, as with includes.
type Files interface {
	// Stamp changes when the files do.
	Stamp() string
	// Paths has the files, and patterns for filepath.Glob that more may come to match.
	Paths() []string
}

// A Watcher shares one inotify instance among its followers.
type Watcher struct {
	inotify *fsnotify.Watcher // nil if there is none to be had
	// untilSlowLook gives the time to the next look that no event has asked for.
	untilSlowLook func() time.Duration

	mu        sync.Mutex
	followers map[*Follower]bool
}

// New makes a watcher. It works even with an error, which says why it has only its slow look.
func New(untilSlowLook func() time.Duration) (*Watcher, error) {
	w := &Watcher{untilSlowLook: untilSlowLook, followers: map[*Follower]bool{}}
	inotify, err := fsnotify.NewWatcher()
	if err != nil {
		return w, fmt.Errorf("getting an inotify instance: %w", err)
	}
	w.inotify = inotify
	go w.passOnEvents()
	return w, nil
}

// Close gives the inotify instance back.
func (w *Watcher) Close() {
	if w.inotify != nil {
		w.inotify.Close()
	}
}

func (w *Watcher) passOnEvents() {
	for {
		select {
		case event, open := <-w.inotify.Events:
			if !open {
				return
			}
			w.wake(func(f *Follower) bool { return f.watched[event.Name] || f.watched[filepath.Dir(event.Name)] })
		case err := <-w.inotify.Errors:
			// Events may have been lost, and they may have been anybody's.
			w.wake(func(*Follower) bool { return err != nil })
		}
	}
}

func (w *Watcher) wake(concerned func(*Follower) bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for f := range w.followers {
		if concerned(f) {
			select {
			case f.woken <- struct{}{}:
			default:
			}
		}
	}
}

// setWatched has inotify watch those paths for a follower, in place of its earlier ones.
func (w *Watcher) setWatched(f *Follower, paths map[string]bool) {
	if w.inotify == nil {
		return
	}
	w.mu.Lock()
	before := f.watched
	f.watched, w.followers[f] = paths, true
	if paths == nil {
		delete(w.followers, f)
	}
	var unwanted []string
	for path := range before {
		if !w.anyWatches(path) {
			unwanted = append(unwanted, path)
		}
	}
	w.mu.Unlock()
	for _, path := range unwanted {
		_ = w.inotify.Remove(path) // it may have gone along with its file
	}
	// All are added again, since a path may lead to another file by now. The slow look sees to those that can't be.
	for path := range paths {
		_ = w.inotify.Add(path)
	}
}

func (w *Watcher) anyWatches(path string) bool {
	for f := range w.followers {
		if f.watched[path] {
			return true
		}
	}
	return false
}

// A Follower follows one set of files, for one goroutine.
type Follower struct {
	watcher *Watcher
	files   Files
	woken   chan struct{}
	watched map[string]bool // under the watcher's lock
}

// Follow begins to follow files, until Close.
func (w *Watcher) Follow(files Files) *Follower {
	return &Follower{watcher: w, files: files, woken: make(chan struct{}, 1)}
}

// Close ends the follower's watches.
func (f *Follower) Close() { f.watcher.setWatched(f, nil) }

// Await returns the files' stamp once it differs from known, has stayed the same for Quiet, and no file is being written.
// It reports false if ctx ends first.
func (f *Follower) Await(ctx context.Context, known string) (stamp string, ok bool) {
	var since time.Time
	for woken := true; ctx.Err() == nil; {
		now := f.files.Stamp()
		changed := now != stamp || since.IsZero()
		if changed {
			stamp, since = now, time.Now()
		}
		if changed || woken {
			f.watcher.setWatched(f, pathsToWatch(f.files.Paths()))
		}
		settled := stamp != known && time.Since(since) >= Quiet
		if settled && !BeingWritten(f.files) {
			return stamp, true
		}
		// A change that came before its watch did has raised no event, so one more look follows each that found something.
		woken = f.pause(ctx, changed || stamp != known, settled)
	}
	return "", false
}

// pause waits for the next look, and reports whether an event has asked for it.
func (f *Follower) pause(ctx context.Context, unsettled, beingWritten bool) (woken bool) {
	wait := f.watcher.untilSlowLook()
	if beingWritten {
		wait = Quiet // closing a file raises no event that fsnotify passes on
	} else if unsettled {
		wait = recheck
	}
	select {
	case <-ctx.Done():
	case <-time.After(wait):
	case <-f.woken:
		time.Sleep(recheck)
		return true
	}
	return false
}
