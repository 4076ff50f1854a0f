package libreswan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"pluto-supervisor/internal/bounded"
	"pluto-supervisor/internal/proc"
)

func (s Setup) nssPath() string { return strings.TrimPrefix(s.NSSDir, "sql:") }

// HasNSS reports whether there is any trace of the NSS database.
func (s Setup) HasNSS() bool {
	for _, name := range []string{"cert9.db", "key4.db"} {
		if _, err := os.Lstat(filepath.Join(s.nssPath(), name)); !errors.Is(err, fs.ErrNotExist) {
			return true
		}
	}
	return false
}

// EnsureNSS creates the NSS database if there is no trace of one. One that exists is never touched: it may hold the only copy of a key.
func (in Install) EnsureNSS(ctx context.Context, setup Setup) error {
	if setup.HasNSS() || in.Openswan {
		return nil
	}
	dir := setup.nssPath()
	err := os.MkdirAll(dir, 0o700)
	if err == nil {
		err = in.ipsec(ctx, setup, "checknss", "--nssdir", dir)
	}
	if err != nil {
		return fmt.Errorf("creating the NSS database in %s: %w", dir, err)
	}
	return nil
}

// PrepareKernel does what the stock start-up does to the kernel, less its flush.
func (in Install) PrepareKernel(ctx context.Context, setup Setup, version Version) error {
	missing := []string{"-a", "-b", "-q"}
	for _, module := range []string{"esp4", "esp6", "xfrm_interface"} {
		if _, err := os.Stat("/sys/module/" + module); err != nil {
			missing = append(missing, module)
		}
	}
	// They may be built in, and the kernel loads on demand what is left, so failure tells nothing.
	if modprobe, err := proc.Find("modprobe"); err == nil && len(missing) > 3 {
		_, _ = in.Reaper.Run(ctx, modprobe, missing...)
	}
	var errs []error
	const acquireExpires = "/proc/sys/net/core/xfrm_acq_expires" // 5.x sets it itself
	if now, err := os.ReadFile(acquireExpires); err == nil && version.before5() &&
		setup.acquireSeconds != "" && strings.TrimSpace(string(now)) != setup.acquireSeconds {
		errs = append(errs, os.WriteFile(acquireExpires, []byte(setup.acquireSeconds), 0))
	}
	if setup.NFLog {
		errs = append(errs, in.ipsec(ctx, setup, "checknflog"))
	}
	return errors.Join(errs...)
}

// StopNFLog removes the firewall rules of nflog-all=.
func (in Install) StopNFLog(ctx context.Context, setup Setup) error {
	if !setup.NFLog {
		return nil
	}
	return in.ipsec(ctx, setup, "stopnflog")
}

// ForTrial returns the arguments of a pluto that has scratch for its run directory and its log.
func (a Args) ForTrial(scratch string) Args {
	return append(a.Without(OptRundir, optLogFile), "--rundir", scratch, "--nofork", "--stderrlog", "--log-no-time", "--logfile", filepath.Join(scratch, "log"))
}

// Selftest shows whether the installed pluto can start. It exits before it touches the kernel, and has scratch, which must exist, for its run directory.
func (in Install) Selftest(ctx context.Context, args Args, scratch string) error {
	if in.Openswan { // which has no such option
		return nil
	}
	args = append(args.ForTrial(scratch), "--selftest")
	_, err := in.Reaper.Run(ctx, in.Pluto, args...)
	if failure, ok := errors.AsType[*proc.Failure](err); ok {
		// It says most in its log, but may fail before it has one.
		log, _ := bounded.Evidence.Read(filepath.Join(scratch, "log"))
		lines := strings.Split(cmp.Or(strings.TrimSpace(string(log)), strings.TrimSpace(failure.Output)), "\n")
		failure.Output = strings.Join(lines[max(0, len(lines)-2):], "\n")
	}
	return err
}

// ipsec runs that command on the config that the setup names.
func (in Install) ipsec(ctx context.Context, setup Setup, args ...string) error {
	env, err := proc.Find("env")
	if err != nil {
		return err
	}
	ipsec, err := proc.Find("ipsec")
	if err != nil {
		return err
	}
	_, err = in.Reaper.Run(ctx, env, append([]string{"IPSEC_CONF=" + setup.Config, ipsec}, args...)...)
	return err
}
