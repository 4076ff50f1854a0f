package main

import (
	"errors"
	"fmt"

	"pluto-supervisor/supervisor"
)

type guardCommand struct {
	StateDir string `placeholder:"DIR" help:"Where run has stored the guards."`
	dirFlag
}

func (*guardCommand) Help() string { return examples("guard --state-dir /var/lib/pluto-supervisor") }

func (c *guardCommand) Run() error {
	if c.StateDir == "" {
		return usageError{errors.New("--state-dir is missing: give the directory that run has")}
	}
	dir, err := absolute(c.Rundir)
	if err != nil {
		return err
	}
	outcome, err := supervisor.Guard(dir, c.StateDir)
	if outcome != "" {
		fmt.Println(outcome)
	}
	return err
}

// forgetFlag is for the verbs that clean up after a gateway.
type forgetFlag struct {
	StateDir string `placeholder:"DIR" help:"In a cleanup, also remove the guards and the config that are stored there, so that the next boot closes nothing."`
}
