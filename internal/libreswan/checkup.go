package libreswan

import (
	"context"
	"errors"
	"fmt"

	"pluto-supervisor/internal/proc"
)

// A Checkup is what the installed programs make of the config. A start, a restart and the doctor all go by it, so they agree.
type Checkup struct {
	// Refusal is Libreswan's own verdict that the config is broken, with its message.
	// Nothing else here keeps pluto from starting.
	Refusal error
	// Warnings is what it says of a config that it accepts.
	Warnings string
	Setup    Setup
	// Autos is nil if they could not be listed.
	Autos map[string]Auto
	// Shortfall has the questions that Libreswan failed to answer, each with what that costs.
	Shortfall error
}

// Check has Libreswan read a copy of the config that pluto's arguments name.
func (in Install) Check(ctx context.Context, args Args, config Copy) Checkup {
	c := Checkup{Setup: ParseSetup(args, "")}
	fallShort := func(cost string, err error) {
		if err != nil {
			c.Shortfall = errors.Join(c.Shortfall, fmt.Errorf("%s: %w", cost, config.RestateError(err)))
		}
	}
	verdict := in.Judge(ctx, args, config)
	c.Refusal, c.Warnings = verdict.Refusal, verdict.Warnings
	fallShort("the config is unchecked", verdict.Failure)
	if c.Refusal != nil || in.Openswan { // whose pluto has its arguments and nothing else
		return c
	}
	var err error
	c.Setup, err = in.ReadSetup(ctx, args, config.Root)
	fallShort(`the secrets, the NSS database and the log are looked for in their default places, because addconn can't print "config setup"`, err)
	c.Autos, err = in.Autos(ctx, config.Root)
	fallShort("what auto= asks for is not looked after, because addconn can't list the config's connections", err)
	return c
}

// A Verdict is the first part of a Checkup.
type Verdict struct {
	Refusal  error
	Warnings string
	// Failure is set if addconn has crashed or could not be run, and so has said nothing about the config.
	Failure error
}

// Judge asks Libreswan only whether it accepts the config.
func (in Install) Judge(ctx context.Context, args Args, config Copy) Verdict {
	if in.Openswan && !args.Has(OptConfig) {
		return Verdict{}
	}
	said, err := in.Reaper.Run(ctx, in.Addconn, "--config", config.Root, "--checkconfig")
	if failure, ran := errors.AsType[*proc.Failure](err); ran && failure.Exit.Signal == 0 {
		return Verdict{Refusal: config.RestateError(err)}
	}
	return Verdict{Warnings: config.Restate(said), Failure: config.RestateError(err)}
}
