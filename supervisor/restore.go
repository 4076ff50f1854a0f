package supervisor

import (
	"context"
	"errors"
	"fmt"
	"os"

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
		f()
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
		_, err = reaper.Run(ctx, nft, "-f", fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), file.Fd()))
	}
	return err
}
