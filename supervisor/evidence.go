package supervisor

import (
	"context"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
)

func (r *realHost) inheritEvidence() {
	earlier, err := r.config.Evidence.Recoveries()
	if err != nil {
		r.config.Log.Warn("the evidence of earlier recoveries is lost", "error", err)
	}
	r.board.Inherit(earlier)
	if err := r.history.Load(); err != nil {
		r.config.Log.Warn("since when each connection has been up or down is lost", "error", err)
	}
}

// saveEvidence reports nothing. A run directory that can't be written shows by the ledger, and a warning would only add to the log.
func (r *realHost) saveEvidence() {
	if !r.lock.Gone() {
		_ = r.config.Evidence.Save(r.board.Recoveries())
		_ = r.history.Save(r.board.Shared().State == status.Stopping)
	}
}

// keepEvidenceStored doesn't wait after a recovery, since whatever has ended pluto may end us next.
func (r *realHost) keepEvidenceStored(ctx context.Context, recovered wait.Nudge) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-recovered:
		case <-time.After(wait.UntilPulse(time.Second)):
		}
		r.saveEvidence()
	}
}
