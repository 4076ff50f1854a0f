package supervisor

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/nss"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/watch"
)

// This file gives pluto the certificate of --cert-dir, and restarts it under traffic for each new one. "whack --rereadcerts"
// would not do: pluto goes on trusting the roots that it has cached, and no peer sees the new certificate until it authenticates again.

// recheckCertificate is the time between two looks at files that stay the same. The clock alone makes a certificate valid, or ends it.
const recheckCertificate = time.Minute

// nssDir is replaced and removed at will, so it has a name that no database of the administrator's would have.
func nssDir(dir rundir.Dir) string { return filepath.Join(string(dir), "supervisor.nss") }

// removeCertificate deletes the copy of the key that --cert-dir has made, if it has.
func removeCertificate(dir rundir.Dir) error { return nss.Remove(nssDir(dir)) }

// argsForCertDir are pluto's arguments. Of several NSS directories, pluto takes the last.
func (c Config) argsForCertDir() libreswan.Args {
	if c.CertDir == "" {
		return c.PlutoArgs
	}
	return append(slices.Clone(c.PlutoArgs), "--nssdir", nssDir(c.Dir))
}

// A certifiedInstallation brings the NSS database up to date before each start.
type certifiedInstallation struct {
	pluto.Installation
	host     *realHost
	database *nss.Database
}

// withCertDir also returns the chore that follows the directory.
func (r *realHost) withCertDir(installation pluto.Installation, orders *orders, watcher *watch.Watcher) (pluto.Installation, func(context.Context)) {
	if r.config.CertDir == "" {
		return installation, func(context.Context) {}
	}
	database := &nss.Database{Source: r.config.CertDir, Dir: nssDir(r.config.Dir), Run: nss.RunWith(r.config.Install.Reaper)}
	in := certifiedInstallation{installation, r, database}
	return in, func(ctx context.Context) { in.follow(ctx, orders, watcher) }
}

// Measure is the step for that, since the rehearsal of a start's config needs the certificate too.
func (in certifiedInstallation) Measure(ctx context.Context, doubts pluto.Doubts) (*pluto.Build, error) {
	build, err := in.Installation.Measure(ctx, doubts)
	if err != nil {
		return build, err
	}
	_, err = in.database.Stage(ctx)
	in.report(ctx, err)
	replaced, err := in.database.Install(ctx)
	if err != nil {
		return build, fmt.Errorf("making the NSS database in %s: %w", in.database.Dir, err)
	}
	if replaced {
		in.host.config.Log.Info("imported the certificate", "from", in.database.Source, "nickname", nss.Nickname)
	}
	return build, nil
}

func (in certifiedInstallation) Leave(ctx context.Context) error {
	return errors.Join(in.Installation.Leave(ctx), removeCertificate(in.host.config.Dir))
}

func (in certifiedInstallation) report(ctx context.Context, err error) {
	if ctx.Err() != nil {
		return // programs that were ended with it have said nothing about the files
	}
	if err != nil {
		err = fmt.Errorf("can't import the files in %s, so pluto keeps the certificate that it has, if any: %w", in.database.Source, err)
	}
	in.host.problem(status.ProblemCertificate, err)
}

// follow returns when ctx ends.
func (in certifiedInstallation) follow(ctx context.Context, orders *orders, watcher *watch.Watcher) {
	follower := watcher.Follow(in.database)
	defer follower.Close()
	for ctx.Err() == nil {
		if in.host.board.Shared().State != status.Running {
			wait.Sleep(ctx, wait.UntilPulse(time.Second)) // the next pluto gets the files as they are at its start
			continue
		}
		known := in.database.Stamp()
		waiting, err := in.database.Stage(ctx)
		if waiting {
			in.host.config.Log.Info("the certificate's files have changed; restarting pluto under traffic")
			err = restartUnlessStopping(ctx, orders)
		}
		in.report(ctx, err)
		untilRecheck, cancel := context.WithTimeout(ctx, recheckCertificate)
		follower.Await(untilRecheck, known)
		cancel()
	}
}

// restartUnlessStopping doesn't wait for a loop that has ended: the stop waits for the chores, and only then answers orders.
func restartUnlessStopping(ctx context.Context, orders *orders) error {
	done := make(chan error, 1)
	go func() {
		done <- orders.renewCertificate(ctx)
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}
