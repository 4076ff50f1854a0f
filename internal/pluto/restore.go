package pluto

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/xfrm"
)

// acrossFlush runs f, in which pluto flushes XFRM. With --preserve=restore it then puts everything back, foreign state too.
func (p *process) acrossFlush(ctx context.Context, f func()) {
	if p.preserve != PreserveRestore {
		f()
		return
	}
	p.config.Pause(func() {
		backup, err := p.config.Kernel.Save()
		defer backup.Wipe()
		p.config.SAsFlushed.Clear()
		// Whatever was saved, and however the start goes, the curtain must come up again.
		ctx := context.WithoutCancel(ctx)
		curtainErr := runNft(ctx, p.config.Install.Reaper, xfrm.Curtain(backup.Policies, p.config.HeldPorts()))
		p.refreshingBackup(backup, f)
		err = errors.Join(err, p.config.Kernel.Restore(backup))
		if curtainErr == nil {
			err = errors.Join(err, LiftCurtain(ctx, p.config.Install.Reaper))
		} else {
			err = errors.Join(err, fmt.Errorf("packets may have left unprotected after the flush: %w: install nftables", curtainErr))
		}
		if err != nil {
			err = fmt.Errorf("restoring the kernel's state: %w", err)
		}
		p.config.Problem(status.ProblemRestore, err)
	})
}

// refreshingBackup runs f, and keeps the backup's sequence numbers recent meanwhile.
func (p *process) refreshingBackup(backup *xfrm.Backup, f func()) {
	const leastPause = 25 * time.Millisecond
	ctx, stop := context.WithCancel(context.Background())
	var refreshing sync.WaitGroup
	refreshing.Go(func() {
		for pause := time.Duration(0); wait.Sleep(ctx, pause); {
			began := time.Now()
			p.config.Kernel.Refresh(backup)
			pause = max(leastPause, 2*time.Since(began))
		}
	})
	f()
	stop()
	refreshing.Wait()
}

// awaitFlush returns once a starting pluto has flushed, or never will. Any answer of its proves that the flush is over.
func (p *process) awaitFlush(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answered := make(chan struct{})
	go func() {
		if p.pollForAnswer(ctx) {
			close(answered)
		}
	}()
	select {
	case <-p.config.SAsFlushed:
	case <-answered:
	case <-p.child.Done():
	}
}

// LiftCurtain removes the nftables rules that drop unprotected traffic during a restore.
func LiftCurtain(ctx context.Context, reaper *proc.Reaper) error {
	return runNft(ctx, reaper, xfrm.LiftCurtain)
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
