package main

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/coreos/go-systemd/v22/activation"
	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/state/evidence"
	"pluto-supervisor/supervisor"
)

type runCommand struct {
	plutoFlags
	Listen         string   `placeholder:"ADDR" help:"Also serve the read-only /livez, /readyz, /convergedz, /status and /metrics on this TCP address."`
	OnStop         string   `enum:"keep,teardown,systemd" default:"keep" help:"What SIGTERM and SIGINT do to the tunnels: keep, teardown, or systemd, which tears down unless systemd is restarting the unit or giving up on it."`
	Preserve       string   `enum:"auto,veto,restore,off" default:"auto" help:"How SAs get past Libreswan 5's flush: auto, veto, restore or off."`
	ProbeInterval  duration `default:"1s" help:"How often pluto is probed."`
	ProbeTimeout   duration `default:"10s" help:"How long pluto may be silent while it shows no progress."`
	RequestTimeout duration `default:"3s" help:"How long an accepted asynchronous request may hold its client."`
	QueueTimeout   duration `default:"1m" help:"How long a request may wait for a recovery that makes no progress."`
	ClaimTimeout   duration `default:"2m" help:"How long, from ready, inherited SAs wait for someone to declare their connection."`
	CertDir        string   `placeholder:"DIR" help:"Give pluto an NSS database made from tls.crt, tls.key and ca.crt there, with the nickname gateway, and restart it under traffic when they change."`
	StateDir       string   `placeholder:"DIR" help:"Store the guards and the applied config there, so that both outlast a reboot. The verb guard puts the guards before any link is up."`
	OnRemove       string   `enum:"close,open" default:"close" help:"What becomes of traffic that an edit of the config leaves without a connection: close keeps it blocked until the verb open, and open lets it pass in the clear."`
	keepFlags
	WatchSecrets   bool `default:"true" negatable:"" help:"Have pluto reread its secrets when they change."`
	WatchConfig    bool `help:"Reload the config when its files have changed and settled."`
	WatchAddresses bool `default:"true" negatable:"" help:"Have pluto listen again when an address comes that a connection is waiting for."`
	Repair         bool `default:"true" negatable:"" help:"Repair a running pluto whose connections are not as they were asked to be. Without this, only a recovery acts."`
	logFlags
}

// plutoFlags say which pluto is meant.
type plutoFlags struct {
	Rundir    string   `placeholder:"DIR" help:"The run directory, if pluto's own --rundir doesn't name it (default: /run/pluto)."`
	Execdir   string   `placeholder:"DIR" help:"Where pluto, whack and addconn are (default: /usr/libexec/ipsec)."`
	PlutoArgs []string `arg:"" optional:"" name:"pluto-args" sep:"none" help:"Pluto's own arguments, after --."`
}

func (f plutoFlags) dir() (rundir.Dir, error) {
	theirs := libreswan.Args(f.PlutoArgs).Value(libreswan.OptRundir, "")
	// Only Openswan goes by this option. Where there is no pluto at all, the caller says so next.
	install, _ := libreswan.Locate(nil, f.Execdir)
	if base := libreswan.Args(f.PlutoArgs).Value(libreswan.OptCtlBase, ""); base != "" && install.Openswan {
		if filepath.Base(base) != "pluto" {
			return "", usageError{fmt.Errorf("--ctlbase is %s, but the gate is always named pluto.ctl: end the path in /pluto", base)}
		}
		theirs = filepath.Dir(base)
	}
	if f.Rundir != "" && theirs != "" && filepath.Clean(f.Rundir) != filepath.Clean(theirs) {
		return "", usageError{fmt.Errorf("--rundir is %s for the supervisor and %s for pluto: give only one", f.Rundir, theirs)}
	}
	return absolute(cmp.Or(f.Rundir, theirs))
}

// withConfig names the config as the stock unit does. Without that, pluto would ignore "config setup".
func (f plutoFlags) withConfig() libreswan.Args {
	if libreswan.Args(f.PlutoArgs).Has(libreswan.OptConfig) {
		return f.PlutoArgs
	}
	return append([]string{"--config", libreswan.DefaultConfig}, f.PlutoArgs...)
}

// absolute takes an empty path for the default run directory.
func absolute(path string) (rundir.Dir, error) {
	abs, err := filepath.Abs(cmp.Or(path, rundir.Default))
	return rundir.Dir(abs), err
}

type keepFlags struct {
	KeepFor    duration `default:"8h" help:"How long an SA may live after its pluto has gone."`
	Keepalives bool     `default:"true" negatable:"" help:"Send a small packet through each idle tunnel that has no pluto, so that a peer with liveness checks keeps it. Under 'run', also overhear which peers wait for an answer, so that their tunnels are negotiated first."`
}

// A duration is longer than zero.
type duration time.Duration

func (d *duration) UnmarshalText(text []byte) error {
	parsed, err := time.ParseDuration(string(text))
	if err != nil || parsed <= 0 {
		return fmt.Errorf("%q is no duration above zero: write it with a unit, such as 500ms, 30s, 2m or 8h", text)
	}
	*d = duration(parsed)
	return nil
}

func (c *runCommand) Run() error {
	args := libreswan.Args(c.PlutoArgs)
	if len(args) > 0 && !strings.HasPrefix(args[0], "-") {
		return usageError{fmt.Errorf("%q is no option of pluto's: after --, give only pluto's arguments, without its name", args[0])}
	}
	if endsAtOnce(args) {
		return usageError{errors.New("with --help, --version or --selftest pluto exits at once: run pluto itself for those")}
	}
	c.PlutoArgs = c.withConfig()
	return c.supervise(nil)
}

func endsAtOnce(args libreswan.Args) bool {
	return args.Has(libreswan.OptHelp) || args.Has(libreswan.OptVersion) || args.Has(libreswan.OptSelftest)
}

func (c *runCommand) supervise(started func()) error {
	if _, _, err := net.SplitHostPort(c.Listen); c.Listen != "" && err != nil {
		return usageError{fmt.Errorf("--listen %q is no TCP address: write HOST:PORT, such as 127.0.0.1:9642", c.Listen)}
	}
	dir, err := c.dir()
	if err != nil {
		return err
	}
	// The supervisor mostly waits. With a second processor, Go would wake a thread for each goroutine, at pluto's and its clients' cost.
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(1)
	}
	inherited := activation.Files(true)
	reaper, err := proc.NewReaper()
	if err != nil {
		return err
	}
	install, err := libreswan.Locate(reaper, c.Execdir)
	if err != nil {
		return err
	}
	log, flush := c.logger()
	defer flush()
	stored := evidence.In(dir)
	// Pluto's debugging lines, which can hold keys, are below this level.
	log.RegisterSink(hclog.NewSinkAdapter(&hclog.LoggerOptions{Output: stored, Level: hclog.Info}))
	config := supervisor.Config{
		Version: version, Log: log, Evidence: stored, Install: install, Dir: dir, PlutoArgs: c.PlutoArgs, Listen: c.Listen,
		OnStop: supervisor.OnStop(c.OnStop), Preserve: pluto.Preserve(c.Preserve),
		ProbeInterval: time.Duration(c.ProbeInterval), ProbeTimeout: time.Duration(c.ProbeTimeout),
		RequestTimeout: time.Duration(c.RequestTimeout), QueueTimeout: time.Duration(c.QueueTimeout),
		ClaimTimeout: time.Duration(c.ClaimTimeout), KeepFor: time.Duration(c.KeepFor),
		WatchSecrets: c.WatchSecrets, WatchConfig: c.WatchConfig, WatchAddresses: c.WatchAddresses,
		Repair: c.Repair, Keepalives: c.Keepalives, Inherited: inherited, Started: started, CertDir: c.CertDir, StateDir: c.StateDir, OpenOnRemove: c.OnRemove == "open",
	}
	// This goroutine is tied to the main thread, which would have to be woken for each turn of the loop.
	ended := make(chan error)
	go func() { ended <- supervisor.Run(config) }()
	return <-ended
}
