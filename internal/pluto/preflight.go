package pluto

import (
	"context"
	"errors"
	"fmt"
	"os"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/watch"
)

func (in *installation) Measure(ctx context.Context, doubts Doubts) (*Build, error) {
	// Otherwise the last stamp stays, which spares a recovery the work. At worst that makes one try too many.
	if doubts.MayBeRefused {
		in.inputs = watch.Join{in.config.Install, in.disk.own, libreswan.SecretsTree(in.setup.Secrets)}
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

func (in *installation) Prepare(ctx context.Context, build *Build, config *libreswan.Config, doubts Doubts) (Setup, error) {
	in.preserve = in.choosePreserve(build)
	err := build.calibrationErr
	if err != nil {
		err = fmt.Errorf("%s: calibration failed: %w", status.BasicTier, err)
	}
	in.config.Problem(status.ProblemCalibration, errors.Join(err, build.whackErr))

	setup := Setup{Config: config.Root, Applied: config, Preserve: in.preserve}
	dir := in.config.Dir.Config()
	_ = os.RemoveAll(dir) // it is there if Libreswan has just refused another config
	copied, err := config.CopyTo(dir)
	if err != nil {
		return setup, err
	}
	if stamp := config.Digest() + build.stamp; stamp != in.checkedStamp || doubts.AfterFailure || doubts.Reload {
		if err := in.readConfig(ctx, build, config, copied); err != nil {
			return setup, err
		}
		in.checkedStamp = stamp
	}
	in.applied, setup.Policies, setup.NSSDir, setup.Autos = config, in.setup.Policies, in.setup.NSSDir, in.autos
	if err := libreswan.SecretsTree(in.setup.Secrets).Check(); err != nil {
		return setup, err
	}
	return setup, in.config.Install.EnsureNSS(ctx, in.setup)
}

// readConfig has Libreswan check the config, and prepares the host as that asks.
func (in *installation) readConfig(ctx context.Context, build *Build, config *libreswan.Config, copied libreswan.Copy) error {
	install := in.config.Install
	checkup := install.Check(ctx, in.config.Args, copied)
	// Programs that were ended with the context have not said whether the config is fit.
	if err := context.Cause(ctx); err != nil {
		return err
	}
	if checkup.Refusal != nil {
		return ConfigError{config.Text().Explain(checkup.Refusal)}
	}
	in.setup = checkup.Setup
	in.setup.Config = copied.Root
	in.disk.mu.Lock()
	in.disk.policies = in.setup.Policies
	in.disk.mu.Unlock()
	in.listed.note(build, config.FilesAlone().Text(), checkup.Autos)
	var earlierErr error
	in.autos, earlierErr = in.withEarlierAutos(ctx, config, checkup.Autos)

	missing, capabilitiesErr := libreswan.MissingCapabilities(build.release, in.setup)
	for _, c := range missing {
		capabilitiesErr = errors.Join(capabilitiesErr, fmt.Errorf("%v: add that capability", c))
	}
	in.config.Problem(status.ProblemCapabilities, capabilitiesErr)
	misread := config.Text().Misread(checkup.Warnings)
	in.config.Problem(status.ProblemPreflight, errors.Join(checkup.Shortfall, earlierErr, misread, install.PrepareKernel(ctx, in.setup, build.Version)))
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
