package supervisor

import (
	"context"
	"fmt"
	"os"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/nss"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
)

// This file is the verb check. It judges a config as a reload does, and needs no supervisor.

// A CheckRequest says what is to be checked.
type CheckRequest struct {
	Install   libreswan.Install
	PlutoArgs libreswan.Args
	CertDir   string
	// File is empty for pluto's config. As is the path that the file is to have, if it is not there yet.
	File, As string
}

// Check changes nothing but a temporary directory of its own. An error says that there is no verdict.
func Check(ctx context.Context, request CheckRequest) (status.Check, error) {
	scratch, err := os.MkdirTemp("", "check")
	if err != nil {
		return status.Check{}, fmt.Errorf("%w: set TMPDIR to a directory that can be written", err)
	}
	defer os.RemoveAll(scratch)
	dir := rundir.Dir(scratch)
	if dir.CheckLength() != nil {
		return status.Check{}, fmt.Errorf("%s is too long for the sockets in it: set TMPDIR to a shorter directory", dir)
	}
	if err := os.Mkdir(dir.Private(), 0o700); err != nil {
		return status.Check{}, err
	}
	args, err := request.withCertificate(ctx, dir)
	if err != nil {
		return status.Check{}, err
	}
	review, err := pluto.ReviewFile(ctx, pluto.Config{Install: request.Install, Args: args, Dir: dir}, request.File, request.As)
	if err != nil {
		return status.Check{}, err
	}
	return status.Check{Config: status.Text(review.Config.Root), Connections: len(review.Autos), Faults: review.Faults, Unchecked: review.Unchecked}, nil
}

// withCertificate returns pluto's arguments, with an NSS database in dir if the certificate is in files.
func (r CheckRequest) withCertificate(ctx context.Context, dir rundir.Dir) (libreswan.Args, error) {
	if r.CertDir == "" {
		return r.PlutoArgs, nil
	}
	database := &nss.Database{Source: r.CertDir, Dir: nssDir(dir), Run: nss.RunWith(r.Install.Reaper)}
	_, err := database.Stage(ctx)
	if err == nil {
		_, err = database.Install(ctx)
	}
	if err != nil {
		return nil, fmt.Errorf("can't import the files in %s: %w", r.CertDir, err)
	}
	return Config{PlutoArgs: r.PlutoArgs, CertDir: r.CertDir, Dir: dir}.argsForCertDir(), nil
}
