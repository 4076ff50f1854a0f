package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"pluto-supervisor/health/bugreport"
	"pluto-supervisor/internal/proc"
)

type reportCommand struct {
	plutoFlags
	Output string `short:"o" placeholder:"FILE" help:"The archive to write, or - for standard output (default: pluto-supervisor-report-TIME.tar.gz)."`
}

func (c *reportCommand) Run() error {
	dir, dirErr := c.dir()
	reaper, err := proc.NewReaper()
	if err = errors.Join(dirErr, err); err != nil {
		return err
	}
	title := name + "-report-" + time.Now().Format("20060102-150405")
	out, err := c.create(title)
	if err != nil {
		return fmt.Errorf("%w: name another file with --output", err)
	}
	source := bugreport.Source{Version: version, Reaper: reaper, ExecDir: c.Execdir, Dir: dir, PlutoArgs: c.PlutoArgs}
	report := source.Gather(context.Background())
	if err := errors.Join(report.WriteArchive(out, title), out.Close()); err != nil {
		return fmt.Errorf("writing the report: %w", err)
	}
	for _, gap := range report.Gaps {
		fmt.Fprintln(os.Stderr, "left out:", gap)
	}
	fmt.Fprintf(os.Stderr, "Wrote %s. It has your addresses, identities and config: read it before you send it.\n", out.Name())
	return nil
}

// create replaces no file, and follows no link.
func (c *reportCommand) create(title string) (*os.File, error) {
	path := c.Output
	switch path {
	case "-":
		return os.Stdout, nil
	case "":
		path = title + ".tar.gz"
	}
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
}
