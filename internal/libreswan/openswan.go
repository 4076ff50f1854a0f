package libreswan

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
)

// This file has what is different about Openswan, from which Libreswan was forked. Its pluto reads no config file:
// scripts turn "config setup" into pluto's arguments, and then load the connections as any client would.

// OptCtlBase is how Openswan's programs are told of the control socket: by its path without the ending.
var OptCtlBase = Option{"ctlbase", 4}

// isOpenswan goes by a program that Openswan has beside pluto, and Libreswan has not.
func isOpenswan(execDir string) bool {
	_, err := os.Stat(filepath.Join(execDir, "showdefaults"))
	return err == nil
}

// SocketArgs make whack or addconn talk to a socket. For Openswan its name must end in ".ctl".
func (in Install) SocketArgs(socket string) []string {
	if in.Openswan {
		return []string{"--ctlbase", strings.TrimSuffix(socket, ".ctl")}
	}
	return []string{"--ctlsocket", socket}
}

// PlutoArgs returns the user's arguments with ours behind them, where they win: pluto stays in front, uses
// the private run directory, and logs to us unless it was told to log to a file.
func (in Install) PlutoArgs(args Args, private string, setup Setup) Args {
	if in.Openswan {
		return append(args.Without(OptRundir, OptCtlBase, OptConfig), "--ctlbase", filepath.Join(private, "pluto"), "--nofork", "--stderrlog")
	}
	return args.ForChild(private, setup)
}

// LoadOpenswan does for a new pluto what Openswan's scripts do: it loads the config's connections, has pluto listen, and acts on auto=.
// It goes on after a failure, as they do, and calls progress after each step.
func (in Install) LoadOpenswan(ctx context.Context, config, socket string, progress func()) error {
	var errs []error
	run := func(program string, args ...string) {
		_, err := in.Reaper.Run(ctx, program, append(in.SocketArgs(socket), args...)...)
		errs = append(errs, err)
		progress()
	}
	run(in.Addconn, "--config", config, "--addall")
	run(in.Whack, "--listen")
	routed, routeErr := in.list(ctx, config, "--listroute")
	for name := range routed {
		run(in.Whack, "--name", name, "--route")
	}
	started, startErr := in.list(ctx, config, "--liststart")
	for name := range started {
		run(in.Whack, "--name", name, "--initiate", "--asynchronous")
	}
	return errors.Join(errors.Join(errs...), routeErr, startErr)
}
