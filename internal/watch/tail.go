package watch

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/bounded"
)

// A Tail reads what one writer adds to a log file that it keeps open, for one goroutine.
//
// It stays with the file that it has opened, wherever a rotation moves that, since so does the writer.
// When the file is emptied, it begins again.
type Tail struct {
	follower *Follower
	path     string
	file     *os.File
	offset   int64
	// before has the bytes that come before offset. Once they differ, the file has been emptied, even if it is as long again by now.
	before []byte
}

const remembered = 64

// Tail comes before the writer's start, and passes over what the file has by then. The file need not exist yet.
func (w *Watcher) Tail(path string) *Tail {
	t := &Tail{follower: w.Follow(nil), path: path}
	if t.open() {
		if info, err := t.file.Stat(); err == nil {
			t.offset = info.Size()
			t.before = t.readBefore(min(remembered, int(t.offset)))
		}
	}
	return t
}

// open leaves devices and pipes alone: reading would take their lines from whoever they are for.
func (t *Tail) open() bool {
	if t.file != nil {
		return true
	}
	if info, err := os.Stat(t.path); err == nil && info.Mode().IsRegular() {
		t.file, _ = bounded.Open(t.path, os.O_RDONLY, 0) // it is tried again at the next look
	}
	return t.file != nil
}

func (t *Tail) readBefore(length int) []byte {
	data := make([]byte, length)
	n, _ := t.file.ReadAt(data, t.offset-int64(length)) // a file that has shrunk gives less
	return data[:n]
}

// ReadNew fills p with as much as is new, and reports whether that begins the file anew.
func (t *Tail) ReadNew(p []byte) (n int, anew bool) {
	if !t.open() {
		return 0, false
	}
	if anew = !bytes.Equal(t.before, t.readBefore(len(t.before))); anew {
		t.offset, t.before = 0, nil
	}
	if t.offset == 0 {
		// A writer that doesn't append goes on at its old place in the emptied file, behind a hole.
		t.offset, _ = t.file.Seek(0, unix.SEEK_DATA)
	}
	n, _ = t.file.ReadAt(p, t.offset) // after an error there is nothing new for now
	t.offset += int64(n)
	t.before = append(t.before, p[max(0, n-remembered):n]...)
	t.before = t.before[max(0, len(t.before)-remembered):]
	return n, anew
}

// Await returns when it is worth reading again, or ctx ends.
func (t *Tail) Await(ctx context.Context) {
	f := t.follower
	paths := pathsToWatch([]string{t.path})
	if t.file != nil {
		// This leads inotify to the file itself, whatever its name is by now.
		paths = map[string]bool{fmt.Sprint("/proc/self/fd/", t.file.Fd()): true}
	}
	f.watcher.setWatched(f, paths)
	if t.hasNews() { // which has come before the watch
		return
	}
	select {
	case <-ctx.Done():
	case <-f.woken:
	case <-time.After(f.watcher.untilSlowLook()):
	}
}

func (t *Tail) hasNews() bool {
	if t.file == nil {
		return t.open()
	}
	n, _ := t.file.ReadAt(make([]byte, 1), t.offset)
	return n > 0
}

// Close ends the watch.
func (t *Tail) Close() {
	t.follower.Close()
	t.file.Close()
}
