package pluto

import (
	"context"
	"slices"
	"strings"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
)

// This file waits for the addconn that pluto forks to load its config file.

func (p *process) AwaitConfig(ctx context.Context, progress func()) (map[string]whack.Request, error) {
	if p.config.Install.Openswan {
		return nil, p.loadOpenswan(ctx, progress)
	}
	err := p.awaitAddconn(ctx, progress)
	if err == nil && p.shunsDisk.Swap(false) {
		install := p.config.Install
		args := append(install.SocketArgs(p.config.Dir.PlutoSocket()), "--config", p.setup.Config, "--autoall")
		_, _ = install.Reaper.Run(ctx, install.Addconn, args...) // as with pluto's own, what it has not loaded shows as stuck
	}
	p.link.show()
	p.held.closeTap()
	p.pinSocket()
	return p.held.all(), err
}

// wouldLoadAnother is for a pluto whose arguments name no config. It can't be told of the copy, since it would then take the settings
// of "config setup" too. So its addconn reads the disk, and if that has another config than the applied one, we run a second addconn.
func (in *installation) wouldLoadAnother(build *Build) bool {
	if in.config.Args.Has(libreswan.OptConfig) || !build.Protocol.Calibrated() {
		return false
	}
	onDisk, err := in.Peek(build, in.applied.Root)
	return err != nil || onDisk.Digest() != in.applied.Digest()
}

// loadOpenswan is for a pluto that forks no addconn. It gets a config only if one was named, since by itself it would load none.
func (p *process) loadOpenswan(ctx context.Context, progress func()) error {
	if !p.config.Args.Has(libreswan.OptConfig) {
		return nil
	}
	if err := p.config.Install.LoadOpenswan(ctx, p.setup.Config, p.client.Socket, progress); err != nil {
		p.config.Log.Warn("pluto has not taken all of its config", "error", err)
	}
	return ctx.Err()
}

func (p *process) awaitAddconn(ctx context.Context, progress func()) error {
	// 4.x's addconn also initiates, and one of those may never return.
	const patience = 30 * time.Second
	var cpu uint64
	var awaited proc.Awaited
	for began, active := time.Now(), time.Now(); time.Since(active) < patience; {
		asked := time.Now()
		loading, err := addconnRuns(ctx, p.client.Protocol, p.pluto, p.child.Pid)
		if err != nil || !loading {
			return err
		}
		// addconn says listen after its last add, and before it routes or initiates.
		if p.link.mustHide && xfrm.IKEListening() {
			p.link.show()
		}
		cpuNow, awaitedNow := p.loadingWork()
		// Our own questions cost pluto a tick now and then. Name lookups cost no CPU:
		// addconn's show in what it waits for, and pluto's in how long it takes to answer.
		if cpuNow > cpu+5 || awaitedNow != awaited || time.Since(asked) > time.Second {
			cpu, awaited, active = cpuNow, awaitedNow, time.Now()
			progress()
		}
		if !wait.Sleep(ctx, wait.PollPause(began)) {
			return ctx.Err()
		}
	}
	p.config.Log.Warn("pluto's addconn has stalled; going on without it")
	return nil
}

// addconnRuns asks pluto, which has acted on its addconn's end by the time that it stops listing it.
// An old pluto can't be asked, so we look at its children: one that still has pluto's name is about to become addconn.
func addconnRuns(ctx context.Context, protocol *whack.Protocol, pluto whack.Pluto, pid int) (runs bool, err error) {
	if protocol.Lacks(whack.ProcessStatus) {
		children, err := proc.Children(pid)
		return slices.ContainsFunc(children, func(child proc.Stat) bool { return child.Name == "addconn" || child.Name == "pluto" }), err
	}
	question := []whack.Request{protocol.Request(whack.ProcessStatus, "", "")}
	err = pluto.DoAll(ctx, question, func(_ int, reply whack.Reply) { runs = strings.Contains(string(reply), "addconn") })
	return runs, err
}

// loadingWork gives the CPU time of pluto and its addconn, and what addconn waits for.
func (p *process) loadingWork() (cpu uint64, awaited proc.Awaited) {
	// What can't be read counts as no work.
	pluto, _ := proc.ReadStat(p.child.Pid)
	children, _ := proc.Children(p.child.Pid)
	cpu = pluto.CPU
	for _, child := range children {
		activity, _ := proc.Observe(child.Pid)
		cpu, awaited = cpu+child.CPU, activity.Awaited
	}
	return cpu, awaited
}

// pinSocket keeps pluto within reach if a clean-up script removes its socket's file.
func (p *process) pinSocket() {
	if p.unpin != nil {
		return
	}
	var err error
	if p.unpin, err = p.client.Pin(); err != nil {
		p.config.Log.Debug("pluto is reached by its socket's name alone", "error", err)
	}
}
