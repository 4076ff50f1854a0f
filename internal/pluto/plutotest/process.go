package plutotest

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/whack/whacktest"
	"pluto-supervisor/internal/xfrm"
)

// startTime is how long pluto takes until it answers, and then again to load its config.
const startTime = 20 * time.Millisecond

// A process is a Daemon as the supervisor sees it: its process, its control socket and its secrets, which never change.
type process struct {
	world    *World
	daemon   *Daemon
	protocol *whack.Protocol
	// answering and loaded are closed at those points of its start.
	answering, loaded chan struct{}

	// The world's lock covers the rest.
	held  []string
	heard time.Time
	exit  proc.Exit
}

func startProcess(w *World, protocol *whack.Protocol, config map[string]Definition, launch pluto.Launch) *process {
	p := &process{
		world: w, daemon: w.NewDaemon(launch.Log), protocol: protocol, answering: make(chan struct{}), loaded: make(chan struct{}),
		exit: proc.Exit{Signal: unix.SIGKILL},
	}
	p.daemon.later(startTime, func() { close(p.answering) })
	p.daemon.later(2*startTime, func() {
		p.held = p.daemon.LoadConfig(config, launch)
		close(p.loaded)
	})
	return p
}

// await reports whether a point of the start has come, and not an end.
func (p *process) await(ctx context.Context, point <-chan struct{}) bool {
	select {
	case <-point:
		return true
	case <-p.daemon.dead:
	case <-ctx.Done():
	}
	return false
}

// serve runs a request on pluto's event loop.
func (p *process) serve(ctx context.Context, request func(*Daemon)) error {
	err := p.tryToServe(ctx, request)
	if err != nil {
		p.world.Lock()
		defer p.world.Unlock()
		p.world.LastUnanswered = time.Now()
	}
	return err
}

func (p *process) tryToServe(ctx context.Context, request func(*Daemon)) error {
	if !p.await(ctx, p.answering) || ctx.Err() != nil {
		return whack.ErrUnsent
	}
	w := p.world
	if w.RequestTime > 0 && !wait.Sleep(ctx, w.RequestTime) {
		return whack.ErrUnsent
	}
	w.Lock()
	sent := p.daemon.Alive() && w.Unreachable == 0
	w.Unreachable = max(0, w.Unreachable-1)
	if sent && p.daemon.step() {
		request(p.daemon)
	}
	answered := sent && p.daemon.step()
	if answered {
		p.heard = time.Now()
	}
	w.Unlock()
	switch {
	case !sent:
		return whack.ErrUnsent
	case !answered:
		p.await(ctx, nil) // a frozen pluto holds its client until it is killed
		return whack.ErrDied
	}
	return nil
}

func (p *process) Submit(ctx context.Context, r whack.Request) (reply whack.Reply, err error) {
	r, err = p.protocol.Parse(r.Bytes)
	if err != nil {
		return "", err
	}
	err = p.serve(ctx, func(d *Daemon) { reply = p.carryOut(d, r) })
	return reply, err
}

func (p *process) carryOut(d *Daemon, r whack.Request) whack.Reply {
	// 4.x's addconn replaces a connection by a delete in the same request.
	if r.Ops.Has(whack.Replace) {
		r.Ops &^= whack.Delete
	}
	if r.Ops == whack.Unroute && strings.HasPrefix(r.Name, "#") {
		return d.downInstance(r.Name)
	}
	switch r.Ops.Main() {
	case whack.Add:
		var definition Definition
		if err := json.Unmarshal(whacktest.LastText(r.Bytes), &definition); err != nil {
			return whack.Line(whack.CodeClientProblem, err.Error())
		}
		reply := d.Add(r.Name, definition, r.Ops.Has(whack.Replace))
		// The definition's own auto= counts only when pluto loads the whole config.
		if r.Ops.Has(whack.Route) {
			d.Route(r.Name)
		}
		if r.Ops.Has(whack.Initiate) {
			d.Initiate(r.Name, netip.Addr{})
		}
		return reply
	case whack.Delete:
		return d.Delete(r.Name)
	case whack.Route:
		return d.Route(r.Name)
	case whack.Unroute:
		return d.Unroute(r.Name)
	case whack.Initiate:
		return d.Initiate(r.Name, p.protocol.RemoteHost(r))
	case whack.Down:
		return d.Down(r.Name)
	case whack.Listen:
		return d.Listen()
	case whack.RereadSecrets, whack.TrafficStatus:
		return ""
	default:
		return whack.Line(whack.CodeClientProblem, "the model doesn't know "+r.String())
	}
}

// answered is an exchange whose whole reply has come.
type answered struct{}

func (answered) Ended() bool                             { return true }
func (answered) Finish(context.Context, io.Writer) error { return nil }
func (answered) Answer([]byte) error                     { return nil }
func (answered) Close()                                  {}

func (p *process) Begin(ctx context.Context, r whack.Request, sink io.Writer) (whack.Exchange, error) {
	reply, err := p.Submit(ctx, r)
	if err != nil {
		return nil, err
	}
	_, err = io.WriteString(sink, string(reply))
	return answered{}, err
}

func (p *process) DoAll(ctx context.Context, requests []whack.Request, answered func(int, whack.Reply)) error {
	for i, r := range requests {
		reply, err := p.Submit(ctx, r)
		if err != nil {
			return err
		}
		answered(i, reply)
	}
	return nil
}

func (p *process) Whack(ctx context.Context, args ...string) (string, error) {
	value := func(option string) string { return args[slices.Index(args, option)+1] }
	host := func(option string) netip.Prefix { return netip.PrefixFrom(netip.MustParseAddr(value(option)), 32) }
	return "", p.serve(ctx, func(d *Daemon) {
		switch {
		case slices.Contains(args, "send-no-delete"):
			d.Silent = args[0] == "--impair"
		case slices.Contains(args, "--crash"):
			d.replaceTunnels(host("--crash").Addr(), true)
		case slices.Contains(args, "--oppohere"):
			d.Acquire(xfrm.Selector{Src: host("--oppohere"), Dst: host("--oppothere")})
		case slices.Contains(args, p.world.Version.Quirks().RekeyOption):
			d.Rekey(value("--name"))
		default:
			panic(fmt.Sprintf("the model doesn't know whack %q", args))
		}
	})
}

func (p *process) List(ctx context.Context, op whack.Op) (listing whack.Listing, err error) {
	err = p.serve(ctx, func(d *Daemon) {
		p.world.LastListed = time.Now()
		if op == whack.Status {
			listing, p.world.LastListedAll = d.Listing(), time.Now()
		} else {
			listing.States = d.states()
		}
	})
	return listing, err
}

func (p *process) Probe(ctx context.Context) error { return p.serve(ctx, func(*Daemon) {}) }

func (p *process) Lives() bool            { return p.daemon.Alive() }
func (p *process) Pid() int               { return 1 }
func (p *process) Pluto() whack.Pluto     { return p }
func (p *process) Done() <-chan struct{}  { return p.daemon.dead }
func (p *process) Secrets() pluto.Secrets { return p }

func (*process) AwaitChange(context.Context) bool { return false }
func (*process) Reread(context.Context) error     { return nil }
func (*process) NoteReply(whack.Reply) []error    { return nil }
func (*process) NoteClientsReply(whack.Reply)     {}
func (*process) Check() error                     { return nil }
func (*process) BeforeLoad()                      {}
func (*process) AfterLoad()                       {}
func (*process) Release()                         {}

func (p *process) Heard() time.Time {
	p.world.Lock()
	defer p.world.Unlock()
	return p.heard
}

func (p *process) Look() (sign pluto.Sign, err error) {
	p.world.Lock()
	defer p.world.Unlock()
	sign.Stat.State = 'R'
	if p.daemon.Frozen {
		sign.Stat.State = 'T'
	}
	return sign, nil
}

func (p *process) AwaitAnswer(ctx context.Context) bool { return p.await(ctx, p.answering) }

func (p *process) AwaitConfig(ctx context.Context, _ func()) (map[string]whack.Request, error) {
	if !p.await(ctx, p.loaded) {
		return nil, whack.ErrDied
	}
	held := map[string]whack.Request{}
	for _, name := range p.held {
		held[name] = p.protocol.Request(whack.Initiate, name, "")
	}
	return held, nil
}

func (p *process) Shutdown(ctx context.Context, _ whack.Request) (whack.Reply, error) {
	err := p.serve(ctx, func(d *Daemon) {
		p.exit = proc.Exit{}
		d.Shutdown()
	})
	if p.daemon.Alive() {
		return "", err
	}
	return "", nil
}

func (p *process) Kill() {
	p.world.Lock()
	defer p.world.Unlock()
	p.daemon.Kill()
}

func (p *process) Ending() pluto.Ending {
	<-p.daemon.dead
	p.world.Lock()
	defer p.world.Unlock()
	return pluto.Ending{Exit: p.exit}
}
