package pluto

import (
	"context"
	"fmt"
	"sync"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/veto"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// Config is what the real Installation needs.
type Config struct {
	Log      hclog.Logger
	Install  libreswan.Install
	Args     libreswan.Args
	Dir      rundir.Dir
	Lock     *rundir.Lock
	Watcher  *watch.Watcher
	Preserve Preserve
	// Problem raises a problem, or with a nil error clears it. Vetoed counts a flush that the veto has stopped.
	Problem func(status.ProblemCode, error)
	Vetoed  func()

	// The rest is for restoring the kernel's state after a flush.
	Kernel     *xfrm.Kernel
	SAsFlushed wait.Nudge
	// Pause runs a function while nothing else reads or changes the kernel's state. HeldPorts lists the NAT-T ports in use.
	Pause     func(func())
	HeldPorts func() []uint16

	// lastSecrets is set by New, and shared by all plutos of the installation.
	lastSecrets *lastSecrets
}

type installation struct {
	config    Config
	vetoCheck func() error

	// mu covers the last build that was measured, and the recorder's socket.
	mu       sync.Mutex
	measured *Build

	disk       disk
	listed     listedAutos
	workplaces chan string

	// These are for the steps of a start. They last from one to the next, which spares a recovery the work.
	// The setup names the copy of the config that is in pluto's directory.
	setup    libreswan.Setup
	applied  *libreswan.Config
	autos    map[string]libreswan.Auto
	preserve Preserve
	// checkedStamp is that of the config and the programs when Libreswan last accepted them.
	checkedStamp string
	// inputs are the files whose change could end a refusal to start.
	inputs      watch.Files
	inputsStamp string
}

// New returns the Libreswan that is installed on this host.
func New(config Config) Installation { return newInstallation(config) }

func newInstallation(config Config) *installation {
	config.lastSecrets = &lastSecrets{}
	in := &installation{config: config, vetoCheck: sync.OnceValue(veto.Check), setup: libreswan.ParseSetup(config.Args, "")}
	in.disk.own, in.workplaces = libreswan.ConfigTree(in.setup.Config), workplaces()
	return in
}

// installed measures the build anew if its programs have been replaced.
func (in *installation) installed(ctx context.Context) (*Build, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	install := in.config.Install
	b := &Build{stamp: install.Stamp()}
	if in.measured != nil && in.measured.stamp == b.stamp {
		return in.measured, nil
	}
	var versionErr error
	b.release, versionErr = install.Release(ctx)
	b.Version, b.Quirks = b.release.Version, b.release.Version.Quirks()
	b.Protocol, b.calibrationErr = whack.Calibrate(ctx, install, in.config.Dir.Recorder())
	if b.calibrationErr != nil {
		b.Protocol, b.whackErr = whack.LearnRelay(ctx, install, in.config.Dir.Recorder())
	}
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	if versionErr == nil {
		in.measured = b
	}
	return b, versionErr
}

func (in *installation) Successor(ctx context.Context, running *Build) *Build {
	if in.config.Install.Stamp() == running.stamp {
		return nil
	}
	fresh, _ := in.installed(ctx) // programs that don't run yet are no successor
	if fresh == nil || !fresh.Protocol.Calibrated() || fresh.Protocol.Build == running.Protocol.Build {
		return nil
	}
	return fresh
}

func (in *installation) Leave(ctx context.Context) error {
	return in.config.Install.StopNFLog(ctx, in.setup)
}

// recorder is for a caller that has the lock.
func (in *installation) recorder(build *Build) whack.Recorder {
	return whack.Recorder{Install: in.config.Install, Socket: in.config.Dir.Recorder(), Network: build.Protocol.Network()}
}

func (in *installation) Encode(ctx context.Context, build *Build, args libreswan.Args) (whack.Request, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	requests, err := in.recorder(build).Whack(ctx, args)
	if err != nil {
		requests, err = in.recorder(build).Whack(ctx, args.Renamed())
	}
	if err != nil {
		return whack.Request{}, err
	}
	if len(requests) != 1 {
		return whack.Request{}, fmt.Errorf("the command makes %d requests", len(requests))
	}
	return build.Protocol.Parse(requests[0])
}
