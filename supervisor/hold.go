package supervisor

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/natt"
)

// HoldConfig is what Hold needs.
type HoldConfig struct {
	Log        hclog.Logger
	KeepFor    time.Duration
	Keepalives bool
}

// Hold looks after a namespace's tunnels while their supervisor is away, until ctx ends.
func Hold(ctx context.Context, config HoldConfig) error {
	log, keepFor := config.Log, config.KeepFor
	kernel, err := xfrm.Open()
	if err != nil {
		return err
	}
	defer kernel.Close()
	hold := &natt.Hold{Prune: true, Opened: func(port xfrm.Port, _ *xfrm.EncapSocket) { log.Info("holding a NAT-T port", "port", port.String()) }}
	hold.Keepalives = keepalives(config.Keepalives, natt.HoldsPause, log)
	// Beside a daemon that binds the wildcard address as we do, our socket would take its IKE packets.
	hold.ServeStock = func() bool { return !xfrm.IKEOnWildcard() }
	log.Info("holding", "keep_for", keepFor)
	go returnMemory(ctx)
	var filter tunnelEvents
	reportWatcher := logOutages(log)
	for lastErr := ""; ctx.Err() == nil; {
		// One event is reason enough for the next round. To hear no more of them saves thousands of wakings in a large recovery.
		unchanged, noteChange := context.WithCancel(ctx)
		handle := func(event xfrm.Event) {
			if filter.takes(event) {
				noteChange()
			}
		}
		xfrm.Watch(unchanged, handle, reportWatcher)
		spent := ownCPUTime()
		limited, err := hold.Watch(kernel, keepFor, abandoned)
		if limited > 0 {
			log.Info("pluto has gone; its SAs now have a time limit", "sas", limited)
		}
		if err != nil && fmt.Sprint(err) != lastErr {
			log.Warn("can't hold everything", "error", err)
		}
		lastErr = fmt.Sprint(err)
		restAfter(ctx, ownCPUTime()-spent)
		for wait.Sleep(unchanged, time.Second) && !abandoned() {
		}
		noteChange()
	}
	return nil
}

// logOutages stands in for the status, which the hold lacks. It logs once when the watcher goes down, and once when it is back.
func logOutages(log hclog.Logger) func(error) {
	var down atomic.Bool
	return func(err error) {
		wasDown := down.Swap(err != nil)
		if err != nil && !wasDown {
			log.Warn(err.Error(), "problem", string(status.ProblemWatcher))
		} else if err == nil && wasDown {
			log.Info("changes of SAs and policies are heard again")
		}
	}
}

// abandoned needs only one look: a pluto that is just starting has no socket yet, and no SA either.
func abandoned() bool { return !xfrm.IKERunning() }

// restAfter keeps the hold to a twentieth of a core, since a pluto that brings up many tunnels needs the CPU more.
// Without a pluto, though, keepalives are due however slow the host is.
func restAfter(ctx context.Context, spent time.Duration) {
	const longestNap = 5 * time.Second
	left := 50*time.Millisecond + 20*spent
	for wait.Sleep(ctx, min(left, longestNap)) && left > longestNap && !abandoned() {
		left -= longestNap
	}
}

func ownCPUTime() time.Duration {
	var spent unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &spent) // every Linux has this clock
	return time.Duration(spent.Nano())
}

// tunnelEvents passes over the changes of others' policies, of which a network plug-in can make thousands a minute.
type tunnelEvents struct {
	mu sync.Mutex
	// last is when an SA, a guard or a bridge last changed.
	last time.Time
}

func (t *tunnelEvents) takes(event xfrm.Event) bool {
	// A tunnel's own policy looks like anybody's. It follows the SAs, once pluto has run the updown script.
	const updownTime = 10 * time.Second
	t.mu.Lock()
	defer t.mu.Unlock()
	if !whack.MayBeForeign(event.Selector) {
		t.last = time.Now()
	}
	return time.Since(t.last) < updownTime
}
