package test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

func rekeyOption(v lab.System) string {
	return map[lab.System]string{lab.V4: "--rekey-ipsec", lab.V5: "--rekey-child"}[v]
}

// dropReplies makes g lose the answers to its exchanges of that type, until lift is called.
func (g *gateway) dropReplies(exchange int) (lift func()) {
	g.t.Helper()
	const response = 0x20
	return g.dropIKE(fmt.Sprintf("@th,208,8 %d @th,216,8 & %d != 0", exchange, response))
}

// IKEv2's exchange types.
const ikeAuth, createChildSA, informational = 35, 36, 37

func TestCrashDuringARekey(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start()
		flow := p.connect(cable{})
		// The peer rekeys. First it never gets the new SAs that we have; then it has moved to them, and the old ones are still there.
		for _, fault := range []func() func(){
			func() func() { return p.b.dropReplies(createChildSA) },
			func() func() { return p.a.dropIKE(fmt.Sprint("@th,208,8 ", informational)) },
		} {
			before := p.a.settled()
			lift := fault()
			p.b.Start(whackPath, "--name", cable{}.name(), rekeyOption(v), "--asynchronous")
			p.a.awaitKernel("two generations", func(k lab.Kernel) bool { return len(k.SAs) == 4 })
			release := p.a.keepPlutoFromStarting()
			p.a.strike(syscall.SIGKILL)
			// By now the bridge is pinned; until then, what pluto sent on SAs that the peer lacks was lost.
			p.a.awaitStatus("an error", func(s status.Status) bool { return s.Pluto.Error != "" })
			flow.Begin()
			lift()
			release()
			p.a.handedOver(before)
			survived(t, flow)
			sealed(t, flow)
		}
	})
}

// loseAuthReply leaves a with new SAs that its peer lacks. Both ends crash, and so both keep the old SAs.
// Our own initiate goes nowhere, and the peer's gets as far as our reply.
func loseAuthReply(t *testing.T, v lab.System) (p pair, flow *lab.Flow, before lab.Kernel, lift func()) {
	t.Helper()
	p = newPair(t, v)
	p.a.supervise()
	p.b.supervise()
	flow = pair{p.Net, t, p.b, p.a}.connect(cable{})
	before = p.a.settled()
	const initRequest = "0x2208"
	lift = p.b.dropIKE(fmt.Sprintf("@th,208,16 { %s, 0x%02x20 }", initRequest, ikeAuth))
	p.a.crash()
	p.b.crash()
	p.a.awaitKernel("new SAs beside the old", func(k lab.Kernel) bool { return len(k.SAs) == 4 })
	return p, flow, before, lift
}

func TestLostAuthReply(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p, flow, before, lift := loseAuthReply(t, v)
		survived(t, flow)
		lift()
		p.a.handedOver(before)
		survived(t, flow)
	})
}

func TestSecondCrashInMidHandover(t *testing.T) {
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p, flow, before, lift := loseAuthReply(t, v)
		p.a.crash()
		survived(t, flow)
		lift()
		p.a.handedOver(before)
		survived(t, flow)
	})
}

func TestPeerThatIgnoresTheNewSAsIsAskedAgain(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p, flow, before, _ := loseAuthReply(t, v)
		// From now on only an exchange that we begin can succeed.
		p.b.Run("nft", "flush chain inet fault in; add rule inet fault in udp dport 500 @th,208,16 0x2320 drop")
		p.a.awaitLog(p.a.daemon, "the peer ignores the new SAs")
		p.a.awaitStatus("no bridge", func(s status.Status) bool { return s.BridgedSAs == 0 })
		wantEmpty(t, p.a.Kernel().Matching(before.SPIs()[0]))
		survived(t, flow)
	})
}

func TestTenCrashesInARow(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start()
		flow := p.connect(cable{})
		before := p.a.settled()
		// Some come before pluto is ready, some in the midst of the handover.
		for i := range 10 {
			if p.a.strike(syscall.SIGKILL); i%2 == 1 {
				established := strings.Count(p.a.daemon.Output(), "established Child SA")
				lab.Eventually(t, func() error {
					if strings.Count(p.a.daemon.Output(), "established Child SA") == established {
						return fmt.Errorf("crash %d: no new SA", i)
					}
					return nil
				})
			} else {
				p.a.awaitStatus("a pluto", func(s status.Status) bool { return s.Pluto.Pid != 0 })
			}
		}
		p.a.handedOver(before)
		loss := flow.Measure()
		if t.Log(loss); loss.Cleartext > 0 || loss.Out > 0 || loss.Dark > 5*darkLimit {
			t.Errorf("five handovers: %v", loss)
		}
	})
}

func TestBothEndsCrashAtOnce(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.supervise()
		p.b.supervise()
		cable{}.add(p.b, p.a)
		p.b.whack("--name", cable{}.name(), "--route")
		cable{}.declare(p.a, p.b)
		p.a.await("converged")
		p.b.whack("--name", cable{}.name(), "--initiate", "--asynchronous")
		flow := p.flow(0)
		for range sized(3, 20) {
			before := map[*gateway]lab.Kernel{p.a: p.a.settled(), p.b: p.b.settled()}
			restarts := p.a.status().Restarts
			flow.Begin()
			for _, pid := range []int{p.a.pluto(), p.b.pluto()} {
				lab.Must(t, syscall.Kill(pid, syscall.SIGKILL))
			}
			for g := range before {
				g.awaitStatus("a restart", func(s status.Status) bool { return s.Restarts > restarts })
			}
			for g, kernel := range before {
				g.handedOver(kernel)
			}
			survived(t, flow)
		}
	})
}

// The wall clock is the whole guest's, so nothing runs beside this.
func TestWallClockStepsBack(t *testing.T) {
	longOnly(t)
	lab.NeedGuest(t, "steps the wall clock")
	step := func(by time.Duration) {
		now := unix.NsecToTimeval(time.Now().Add(by).UnixNano())
		lab.Must(t, unix.Settimeofday(&now))
	}
	for _, v := range lab.Versions {
		t.Run(v.Name, func(t *testing.T) {
			p := newPair(t, v).start()
			flow := p.connect(cable{})
			before := p.a.settled()
			step(-time.Hour)
			defer step(time.Hour)
			p.a.crash()
			// The peer's clock has stepped too, and it has no supervisor to keep it from preferring its old SA.
			p.a.await("converged")
			p.b.Run("ip", "xfrm", "state", "deleteall", "spi", before.Matching("dst " + p.a.Addr.String() + " proto esp spi").SPIs()[0])
			p.a.handedOver(before)
			survived(t, flow)
		})
	}
}

func TestKernelEventsOverflow(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start("--probe-timeout", "1m")
		flow := p.connect(cable{})
		before := p.a.settled()
		// While the supervisor is deaf, a flood fills its socket, and the events of a rekey are lost behind that.
		p.a.daemon.Signal(syscall.SIGSTOP)
		const policy = "src 10.66.0.0/16 dst 10.67.0.0/16 dir out"
		p.a.Write("/run/flood", strings.Repeat("xfrm policy update "+policy+"\n", 6000)+"xfrm policy delete "+policy+"\n")
		p.a.Run("ip", "-batch", "/run/flood")
		p.b.whack("--name", cable{}.name(), rekeyOption(v))
		if drops := p.a.Shell(`awk '$2 == 6 && $4 == "0000000e" { print $9 }' /proc/net/netlink`); strings.Trim(drops, "0\n") == "" {
			t.Fatalf("the socket did not overflow: %q", drops)
		}
		p.a.daemon.Signal(syscall.SIGCONT)
		p.a.crash()
		p.a.handedOver(before)
		survived(t, flow)
	})
}
