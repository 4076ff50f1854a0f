package supervisor

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/veto"
	"pluto-supervisor/internal/whack"
)

// A build is one installed Libreswan, as we have measured it.
type build struct {
	libreswan.Release
	stamp string
	// protocol is nil if calibration failed, and err then says why.
	protocol *whack.Protocol
	err      error
}

// builds knows the installed build. Its lock also covers the recorder's socket.
type builds struct {
	sync.Mutex
	installed *build
	vetoCheck func() error
}

// installed measures the build anew if its programs have been replaced.
func (s *supervisor) installed(ctx context.Context) (*build, error) {
	s.builds.Lock()
	defer s.builds.Unlock()
	b := &build{stamp: s.Install.Stamp()}
	if last := s.builds.installed; last != nil && last.stamp == b.stamp {
		return last, nil
	}
	var versionErr error
	b.Release, versionErr = s.Install.Release(ctx)
	b.protocol, b.err = whack.Calibrate(ctx, s.Install, s.Dir.Recorder())
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if versionErr == nil {
		s.builds.installed = b
	}
	return b, versionErr
}

// preflight does what the stock start-up does before pluto, but for its flush. After a crash with nothing changed, it forks nothing.
func (l *life) preflight() error {
	l.builds.Lock()
	if l.history.unready > 0 && l.builds.installed != nil && l.builds.installed.protocol == nil {
		l.builds.installed = nil // whatever kept pluto from starting may have spoilt the calibration too
	}
	err := l.lock.ClearPrivate()
	l.builds.Unlock()
	if err != nil {
		return fmt.Errorf("preparing pluto's run directory: %w", err)
	}
	l.build, err = l.installed(l.ctx)
	if l.build == nil {
		return err
	}
	if err := errors.Join(err, l.openGate(l.build.protocol)); err != nil {
		return err
	}
	l.preserve = l.choosePreserve()
	l.board.Update(func(f *health.Facts) { f.Pluto.Version, f.Preserve = string(l.build.Version), string(l.preserve) })
	l.problem(health.ProblemUpgrade, nil)
	if err = l.build.err; err != nil {
		err = fmt.Errorf("the gate is a plain relay, so connections declared at run time won't outlive pluto: calibration failed: %w", err)
	}
	l.problem(health.ProblemCalibration, err)

	l.awaitWhole(&l.configTree)
	if stamp := l.configTree.Stamp() + l.build.stamp; stamp != l.configStamp || l.history.unready > 0 || l.ledger.Globals().Reload {
		if err := l.Install.CheckConfig(l.ctx, l.PlutoArgs); err != nil {
			return err
		}
		setup, err := l.Install.ReadSetup(l.ctx, l.PlutoArgs)
		if err != nil {
			return err
		}
		l.setup, l.configStamp = setup, stamp
		l.checkCapabilities()
		l.problem(health.ProblemPreflight, l.Install.PrepareKernel(l.ctx, setup, l.build.Version))
	}
	if err := l.Install.EnsureNSS(l.ctx, l.setup); err != nil {
		return err
	}
	l.refreshLedger()
	return context.Cause(l.ctx)
}

func (l *life) checkCapabilities() {
	missing, err := libreswan.MissingCapabilities(l.build.Release, l.setup)
	for _, c := range missing {
		err = errors.Join(err, fmt.Errorf("%v: add that capability", c))
	}
	l.problem(health.ProblemCapabilities, err)
}

func (l *life) choosePreserve() Preserve {
	choice := l.Preserve
	var problem error
	if l.builds.vetoCheck == nil {
		l.builds.vetoCheck = sync.OnceValue(veto.Check)
	}
	switch {
	case l.build.Version.Before5():
		choice = preserveUnneeded
	case choice == PreserveRestore || choice == PreserveOff:
	case l.builds.vetoCheck() == nil:
		choice = PreserveVeto
	case choice == PreserveAuto:
		choice, problem = PreserveRestore, fmt.Errorf("SAs are restored after pluto's flush, which costs a short gap, because the veto doesn't work here: %w", l.builds.vetoCheck())
	default:
		choice, problem = PreserveOff, fmt.Errorf("pluto flushes every SA when it starts, because the veto doesn't work here: %w: use --preserve=auto", l.builds.vetoCheck())
	}
	l.problem(health.ProblemPreserve, problem)
	return choice
}
