package watch

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// A glob is the files that match a pattern.
type glob string

func (g glob) Stamp() string { return Stamp(g.Paths()) }

func (g glob) Paths() []string {
	matches, _ := filepath.Glob(string(g))
	return append(matches, string(g))
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// follow reports each change of the files. It returns once the follower waits, so that only an event or the slow look wakes it.
func follow(t *testing.T, withInotify bool, files Files) <-chan string {
	t.Helper()
	idle := make(chan struct{}, 2)
	w := &Watcher{untilSlowLook: func() time.Duration { return 50 * time.Millisecond }}
	if withInotify {
		var err error
		w, err = New(func() time.Duration {
			select {
			case idle <- struct{}{}:
			default:
			}
			return time.Hour
		})
		must(t, err)
		t.Cleanup(w.Close)
	}
	changes := make(chan string, 100)
	known := files.Stamp()
	go func(ctx context.Context) {
		follower := w.Follow(files)
		defer follower.Close()
		for ok := true; ok; {
			if known, ok = follower.Await(ctx, known); ok {
				changes <- known
			}
		}
	}(t.Context())
	if withInotify {
		<-idle
		<-idle
	}
	return changes
}

func wantChange(t *testing.T, changes <-chan string, files Files) {
	t.Helper()
	select {
	case stamp := <-changes:
		if stamp != files.Stamp() {
			t.Error("the change is not the last one")
		}
	case <-time.After(time.Minute):
		t.Fatal("the change went unseen")
	}
}

func TestEveryKindOfChangeIsSeen(t *testing.T) {
	write := func(path string) error {
		return errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(path), 0o600))
	}
	for name, change := range map[string]func(dir string) error{
		"written in place":    func(dir string) error { return write(dir + "/etc/d/plain.secrets") },
		"removed":             func(dir string) error { return os.Remove(dir + "/etc/d/plain.secrets") },
		"another match":       func(dir string) error { return write(dir + "/etc/d/new.secrets") },
		"behind its symlinks": func(dir string) error { return write(dir + "/volume/..1/psk") },
		"the directory is new": func(dir string) error {
			return errors.Join(os.Rename(dir+"/etc/d", dir+"/old"), write(dir+"/etc/d/a.secrets"))
		},
		"as Kubernetes swaps": func(dir string) error {
			return errors.Join(write(dir+"/volume/..2/psk"), os.Symlink("..2", dir+"/volume/..next"), os.Rename(dir+"/volume/..next", dir+"/volume/..data"))
		},
	} {
		for way, withInotify := range map[string]bool{"by inotify alone": true, "without inotify": false} {
			t.Run(name+", "+way, func(t *testing.T) {
				t.Parallel()
				dir := t.TempDir()
				must(t, write(dir+"/etc/d/plain.secrets"), write(dir+"/volume/..1/psk"), os.Symlink("..1", dir+"/volume/..data"),
					os.Symlink("..data/psk", dir+"/volume/psk"), os.Symlink(dir+"/volume/psk", dir+"/etc/d/linked.secrets"))
				files := glob(dir + "/etc/d/*.secrets")
				changes := follow(t, withInotify, files)
				must(t, change(dir))
				wantChange(t, changes, files)
			})
		}
	}
}

func TestAFileThatIsBeingWrittenIsNoChangeYet(t *testing.T) {
	files := glob(t.TempDir() + "/psk")
	changes := follow(t, true, files)
	file, err := os.Create(string(files))
	must(t, err)
	_, err = file.WriteString("the first half")
	must(t, err)
	select {
	case <-changes:
		t.Fatal("half a file counts as a change")
	case <-time.After(4 * Quiet):
	}
	must(t, file.Close())
	wantChange(t, changes, files)
}
