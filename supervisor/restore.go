package supervisor

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/xfrm"
)

// acrossFlush runs f, in which pluto flushes XFRM. With --preserve=restore it then puts everything back, foreign state too.
func (l *life) acrossFlush(f func()) {
	if l.preserve != PreserveRestore {
		f()
		return
	}
	l.keeper.Pause(func() {
		backup, err := l.kernel.Save()
		defer backup.Wipe()
		l.saFlushed.clear()
		// Whatever was saved, and however the life goes, the curtain must come up again.
		ctx := context.WithoutCancel(l.ctx)
		curtainErr := runNft(ctx, l.Install.Reaper, xfrm.Curtain(backup.Policies, l.hold.Ports()))
		l.refreshingBackup(backup, f)
		err = errors.Join(err, l.kernel.Restore(backup))
		if curtainErr == nil {
			err = errors.Join(err, runNft(ctx, l.Install.Reaper, xfrm.LiftCurtain))
		} else {
			err = errors.Join(err, fmt.Errorf("packets may have left unprotected after the flush: %w: install nftables", curtainErr))
		}
		if err != nil {
			err = fmt.Errorf("restoring the kernel's state: %w", err)
		}
		l.problem(health.ProblemRestore, err)
	})
}

// refreshingBackup runs f, and keeps the backup's sequence numbers recent meanwhile.
func (l *life) refreshingBackup(backup *xfrm.Backup, f func()) {
	const leastPause = 25 * time.Millisecond
	ctx, stop := context.WithCancel(context.Background())
	var refreshing sync.WaitGroup
	refreshing.Go(func() {
		for pause := time.Duration(0); sleep(ctx, pause); {
			began := time.Now()
			l.kernel.Refresh(backup)
			pause = max(leastPause, 2*time.Since(began))
		}
	})
	f()
	stop()
	refreshing.Wait()
}

// replaceLeftoverCurtain is for a supervisor that was killed between pluto's flush and the restore. The SAs and policies are
// lost, and only its curtain keeps their traffic from leaving in the clear. So guards must stand before that is lifted.
func (s *supervisor) replaceLeftoverCurtain(ctx context.Context) {
	keys, there := xfrm.LeftoverCurtain()
	if !there {
		return
	}
	s.Log.Warn("the last supervisor ended while it waited for pluto's flush; guarding its selectors again", "selectors", len(keys))
	err := s.keeper.GuardAgain(keys)
	if err == nil {
		err = runNft(ctx, s.Install.Reaper, xfrm.LiftCurtain)
	}
	if err != nil {
		s.problem(health.ProblemRestore, fmt.Errorf("the nftables table pluto-supervisor is left over, and drops unprotected traffic: %w", err))
	}
}

// awaitFlush returns once a starting pluto has flushed, or never will. Any answer of its proves that the flush is over.
func (l *life) awaitFlush() {
	ctx, cancel := context.WithCancel(l.ctx)
	defer cancel()
	answered := make(chan struct{})
	go func() {
		if l.awaitAnswer(ctx) {
			close(answered)
		}
	}()
	select {
	case <-l.saFlushed:
	case <-answered:
	case <-l.child.Done():
	}
}

// runNft hands nft its script in memory, which works when the run directory is full or gone.
func runNft(ctx context.Context, reaper *proc.Reaper, script string) error {
	nft, err := proc.Find("nft")
	if err != nil {
		return err
	}
	file, err := proc.MemoryFile()
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err = file.WriteString(script); err == nil {
		_, err = reaper.Run(ctx, nft, "-f", proc.PathOf(file))
	}
	return err
}
