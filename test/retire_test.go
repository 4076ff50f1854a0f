package test

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/nss/nsstest"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// stayBridged crashes a's pluto while its peer hears no IKE, so that the bridges stay until lift is called.
func (p pair) stayBridged() (lift func()) {
	p.t.Helper()
	p.a.settled()
	lift = p.b.dropIKE("")
	p.a.crash()
	return lift
}

func TestDeleteOrDownRemovesABridgeAtOnce(t *testing.T) {
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start()
		var flows []*lab.Flow
		for i := range 5 {
			flows = append(flows, p.connect(cable{subnet: i}))
			flows[i].Pause(i < 4)
		}
		p.stayBridged()
		left := func(i, sas int) lab.Kernel {
			t.Helper()
			k := p.a.Kernel()
			if len(k.SAs) != sas {
				t.Errorf("want %d SAs, have\n%v", sas, k)
			}
			return k.Matching(p.a.Subnet(i).String())
		}
		p.a.whack("--name", cable{}.name(), "--delete")
		wantEmpty(t, left(0, 8))
		p.a.whack("--name", cable{subnet: 1}.name(), "--terminate")
		wantEmpty(t, left(1, 6).Matching("mode tunnel"))

		// The same while pluto can't start.
		mend := p.a.keepPlutoFromStarting()
		p.a.strike(syscall.SIGKILL)
		p.a.awaitStatus("an error", func(s status.Status) bool { return s.Pluto.Error != "" })
		p.a.whack("--name", cable{subnet: 2}.name(), "--delete")
		wantEmpty(t, left(2, 4))
		p.a.whack("--name", cable{subnet: 3}.name(), "--terminate")
		wantText(t, left(3, 2).String(), "action block")
		mend()
		p.a.awaitState(cable{subnet: 3}.name(), status.Routed)
		p.a.await("ready")
		wantNoText(t, p.a.whack("--showstates"), cable{subnet: 1}.name(), cable{subnet: 3}.name())
		wantNoText(t, p.a.whack("--status"), cable{}.name(), cable{subnet: 2}.name())
		survived(t, flows[4])

		p.a.keepPlutoFromStarting()
		p.a.strike(syscall.SIGKILL)
		p.a.whack("--shutdown")
		wantEmpty(t, p.a.Kernel())
	})
}

func TestClientsShuntEndsABridge(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.b.stock()
		p.a.superviseInContainer()
		flow := p.connect(cable{})
		p.a.killContainer()
		p.a.Write(configPath, p.section("shunt", p.subnets(0, "type=drop", "authby=never", "leftid=", "rightid=", "auto=route")...))
		p.a.superviseInContainer()
		flow.AwaitDark()
		p.a.awaitKernel("no SA", func(k lab.Kernel) bool { return len(k.SAs) == 0 })
		sealed(t, flow)
	})
}

func TestPeerReturnsFromAnotherAddress(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) { returnFromAnotherAddress(t, v, false) })
}

func TestPeerReturnsFromAnotherAddressAfterOurCall(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) { returnFromAnotherAddress(t, v, true) })
}

func returnFromAnotherAddress(t *testing.T, v lab.System, afterOurCall bool) {
	p := newPair(t, v)
	p.a.Write(configPath, p.section("c", p.subnets(0, "right=%any")...))
	p.b.Write(configPath, p.section("c", p.subnets(0, "auto=start")...))
	p.a.supervise()
	p.b.stock()
	flow := p.flow(0)
	p.a.awaitState("c", status.Up)
	old := p.a.settled().SPIs()
	p.b.daemon.Stop(syscall.SIGKILL)
	p.b.Run("ip", "addr", "add", "192.0.2.22/24", "dev", "eth0")
	p.b.Write(configPath, p.section("c", p.subnets(0, "right=192.0.2.22", "auto=start")...))
	p.a.crash()
	if afterOurCall {
		p.a.awaitInitiate("c")
	}

	p.b.stock()
	p.a.awaitKernel("only the new tunnel and its guards", func(k lab.Kernel) bool {
		return len(k.SAs) == 2 && k.Matching(old[0]).Empty() && len(k.Matching("192.0.2.22").Policies) == 3 && len(k.Policies) == 6
	})
	flow.Begin()
	// Bare pluto would call nobody, and the old address may be a stranger's by now.
	callsNobody := func() error {
		if states := p.a.whack("--showstates"); strings.Contains(states, p.b.Addr.String()+":") || len(p.a.Kernel().SAs) != 2 {
			return fmt.Errorf("pluto calls the peer:\n%s", states)
		}
		return nil
	}
	lab.Eventually(t, callsNobody)
	lab.Throughout(t, 4*time.Second, callsNobody)
	survived(t, flow)
	p.a.wantRestarts(1)
}

func TestKeepForEndsInAClosedSelector(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.borrowOpenSSL()
		p.a.importByHand(nsstest.Issue(t, nsstest.Request{Name: "a"}))
		p.configure("start", p.subnets(1)...)
		p.a.Write(configPath, p.section("c", p.subnets(1, "auto=start", "leftcert=gateway")...))
		p.start("--keep-for", "20s", "--claim-timeout", "1s").a.await("converged")
		flows := []*lab.Flow{p.connect(cable{}), p.flow(1)}
		// The config still has it, but without its certificate the next pluto rejects it.
		p.a.Run("certutil", "-F", "-d", "sql:/var/lib/ipsec/nss", "-n", "gateway")
		lift := p.stayBridged()
		p.a.awaitStatus("c bridged, and why", func(s status.Status) bool {
			return connection(s, "c").State == status.Bridged && strings.Contains(connection(s, "c").Detail, "not loaded")
		})
		survived(t, flows...)
		p.a.Favour(false)

		p.a.awaitKernel("no SA", func(k lab.Kernel) bool { return len(k.SAs) == 0 })
		wantText(t, p.a.awaitState("c", status.Stuck).Detail, "not loaded")
		flows[0].AwaitDark()
		flows[1].AwaitDark()
		lift()
		p.a.awaitState(cable{}.name(), status.Up)
		sealed(t, flows...)

		// A stop that keeps gives the same limit, and the policies stay.
		flows[0].Begin()
		p.a.daemon.Stop(syscall.SIGTERM)
		p.a.awaitKernel("no SA", func(k lab.Kernel) bool { return len(k.SAs) == 0 })
		flows[0].AwaitDark()
		sealed(t, flows...)
	})
}

func TestOldInboundSALastsWhileItReceives(t *testing.T) {
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start()
		flow := p.connect(cable{})
		before := p.a.settled()
		// A peer that is slow to move to the new SA.
		old := before.Matching("dst " + p.a.Addr.String() + " proto esp spi").SPIs()[0]
		pin := fmt.Sprintf("src %v dst %v dir out", p.b.Subnet(0).Addr().Next(), p.a.Subnet(0))
		p.b.Shell(fmt.Sprintf("ip xfrm policy add %s priority 5 tmpl src %v dst %v proto esp spi %s reqid 16389 mode tunnel", pin, p.b.Addr, p.a.Addr, old))
		p.a.crash()
		p.a.await("converged")
		lab.Throughout(t, 4*time.Second, func() error {
			if p.a.Kernel().Matching(old).Empty() {
				return fmt.Errorf("the SA %s was removed while it received", old)
			}
			return nil
		})
		p.b.Shell("ip xfrm policy delete " + pin)
		p.a.handedOver(before)
		survived(t, flow)
	})
}

func TestOneWayTrafficIsHandedOver(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		for name, args := range map[string][]string{
			"log read": nil, "log in a file": {"--", "--logfile", "/run/pluto.log"}, "log lost": {"--", "--logfile", "/dev/null"},
		} {
			t.Run(name, func(t *testing.T) {
				p := newPair(t, v)
				// With INITIAL_CONTACT the peer drops the old SA at once. Only the log tells us in time, and must before the script ends.
				p.a.Write("/etc/slow", "#!/bin/sh\n[ $PLUTO_VERB != up-client ] || sleep 2\n")
				p.b.Write("/etc/slow", "#!/bin/sh\n")
				p.configure("start", p.subnets(0, "leftupdown=/etc/slow", map[bool]string{true: "initial-contact=yes"}[name != "log lost"])...).start(args...)
				flow := p.flow(0)
				flow.OutOnly()
				p.survivesCrash(flow)
			})
		}
	})
}

func TestCleanup(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		unchanged := plantForeign(p, "ip -s -o")
		foreign := p.a.Kernel()
		for _, end := range []func(){
			func() { p.a.daemon.Stop(syscall.SIGTERM) },
			func() {
				lift := p.stayBridged()
				p.a.killContainer()
				lift()
			},
		} {
			if p.b.daemon == nil {
				p.b.stock()
				cable{}.add(p.b, p.a)
			}
			p.a.superviseInContainer("--claim-timeout", "1s")
			cable{}.declare(p.a, p.b)
			spi := p.a.settled().Matching("192.0.2.2 ").SPIs()[0]
			end()
			left := p.a.Kernel()
			wantText(t, p.a.Run("pluto-supervisor", "cleanup", "--dry-run"), "would remove SA esp."+strings.TrimLeft(spi, "0x"), "would remove guard out "+p.a.Subnet(0).String())
			if diff := cmp.Diff(left, p.a.Kernel()); diff != "" {
				t.Errorf("the dry run changed the kernel:\n%s", diff)
			}
			wantText(t, p.a.Run("pluto-supervisor", "cleanup"), "removed SA")
			if diff := cmp.Diff(foreign, p.a.Kernel()); diff != "" {
				t.Errorf("cleanup left more than the foreign state:\n%s", diff)
			}
			wantText(t, p.a.Run("pluto-supervisor", "cleanup"), "nothing to remove")
		}
		unchanged("after cleanup")
	})
}

func TestDemotedGatewayGetsNoPolicyBack(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start()
		p.connect(cable{}).Pause(true)
		for _, demote := range []func(){
			func() {
				p.a.Run("ip", "-4", "xfrm", "policy", "deleteall")
				p.a.awaitState(cable{}.name(), status.Fenced)
			},
			// Here pluto dies before the supervisor can ask it anything.
			func() {
				lab.Must(t, syscall.Kill(p.a.pluto(), syscall.SIGSTOP))
				p.a.Run("ip", "-4", "xfrm", "policy", "deleteall")
			},
		} {
			demote()
			p.a.crash()
			p.a.await("converged")
			p.a.awaitState(cable{}.name(), status.Fenced)
			wantText(t, p.a.loaded()[cable{}.name()], "unrouted")
			wantEmpty(t, p.a.Kernel())

			p.a.Run("pluto-supervisor", "restart")
			p.a.awaitState(cable{}.name(), status.Up)
			// The poll that found the SAs may have read the policies just before. A request brings on another.
			p.a.whack("--listen")
			p.a.await("converged")
		}
	})
}

func TestTakeoverFromStockPluto(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("start", p.subnets(1)...).b.stock()
		p.a.stock()
		cable{}.add(p.b, p.a)
		p.a.awaitLog(p.a.daemon, "established Child SA")
		cable{}.declare(p.a, p.b)
		flows := []*lab.Flow{p.flow(0), p.flow(1)}
		before := withGuards(p.a.Kernel(), 2)
		p.a.Favour(true)

		p.a.daemon.Stop(syscall.SIGKILL)
		p.a.supervise()
		cable{}.declare(p.a, p.b)
		p.a.handedOver(before)
		survived(t, flows...)
	})
}
