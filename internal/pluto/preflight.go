package pluto

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/watch"
)

func (in *installation) Measure(ctx context.Context, doubts Doubts) (*Build, error) {
	// Otherwise the last stamp stays, which spares a recovery the work. At worst that makes one try too many.
	if doubts.MayBeRefused {
		in.inputs = watch.Join{in.config.Install, &libreswan.Tree{Root: in.setup.Config}, &libreswan.Tree{Root: in.setup.Secrets}}
		in.inputsStamp = in.inputs.Stamp()
	}
	in.mu.Lock()
	if doubts.AfterFailure && in.measured != nil && !in.measured.Protocol.Calibrated() {
		in.measured = nil // whatever kept pluto from starting may have spoilt the calibration too
	}
	err := in.config.Lock.ClearPrivate()
	in.mu.Unlock()
	if err != nil {
		return nil, fmt.Errorf("preparing pluto's run directory: %w", err)
	}
	return in.installed(ctx)
}

func (in *installation) Prepare(ctx context.Context, build *Build, doubts Doubts) (Setup, error) {
	in.preserve = in.choosePreserve(build)
	err := build.calibrationErr
	if err != nil {
		err = fmt.Errorf("%s: calibration failed: %w", status.BasicTier, err)
	}
	in.config.Problem(status.ProblemCalibration, errors.Join(err, build.whackErr))

	in.awaitWholeForStart(ctx, &in.files.tree)
	text := in.Text()
	err = nil
	if stamp := text.Stamp + build.stamp; stamp != in.checkedStamp || doubts.AfterFailure || doubts.Reload {
		err = in.readConfig(ctx, build)
		if err == nil {
			in.checkedStamp = stamp
		}
	}
	if err == nil {
		err = (&libreswan.Tree{Root: in.setup.Secrets}).Check()
	}
	if err == nil {
		in.Accept(Review{Text: text, Warnings: in.warnings, Autos: in.autos})
		err = in.config.Install.EnsureNSS(ctx, in.setup)
	}
	return Setup{Config: in.setup.Config, Policies: in.setup.Policies, Autos: in.autos, Text: text, Preserve: in.preserve}, err
}

// readConfig has Libreswan check the config, and prepares the host as that asks.
func (in *installation) readConfig(ctx context.Context, build *Build) error {
	install := in.config.Install
	checkup := install.Check(ctx, in.config.Args)
	// Programs that were ended with the context have not said whether the config is fit.
	if err := cmp.Or(checkup.Refusal, context.Cause(ctx)); err != nil {
		return err
	}
	in.setup, in.autos, in.warnings = checkup.Setup, checkup.Autos, checkup.Warnings
	missing, capabilitiesErr := libreswan.MissingCapabilities(build.release, in.setup)
	for _, c := range missing {
		capabilitiesErr = errors.Join(capabilitiesErr, fmt.Errorf("%v: add that capability", c))
	}
	in.config.Problem(status.ProblemCapabilities, capabilitiesErr)
	in.config.Problem(status.ProblemPreflight, errors.Join(checkup.Shortfall, install.PrepareKernel(ctx, in.setup, build.Version)))
	return nil
}

func (in *installation) choosePreserve(build *Build) Preserve {
	choice := in.config.Preserve
	var problem error
	switch {
	case !build.Quirks.Flushes:
		choice = PreserveUnneeded
	case choice == PreserveRestore || choice == PreserveOff:
	case in.vetoCheck() == nil:
		choice = PreserveVeto
	case choice == PreserveAuto:
		choice, problem = PreserveRestore, fmt.Errorf("SAs are restored after pluto's flush, which costs a short gap, because the veto doesn't work here: %w", in.vetoCheck())
	default:
		choice, problem = PreserveOff, fmt.Errorf("pluto flushes every SA when it starts, because the veto doesn't work here: %w: use --preserve=auto", in.vetoCheck())
	}
	in.config.Problem(status.ProblemPreserve, problem)
	return choice
}
