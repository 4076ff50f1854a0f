package test

import (
	"syscall"
	"testing"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

func TestRestoreWhenTheListenerIsRefused(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.V5)
	unchanged := plantForeign(p, "ip -o")
	p.b.stock()
	p.a.daemon = p.a.StartWithoutSeccompListener("pluto-supervisor", "run", "--claim-timeout", "1s")
	shown := p.a.awaitStatus("ready", func(s status.Status) bool { return s.Ready.OK })
	if shown.Preserve != "restore" || !hasProblem(shown, status.ProblemPreserve) {
		t.Fatalf("have %+v", shown)
	}
	p.connect(cable{}).Pause(true)
	// The faster flow gives the gap that the docs quote.
	flows := []*lab.Flow{p.connect(cable{subnet: 1, natt: true}), p.Flow(p.a.Client(0), p.b.Client(0), 200).Begin()}
	before := p.a.settled()

	// With IKE cut off, only the restored SAs can carry the traffic.
	p.b.Run("nft", "table inet fault { chain in { type filter hook input priority 0; udp dport 500 drop; udp dport 4500 @th,64,32 0 drop; }; }")
	for range 2 {
		p.a.crash()
		survived(t, flows...)
		flows[0].Begin()
		flows[1].Begin()
	}
	if reused := p.ReusedSequenceNumbers(); reused > 0 {
		t.Errorf("%d sequence numbers were used twice", reused)
	}
	p.b.Run("nft", "delete table inet fault")
	p.a.handedOver(before)
	survived(t, flows...)
	p.a.whack("--shutdown")
	unchanged("after the teardown")
	wantNoText(t, p.a.Run("nft", "list", "ruleset"), "pluto-supervisor")
}

func TestPreserveOffLetsPlutoFlush(t *testing.T) {
	longOnly(t)
	t.Parallel()
	p := newPair(t, lab.V5).start("--preserve", "off")
	flow := p.connect(cable{})
	p.a.crash()
	p.a.await("converged")
	if loss := flow.Measure(); loss.Out == 0 {
		t.Errorf("nothing was flushed: %v", loss)
	}
}

// The foreign SAs have no extended sequence numbers, so all their jumps together must stay below 2^32.
func TestRestoredSAsOutlastACrashLoop(t *testing.T) {
	longOnly(t)
	t.Parallel()
	p := newPair(t, lab.V5)
	unchanged := plantForeign(p, "ip -o")
	p.a.supervise("--preserve", "restore")
	for range 17 {
		p.a.Run("pluto-supervisor", "restart")
	}
	unchanged("after the restarts")
	if problems := p.a.status().Problems; len(problems) > 0 {
		t.Errorf("have %v", problems)
	}
}

func TestSupervisorKilledBetweenTheFlushAndTheRestore(t *testing.T) {
	longOnly(t)
	t.Parallel()
	p := newPair(t, lab.V5)
	flags := p.a.wrapPluto("if rm /run/flush 2>/dev/null; then kill -STOP $PPID; ip xfrm policy flush; ip xfrm state flush; kill -KILL $PPID; exit; fi")
	p.start(append(flags, "--preserve", "restore")...)
	flow := p.connect(cable{})
	p.a.settled()
	p.a.Write("/run/flush", "")
	lab.Must(t, syscall.Kill(p.a.pluto(), syscall.SIGKILL))
	p.a.daemon.Wait()
	wantEmpty(t, p.a.Kernel())

	// The next has only the kernel to go by, and no need of a curtain itself.
	p.a.Remove(p.a.rundir)
	p.a.supervise()
	wantNoText(t, p.a.Run("nft", "list", "ruleset"), "pluto-supervisor")
	flow.AwaitDark()
	cable{}.declare(p.a, p.b)
	flow.Measure()
	sealed(t, flow)
}
