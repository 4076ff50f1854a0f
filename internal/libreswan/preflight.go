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

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
)

// Setup is what pluto's arguments and the config's "config setup" section come to.
type Setup struct {
	Config, Secrets, NSSDir, LogFile string
	// DumpsCore is set if the user has named a directory for core files.
	DumpsCore  bool
	NFLog      bool
	NoHelpers  bool
	NoAuditLog bool

	acquireSeconds string
}

// CheckConfig has Libreswan check the config. The error carries Libreswan's own message.
func (in Install) CheckConfig(ctx context.Context, args Args) error {
	_, err := in.Reaper.Run(ctx, in.Addconn, "--config", args.Value(OptConfig, DefaultConfig), "--checkconfig")
	return err
}

// ReadSetup works out the settings that pluto will run with.
func (in Install) ReadSetup(ctx context.Context, args Args) (Setup, error) {
	out, err := in.Reaper.Run(ctx, in.Addconn, "--config", args.Value(OptConfig, DefaultConfig), "--configsetup")
	return ParseSetup(args, out), err
}

// ParseSetup combines pluto's arguments with what `addconn --configsetup` printed, which may be nothing.
func ParseSetup(args Args, printed string) Setup {
	section := map[string]string{}
	for line := range strings.Lines(printed) {
		if key, value, ok := strings.Cut(strings.TrimPrefix(strings.TrimSpace(line), "export "), "="); ok {
			section[strings.ReplaceAll(key, "-", "_")] = strings.Trim(value, "'")
		}
	}
	if len(section) > 0 {
		section["nhelpers"] = cmp.Or(section["nhelpers"], "0") // addconn leaves out a zero, and the default is -1
	}
	// Pluto reads the section when it meets --config, so the later of the two wins.
	configAt, _ := args.find(OptConfig)
	setting := func(o Option, key string) string {
		at, value := args.find(o)
		if configAt > at {
			return cmp.Or(section[key], value)
		}
		return value
	}
	return Setup{
		Config:         args.Value(OptConfig, DefaultConfig),
		Secrets:        cmp.Or(setting(optSecrets, "secretsfile"), section["secretsfile"], "/etc/ipsec.secrets"),
		NSSDir:         cmp.Or(setting(optNSSDir, "nssdir"), section["nssdir"], "/var/lib/ipsec/nss"),
		LogFile:        setting(optLogFile, "logfile"),
		DumpsCore:      args.Has(optCoreDir) || cmp.Or(setting(optDumpDir, "dumpdir"), rundir.Default) != rundir.Default,
		NFLog:          cmp.Or(section["nflog_all"], "0") != "0",
		NoHelpers:      setting(Option{"nhelpers", 2}, "nhelpers") == "0",
		NoAuditLog:     section["audit_log"] == "no",
		acquireSeconds: section["xfrmlifetime"],
	}
}

// EnsureNSS creates the NSS database if there is no trace of one. One that exists is never touched: it may hold the only copy of a key.
func (in Install) EnsureNSS(ctx context.Context, setup Setup) error {
	dir := strings.TrimPrefix(setup.NSSDir, "sql:")
	for _, name := range []string{"cert9.db", "key4.db"} {
		if _, err := os.Lstat(filepath.Join(dir, name)); !errors.Is(err, fs.ErrNotExist) {
			return nil
		}
	}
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

// Selftest shows whether the installed pluto can start. It exits before it touches the kernel, and scratch is its run directory.
func (in Install) Selftest(ctx context.Context, args Args, scratch string) error {
	args = append(args.Without(OptRundir, optLogFile), "--rundir", scratch, "--nofork", "--stderrlog", "--logfile", "/dev/stderr", "--selftest")
	_, err := in.Reaper.Run(ctx, in.Pluto, args...)
	if failure, ok := errors.AsType[*proc.Failure](err); ok {
		lines := strings.Split(strings.TrimSpace(failure.Output), "\n")
		failure.Output = strings.Join(lines[max(0, len(lines)-3):], "\n")
	}
	return err
}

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
