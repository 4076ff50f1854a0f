package xfrm

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/mdlayher/netlink"
	"github.com/mdlayher/netlink/nltest"
	"golang.org/x/sys/unix"
)

func TestAWatcherOutlastsItsSocket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		// Each opening and each reading takes the next of these.
		results := []error{unix.EMFILE, nil, nil, unix.ENOBUFS, unix.EIO, unix.EMFILE, nil, nil}
		next := func() (err error) {
			if len(results) == 0 {
				cancel()
				return ctx.Err()
			}
			err, results = results[0], results[1:]
			return err
		}
		receive := func([]netlink.Message) ([]netlink.Message, error) { return []netlink.Message{{}}, next() }
		story := make(chan string, 100)
		watcher{
			open:   func() (*netlink.Conn, error) { return nltest.Dial(receive), next() },
			handle: func(netlink.Message) { story <- "event" },
			lost:   func() { story <- "lost" },
			report: func(err error) {
				if errno, down := errors.AsType[unix.Errno](err); down {
					story <- unix.ErrnoName(errno)
				} else {
					story <- "up"
				}
			},
		}.start(ctx)
		time.Sleep(time.Minute)

		var have []string
		for len(story) > 0 {
			have = append(have, <-story)
		}
		want := []string{"EMFILE", "lost", "up", "event", "lost", "EIO", "lost", "EMFILE", "lost", "up", "event"}
		if diff := cmp.Diff(want, have); diff != "" {
			t.Error(diff)
		}
	})
}
