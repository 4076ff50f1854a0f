package supervisor

import (
	"context"
	"errors"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/supervisor/report"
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
		storeErr := storeGuards(s.host, s.shared.Report)
		if retry = nil; !done || storeErr != nil {
			retry = time.After(retryAfter)
		}
		took := time.Since(began)
		changed, rested = nil, time.After(20*took)
		wait.Sleep(ctx, min(3*took, retryAfter)) // our own deletes are hits too
	}
}

// storeGuards stores the applied config too. It does nothing without a state directory. An error is in the status too.
func storeGuards(h host, reporter *report.Reporter) error {
	if h.lasting == nil {
		return nil
	}
	err := errors.Join(h.lasting.Save(h.store.Ledger), h.store.Applied.Keep(h.store.Ledger.Globals().Config))
	reporter.Problem(status.ProblemStateDir, errors.Join(h.lasting.Damage(), h.store.Applied.Damage(), err))
	return err
}
