package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/supervisor"
)

type cli struct {
	Run     runCommand     `cmd:"" help:"Start pluto and keep it running, until a signal or whack --shutdown."`
	Status  statusCommand  `cmd:"" help:"Show which tunnels work and why the others don't, or one connection in full."`
	History historyCommand `cmd:"" help:"List what has happened to the connections: changes of state, failures, repairs and edits."`
	Probe   probeCommand   `cmd:"" help:"Exit 0 if the supervisor is live, ready or converged, and otherwise say why not."`
	Check   checkCommand   `cmd:"" help:"Find all that is wrong with a config, without a supervisor and without touching pluto or the kernel."`
	Reload  reloadCommand  `cmd:"" help:"Apply an edited config and reread the secrets, without touching the tunnels that did not change."`
	Open    openCommand    `cmd:"" help:"Let subnets pass in the clear that an edit of the config has left closed."`
	Suspend suspendCommand `cmd:"" help:"End a connection's tunnels, refuse its peer and keep its subnets closed, until resume."`
	Resume  resumeCommand  `cmd:"" help:"Let a suspended connection work again."`
	Renew   renewCommand   `cmd:"" help:"Negotiate one connection afresh under traffic, IKE SA included, and say whether that has worked."`
	Restart restartCommand `cmd:"" help:"Restart pluto under traffic, and return when it is ready again."`
	Hold    holdCommand    `cmd:"" help:"Run beside the supervisor. While that is away, keep NAT-T traffic flowing and idle tunnels alive, and give its SAs a time limit."`
	Guard   guardCommand   `cmd:"" help:"Put the guards that a supervisor has stored, and exit. This is for a boot, before any link is up."`
	Cleanup cleanupCommand `cmd:"" help:"Remove the SAs and policies that a stopped supervisor has kept."`
	Doctor  doctorCommand  `cmd:"" help:"Say what works on this host, what doesn't, and the remedy."`
	Report  reportCommand  `cmd:"" help:"Write one archive for a bug report, without any key or secret."`
	Version versionCommand `cmd:"" help:"Print the version and the commit."`
}

type dirFlag struct {
	Rundir string `placeholder:"DIR" default:"/run/pluto" help:"The supervisor's run directory (default: ${default})."`
}

func (f dirFlag) client() (health.Client, error) {
	dir, err := absolute(f.Rundir)
	return health.Client{Dir: dir}, err
}

type probeCommand struct {
	Probe string `arg:"" enum:"live,ready,converged" help:"live, ready or converged."`
	dirFlag
	Wait time.Duration `placeholder:"DURATION" help:"Keep trying for this long, also while the supervisor has yet to start."`
}

func (c *probeCommand) Run() error {
	client, err := c.client()
	if err == nil {
		err = client.Probe(context.Background(), c.Probe, c.Wait)
	}
	if err != nil {
		return fmt.Errorf("not %s: %w", c.Probe, err)
	}
	return nil
}

type openCommand struct {
	Name string `arg:"" help:"The connection or section that had them, as status lists it."`
	dirFlag
}

func (c *openCommand) Run() error {
	client, err := c.client()
	if err != nil {
		return err
	}
	opened, err := client.Open(context.Background(), c.Name)
	if err != nil {
		return err
	}
	return opened.WriteText(os.Stdout)
}

type restartCommand struct{ dirFlag }

func (c *restartCommand) Run() error {
	client, err := c.client()
	if err != nil {
		return err
	}
	return client.Restart(context.Background())
}

type holdCommand struct {
	keepFlags
	CleanupAfter duration `placeholder:"DURATION" help:"When told to stop, first wait for another hold with this flag. If none comes, and the gateway stays away for this long, do as cleanup does."`
	dirFlag
	forgetFlag
	logFlags
}

func (c *holdCommand) Run() error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	log, flush := c.logger()
	defer flush()
	config := supervisor.HoldConfig{Log: log, KeepFor: time.Duration(c.KeepFor), Keepalives: c.Keepalives}
	if c.CleanupAfter == 0 {
		return supervisor.Hold(ctx, config)
	}
	dir, err := absolute(c.Rundir)
	if err != nil {
		return err
	}
	return supervisor.HoldThenCleanup(ctx, config, dir, c.StateDir, time.Duration(c.CleanupAfter))
}

type cleanupCommand struct {
	dirFlag
	forgetFlag
	DryRun bool `help:"Only list what would be removed."`
}

func (c *cleanupCommand) Run() error {
	dir, dirErr := absolute(c.Rundir)
	reaper, err := proc.NewReaper()
	if err = errors.Join(dirErr, err); err != nil {
		return err
	}
	removed, err := supervisor.Cleanup(context.Background(), reaper, dir, c.StateDir, c.DryRun)
	verb := "removed"
	if c.DryRun {
		verb = "would remove"
	}
	for _, what := range removed {
		fmt.Println(verb, what)
	}
	if len(removed) == 0 && err == nil {
		fmt.Println("nothing to remove from the kernel")
	}
	return err
}

type doctorCommand struct{ plutoFlags }

func (c *doctorCommand) Run() error {
	dir, dirErr := c.dir()
	reaper, err := proc.NewReaper()
	if err = errors.Join(dirErr, err); err != nil {
		return err
	}
	doctor := health.Doctor{Reaper: reaper, ExecDir: c.Execdir, Dir: dir, PlutoArgs: c.withConfig()}
	if !health.WriteFindings(os.Stdout, doctor.Examine(context.Background())) {
		return errors.New("tunnels won't work until the failures above are mended")
	}
	return nil
}

type versionCommand struct{}

func (versionCommand) Run() error {
	_, err := fmt.Println(name, version, "commit", commit())
	return err
}
