package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/supervisor"
)

// This file has the verbs for an edited config.

type reloadCommand struct {
	dirFlag
	DryRun bool     `help:"Only check the config, and print what would change: the settings that differ, and the subnets that would lose their tunnel."`
	Wait   duration `placeholder:"DURATION" help:"Fail unless each tunnel that was up and is touched carries traffic on new SAs within this time."`
	Revert bool     `help:"Give the tunnels that fail the wait their last definitions back. The files are left alone."`
	JSON   bool     `help:"Print JSON."`
}

func (c *reloadCommand) Run() error {
	options := status.ReloadOptions{DryRun: c.DryRun, Wait: time.Duration(c.Wait), Revert: c.Revert}
	if err := options.Check(); err != nil {
		return usageError{err}
	}
	client, err := c.client()
	if err != nil {
		return err
	}
	result, err := client.Reload(context.Background(), options)
	if err != nil {
		return err
	}
	switch {
	case c.JSON:
		err = result.WriteJSON(os.Stdout)
	case result.RefusedWhole():
		fmt.Println("Nothing is applied.")
	default:
		err = result.WriteText(os.Stdout)
	}
	for _, refusal := range slices.Concat(result.Refused, result.Failed) {
		err = errors.Join(err, errors.New(refusal.Message))
	}
	return err
}

type checkCommand struct {
	// Kong can't tell an optional argument from the first of those after "--".
	Args    []string `arg:"" optional:"" name:"file" sep:"none" help:"A whole config, or one file of it (default: pluto's config). Pluto's own arguments may follow, after --."`
	As      string   `placeholder:"PATH" help:"Check the config as it would be with the file moved to this path, which may also be that of a secrets file."`
	Execdir string   `placeholder:"DIR" help:"Where pluto, whack and addconn are (default: /usr/libexec/ipsec)."`
	CertDir string   `placeholder:"DIR" help:"As for run: the certificate is in tls.crt, tls.key and ca.crt there."`
	JSON    bool     `help:"Print JSON."`
}

func (c *checkCommand) Run() error {
	request := supervisor.CheckRequest{As: c.As, CertDir: c.CertDir}
	plutoArgs := c.Args
	if len(plutoArgs) > 0 && !strings.HasPrefix(plutoArgs[0], "-") {
		request.File, plutoArgs = plutoArgs[0], plutoArgs[1:]
	}
	if len(plutoArgs) > 0 && !strings.HasPrefix(plutoArgs[0], "-") {
		return usageError{fmt.Errorf("%q is one file too many: check one at a time, or the config that includes them", plutoArgs[0])}
	}
	if c.As != "" && request.File == "" {
		return usageError{errors.New("--as says which file another is to replace: name that other file too")}
	}
	request.PlutoArgs = plutoFlags{PlutoArgs: plutoArgs}.withConfig()
	reaper, err := proc.NewReaper()
	if err != nil {
		return err
	}
	if request.Install, err = libreswan.Locate(reaper, c.Execdir); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	result, err := supervisor.Check(ctx, request)
	if err != nil {
		return err
	}
	write := result.WriteText
	if c.JSON {
		write = result.WriteJSON
	}
	return errors.Join(write(os.Stdout), result.Err())
}
