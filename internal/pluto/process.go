package pluto

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/veto"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
)

// A process is a real pluto.
type process struct {
	config   Config
	setup    libreswan.Setup
	preserve Preserve

	child  *proc.Child
	log    *plutoLog
	client *whack.Client
	pluto  whack.Pluto
	// settled is closed once pluto's flush is behind us, and the tap is in place if there is to be one.
	settled chan struct{}

	secrets *secretFiles
	link    leftoverLink
	held    heldStarts
	// shunsDisk is set while the tap keeps from pluto all that its own addconn sends.
	shunsDisk atomic.Bool
	unpin     func()
	// awaited is what the probe last saw pluto wait for.
	awaited proc.Awaited
}

func (in *installation) Start(ctx context.Context, build *Build, launch Launch) (Process, error) {
	p := &process{config: in.config, setup: in.setup, preserve: in.preserve, settled: make(chan struct{})}
	p.shunsDisk.Store(in.wouldLoadAnother(build))
	tapped := launch.intervenes() || p.shunsDisk.Load()
	p.client = &whack.Client{Protocol: build.Protocol, Install: in.config.Install, Socket: socketPath(in.config.Dir, build, tapped)}
	p.pluto = p.client
	if !build.Protocol.Calibrated() {
		p.pluto = whack.Forking{Relay: p.client}
	}
	secrets := libreswan.SecretsTree(in.setup.Secrets)
	in.awaitWholeForStart(ctx, secrets)
	p.secrets = newSecretFiles(in.config, secrets, p.pluto, build.Protocol)
	p.link = findLeftoverLink(build.Quirks, in.config.Problem)
	p.link.hide()

	// The caller must be able to probe and kill a pluto that hangs before its flush, so that is awaited on another goroutine.
	spawned := make(chan error)
	go func() {
		defer close(p.settled)
		p.acrossFlush(ctx, func() {
			err := p.spawn(launch.Log)
			spawned <- err
			if err != nil {
				return
			}
			p.tap(ctx, launch)
			if p.preserve == PreserveRestore {
				p.awaitFlush(ctx)
			}
		})
	}()
	if err := <-spawned; err != nil {
		p.Release()
		return nil, err
	}
	return p, nil
}

func (p *process) spawn(listener LogListener) error {
	reader, writer, err := newLogPipe(p.setup.LogFile)
	if err != nil {
		return err
	}
	defer writer.Close()
	install := p.config.Install
	spec := proc.Spec{
		Path: install.Pluto, Args: append([]string{install.Pluto}, install.PlutoArgs(p.config.Args.With(libreswan.OptConfig, p.setup.Config), p.config.Dir.Private(), p.setup)...),
		Env: proc.Environ(), Files: []*os.File{writer, writer},
	}
	var flushes *veto.Listener
	if p.preserve == PreserveVeto {
		spec.Prepare = func() (err error) {
			flushes, err = veto.Install()
			return err
		}
	}
	var logFile *watch.Tail
	if canBeTailed(p.setup.LogFile) {
		logFile = p.config.Watcher.Tail(p.setup.LogFile)
	}
	if p.child, err = install.Reaper.Start(spec); err != nil {
		reader.close()
		if logFile != nil {
			logFile.Close()
		}
		if flushes != nil {
			flushes.Close()
		}
		return err
	}
	p.client.Running = p.child.Running
	if flushes != nil {
		go flushes.Serve(p.child.Pid, p.config.Vetoed)
	}
	// A core file has every key in it, and would by default land in the run directory.
	if !p.setup.DumpsCore {
		p.child.ForbidCore()
	}
	p.log = newPlutoLog(p.config.Log, listener, p.setup.Debugs)
	go p.log.follow(reader, logFile, p.child.Done())
	if err := p.config.Lock.NoteChild(p.child.Pid); err != nil {
		p.config.Log.Debug("can't record pluto's identity", "error", err)
	}
	return nil
}

func (p *process) Pid() int              { return p.child.Pid }
func (p *process) Pluto() whack.Pluto    { return p.pluto }
func (p *process) Heard() time.Time      { return p.client.Heard() }
func (p *process) Secrets() Secrets      { return p.secrets }
func (p *process) BeforeLoad()           { p.link.hide() }
func (p *process) AfterLoad()            { p.link.show() }
func (p *process) Kill()                 { p.child.Kill() }
func (p *process) Done() <-chan struct{} { return p.child.Done() }

func (p *process) Look() (Sign, error) {
	activity, err := proc.Observe(p.child.Pid)
	if whack.IsShortage(err) {
		return Sign{}, err
	}
	sign := Sign{
		Stat: activity.Stat, Children: activity.Children,
		Waiting: activity.WaitEnds || activity.DumpingCore || p.client.Prompting(), MovedOn: activity.Awaited != p.awaited,
	}
	p.awaited = activity.Awaited
	return sign, nil
}

func (p *process) AwaitAnswer(ctx context.Context) bool {
	<-p.settled
	return p.pollForAnswer(ctx)
}

func (p *process) pollForAnswer(ctx context.Context) bool {
	for began := time.Now(); p.pluto.Probe(ctx) != nil; {
		if !wait.Sleep(ctx, wait.PollPause(began)) {
			return false
		}
	}
	return true
}

func (p *process) Shutdown(ctx context.Context, request whack.Request) (farewell whack.Reply, err error) {
	p.acrossFlush(ctx, func() {
		err = p.pluto.DoAll(ctx, []whack.Request{request}, func(_ int, reply whack.Reply) { farewell = reply })
		if !errors.Is(err, whack.ErrUnsent) {
			err = nil
			<-p.child.Done()
		}
	})
	return farewell, err
}

func (p *process) Ending() Ending {
	ending := p.log.ending(p.child.Wait())
	ending.Requests = p.client.Recent()
	return ending
}

func (p *process) Release() {
	<-p.settled
	p.held.closeTap()
	if p.unpin != nil {
		p.unpin()
	}
	p.secrets.follower.Close()
	p.link.show()
}
