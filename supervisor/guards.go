package supervisor

import (
	"context"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
)

// keepClosed has the guards follow the intent and the kernel's events, and stores them for the next boot.
// It has its own goroutine: neither a busy pluto nor a missing one may hold that up.
func (s *supervisor) keepClosed(ctx context.Context) {
	const retryAfter = time.Second
	store := s.host.store
	var retry <-chan time.Time
	// Until it has rested, only a guard that may be missing wakes it. A burst of requests would keep it busy otherwise.
	changed, rested := store.Ledger.GuardsChanged(), (<-chan time.Time)(nil)
	for hit := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-rested:
			changed, rested = store.Ledger.GuardsChanged(), nil
			continue
		case <-s.guardsHit:
			hit = true
		case <-changed:
		case <-retry:
		}

		began := time.Now()
		done, err := store.Keeper.Guard(hit)
		s.shared.Report.KernelError(err)
		hit = hit && err != nil
		storeErr := s.host.storeGuards()
		s.shared.Report.Problem(status.ProblemStateDir, storeErr)
		if retry = nil; !done || storeErr != nil {
			retry = time.After(retryAfter)
		}
		took := time.Since(began)
		changed, rested = nil, time.After(20*took)
		wait.Sleep(ctx, min(3*took, retryAfter)) // our own deletes are hits too
	}
}

// storeGuards does nothing without a state directory.
func (h host) storeGuards() error {
	if h.lasting == nil {
		return nil
	}
	return h.lasting.Save(h.store.Ledger)
}
