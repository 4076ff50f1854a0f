package supervisor

import (
	"context"
	"errors"
	"sync"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/xfrm"
)

// watchKernel passes on the kernel's events until ctx ends. There is a problem for as long as a watcher is down.
func (r *realHost) watchKernel(ctx context.Context, s *supervisor) {
	var mu sync.Mutex
	var xfrmErr, addressErr error
	note := func(last *error, err error) {
		mu.Lock()
		defer mu.Unlock()
		*last = err
		r.problem(status.ProblemWatcher, errors.Join(xfrmErr, addressErr))
	}
	handle := func(event xfrm.Event) {
		if event.Kind == xfrm.SAsFlushed {
			r.sasFlushed.Send()
		}
		s.kernelEvent(event)
	}
	xfrm.Watch(ctx, handle, func(err error) {
		s.host.store.Keeper.NoteDeaf(err != nil)
		note(&xfrmErr, err)
	})
	if r.config.WatchAddresses {
		xfrm.WatchAddresses(ctx, s.shared.Inbox.HostChanged, func(err error) { note(&addressErr, err) })
	}
}
