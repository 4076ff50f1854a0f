package test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// stayAway lets an outage of the gateway pod run its course.
func (g *gateway) stayAway(flows ...*lab.Flow) {
	g.t.Helper()
	g.Favour(false)
	defer g.Favour(true)
	lab.Throughout(g.t, sized(20*time.Second, 5*time.Minute), func() error {
		sealed(g.t, flows...)
		return nil
	})
}

func TestContainerStaysAway(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.b.stock()
		hold := p.a.Start("pluto-supervisor", "hold")
		p.a.superviseInContainer()
		ends := func(id, family string, a, b netip.Addr, port string, subnetA, subnetB netip.Prefix) []string {
			return strings.Fields(fmt.Sprintf("--name %s %s --id @a-%[1]s --host %[3]v --ikeport %[5]s --client %[6]v --to --id @b-%[1]s --host %[4]v --ikeport %[5]s --client %[7]v",
				id, family, a, b, port, subnetA, subnetB))
		}
		natt := cable{subnet: 1, natt: true}
		others := map[string][]string{
			"ipv6": ends("ipv6", "--ipv6", p.a.Addr6, p.b.Addr6, "4500", p.a.Subnet6(), p.b.Subnet6()),
			"port": ends("port", "--ipv4", p.a.Addr, p.b.Addr, "4501", p.a.Subnet(2), p.b.Subnet(2)),
		}
		declare := func(g *gateway) {
			for _, name := range []string{"ipv6", "port"} {
				g.whack(append([]string{"--psk", "--encrypt", forceNATT(v)}, others[name]...)...)
				if g.whack("--listen"); g == p.a {
					g.whack("--name", name, "--initiate")
				}
			}
		}
		declare(p.b)
		declare(p.a)
		flows := []*lab.Flow{p.connect(natt), p.Flow(p.a.Client6(), p.b.Client6(), rate).Begin(), p.flow(2)}
		before := p.a.settled()
		if n := len(before.Matching("espinudp").SAs); n != 6 {
			t.Fatalf("%d SAs use NAT-T, want 6", n)
		}

		for _, port := range []string{"udp4-4500", "udp6-4500", "udp4-4501"} {
			p.a.awaitLog(hold, port)
		}
		p.a.killContainer()
		p.a.stayAway(flows...)
		if limited := strings.Count(p.a.Run("ip", "-s", "xfrm", "state"), "hard 288"); limited != 6 {
			t.Errorf("hold has given %d SAs their time limit, want 6", limited)
		}
		p.a.superviseInContainer()
		natt.declare(p.a, p.b)
		declare(p.a)
		p.a.handedOver(before)
		survived(t, flows...)
	})
}

func TestNewContainerClaimsWhatIsDeclaredAgain(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.b.stock()
		p.a.superviseInContainer()
		// Server mode: we only add, and the peer initiates.
		server := func(g *gateway, peer string) {
			g.whack("--psk", "--encrypt", "--name", "server", "--id", "@server", "--host", p.a.Addr.String(), "--client", p.a.Subnet(2).String(),
				"--to", "--id", "@client", "--host", peer, "--client", p.b.Subnet(2).String())
		}
		server(p.a, "%any")
		server(p.b, p.b.Addr.String())
		p.b.whack("--name", "server", "--initiate")
		flows := []*lab.Flow{p.connect(cable{}), p.flow(2)}
		before := p.a.settled()
		p.connect(cable{subnet: 1}).Pause(true)

		p.a.killContainer()
		p.a.stayAway(flows...)
		lift := p.b.dropIKE("")
		p.a.superviseInContainer("--claim-timeout", "8s")
		if unclaimed := p.a.status().Unclaimed; len(unclaimed) != 3 {
			t.Errorf("want three tunnels that wait, have %v", unclaimed)
		}
		cable{}.declare(p.a, p.b)
		server(p.a, "%any")
		p.a.awaitLog(p.a.daemon, "not declared again")
		wantEmpty(t, p.a.Kernel().Matching(p.a.Subnet(1).String()))
		p.a.awaitState("server", status.Bridged)
		survived(t, flows...)

		lift()
		p.a.handedOver(before)
		survived(t, flows...)
	})
}

func TestHoldKeepsARealNATOpen(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		n := lab.NewNet(t)
		p := pair{n, t, newGateway(t, n.HostsBehindNAT(12*time.Second, v, "a")[0]), newGateway(t, n.Host("b", v))}
		p.a.setup("keep-alive=3")
		p.a.Write(configPath, p.section("c", p.subnets(0, "auto=start")...))
		p.b.Write(configPath, p.section("c", p.subnets(0, "left=%any")...))
		p.b.stock()
		hold := p.a.Start("pluto-supervisor", "hold")
		p.a.superviseInContainer()
		flow := p.flow(0)
		// Here hold and the supervisor both find pluto gone, and both set about its SAs.
		p.survivesCrash(flow)
		before := p.a.settled()

		// With no traffic, only keepalives can hold the mapping; and a new one would have another port.
		flow.Pause(true)
		p.a.awaitLog(hold, "udp4-4500")
		p.a.killContainer()
		p.a.stayAway(flow)
		flow.Pause(false)
		survived(t, flow)
		p.a.superviseInContainer()
		p.a.handedOver(before)
		survived(t, flow)
	})
}

func TestSupervisorKilledAtEveryStageOfARecovery(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start()
		flows := []*lab.Flow{p.connect(cable{}), p.connect(cable{subnet: 1})}
		before := p.a.settled()
		p.a.daemon.Stop(syscall.SIGKILL)
		for _, stage := range []string{"supervising pluto", "Starting Pluto", `": added `, "pluto is ready", "sent IKE_SA_INIT", "established Child SA"} {
			p.a.launch()
			p.a.awaitLog(p.a.daemon, stage)
			p.a.daemon.Stop(syscall.SIGKILL)
		}
		p.a.supervise()
		p.a.handedOver(before)
		// A pluto killed between its IKE_AUTH and the answer leaves the peer sending on an SA that we never got.
		sealed(t, flows...)
		for _, flow := range flows {
			if loss := flow.Measure(); loss.Out > 0 {
				t.Errorf("have %v", loss)
			}
		}
	})
}

func TestNoAcknowledgedDefinitionIsLost(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		const ledger = "/run/pluto/state/ledger"
		g := alone(t, v)
		g.supervise()
		adder := g.Start("sh", "-c", `i=0; while i=$((i+1)); do `+whackPath+
			` --name c$i --psk --encrypt --host 192.0.2.1 --to --host 198.18.$((i/250)).$((i%250+1)) >/dev/null 2>&1 && echo "c$i" || sleep 0.3; done`)
		for range 3 {
			g.awaitStatus("more connections", func(status.Status) bool {
				return strings.Count(g.daemon.Output(), `": added `) > len(strings.Fields(adder.Output()))/2+5
			})
			g.daemon.Stop(syscall.SIGKILL)
			g.Write(ledger, g.Read(ledger)+`0badc0de {"put":[{"name":"cut sh`)
			g.supervise()
		}
		acknowledged := strings.Fields(adder.Stop(syscall.SIGKILL).Output)
		loaded := g.loaded()
		if missing := slices.DeleteFunc(slices.Clone(acknowledged), func(name string) bool { return loaded[name] != "" }); len(missing) > 0 || len(acknowledged) < 3 {
			t.Errorf("of %d acknowledged connections, these are lost: %v", len(acknowledged), missing)
		}
		if problems := g.status().Problems; len(problems) > 0 {
			t.Errorf("a write that was cut short counts as damage: %v", problems)
		}

		g.daemon.Stop(syscall.SIGKILL)
		g.Write(ledger, strings.ReplaceAll(g.Read(ledger), `"name":"`+acknowledged[0]+`"`, "\x00\x00"))
		g.Write("/run/pluto/state/snapshot", "{")
		g.supervise()
		wantText(t, g.Run("pluto-supervisor", "status"), "ledger is damaged", "set aside as "+ledger+".damaged", "snapshot")
		if now := g.loaded(); now[acknowledged[0]] != "" || now[acknowledged[1]] == "" || !g.Exists(ledger+".damaged") {
			t.Errorf("want all but %s, have %v", acknowledged[0], now)
		}
	})
}

func TestNothingIsReplayedInAnotherBootOrNamespace(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.Write("/run/boot_id", "11111111-2222-3333-4444-555555555555\n")
		for _, elsewhere := range [][]string{
			{"unshare", "--net", "pluto-supervisor", "run"},
			{"unshare", "--mount", "sh", "-ec", "mount --bind /run/boot_id /proc/sys/kernel/random/boot_id; exec pluto-supervisor run"},
		} {
			g.supervise()
			g.addWithUpdown("c", 2, "#!/bin/sh\n")
			g.daemon.Stop(syscall.SIGKILL)
			g.daemon = g.Start(elsewhere...)
			g.await("ready")
			if loaded, problems := g.loaded(), g.status().Problems; len(loaded)+len(problems) > 0 {
				t.Errorf("%v: have %v, with %v", elsewhere[:2], loaded, problems)
			}
			g.daemon.Stop(syscall.SIGKILL)
		}
	})
}

func TestRestartTakesTheConfigForTheTruth(t *testing.T) {
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		removed := p.section("removed-auto", p.subnets(0, "auto=start")...) + p.section("removed-by-hand", p.subnets(1, "auto=")...)
		deleted := p.section("deleted", p.subnets(2)...)
		p.a.Write(configPath, removed+deleted+p.section("changed", p.subnets(3, "auto=")...))
		p.b.Write(configPath, p.section("c0", p.subnets(0)...)+p.section("c1", p.subnets(1)...))
		p.start().a.await("converged")
		p.a.Run(addconnPath, "removed-by-hand", "changed")
		p.a.whack("--name", "removed-by-hand", "--initiate")
		p.a.whack("--name", "deleted", "--delete")
		// One controller removes its file after the add. Another shares our ipsec.conf, but has an included file of its own.
		p.a.Write("/run/scratch.conf", p.section("from-scratch-file", p.subnets(6)...))
		p.a.Shell(addconnPath + " --config /run/scratch.conf from-scratch-file; rm /run/scratch.conf")
		p.a.Write("/run/theirs.conf", p.section("theirs", p.subnets(5)...))
		p.a.Run("unshare", "--mount", "sh", "-ec", fmt.Sprintf("mount --bind /run/theirs.conf %s; %s theirs", configPath, addconnPath))
		lab.Eventually(t, func() error {
			if !strings.Contains(p.a.Read("/run/pluto/state/ledger"), `"elsewhere":true`) {
				return fmt.Errorf("the ledger has not been compared with the files")
			}
			return nil
		})

		p.a.Write(configPath, deleted+p.section("changed", p.subnets(4, "auto=")...))
		p.a.Run("pluto-supervisor", "restart")
		p.a.Run("pluto-supervisor", "open", "removed-auto") // a client's section leaves nothing closed
		wantEmpty(t, p.a.Kernel())
		loaded := p.a.loaded()
		kept := loaded["deleted"] != "" && loaded["theirs"] != "" && loaded["from-scratch-file"] != ""
		if len(loaded) != 4 || !kept || !strings.Contains(loaded["changed"], p.a.Subnet(4).String()) {
			t.Errorf("have %v", loaded)
		}
		p.a.await("converged")
	})
}

func TestUpgradeUnderTraffic(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.V4)
	p.configure("", p.subnets(2, "leftsubnet=", fmt.Sprintf("leftsubnets=%v,%v", p.a.Subnet(2), p.a.Subnet(3)))...).start()
	p.a.Run(addconnPath, "c")
	p.a.whack("--name", "c", "--initiate")
	// Without --esn, 4.10's whack proposes what no 5.x does, supervised or not.
	flows := []*lab.Flow{p.connect(cable{natt: true, extra: []string{"--esn"}}), p.flow(2), p.Flow(p.a.Client(3), p.b.Client(2), rate).Begin()}
	// 5.x has no such option.
	p.a.whack("--name", "obsolete", "--psk", "--encrypt", "--host", "192.0.2.1", "--to", "--host", "192.0.2.9", "--no-ikepad")
	before := p.a.settled()

	oldSocket := p.a.socketType()
	p.a.Upgrade(lab.V5)
	if p.a.socketType() == oldSocket {
		wantFailure(t, p.a.tryWhack("--briefstatus"), "pluto-supervisor restart")
		wantText(t, p.a.whack("--status"), cable{}.name())
	} else { // the new whack can't connect, as it couldn't to the old pluto
		wantFailure(t, p.a.tryWhack("--status"), "wrong type")
	}
	p.a.awaitStatus("the upgrade noticed", func(s status.Status) bool { return hasProblem(s, status.ProblemUpgrade) })

	p.a.Write("/run/broken", "#!/bin/sh\necho 'error while loading shared libraries' >&2; exit 127\n")
	p.a.Bind(p.a.Path("/run/broken"), plutoPath)
	wantFailure(t, p.a.Try("pluto-supervisor", "restart"), "not restarting", "shared libraries")
	p.a.wantNoRestart()
	lab.Must(t, syscall.Unmount(p.a.Path(plutoPath), 0))

	p.a.Run("pluto-supervisor", "restart")
	wantText(t, p.a.awaitState("obsolete", status.Stuck).Detail, "declare it again")
	p.a.whack("--name", "obsolete", "--delete")
	p.a.handedOver(before)
	survived(t, flows...)
	if status := p.a.status(); status.Pluto.Version != lab.V5.Name || len(status.Problems) > 0 || len(p.a.Kernel().Matching("espinudp").SAs) < 2 {
		t.Errorf("have %+v", status)
	}
}

func TestStraySIGTERM(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("start", p.subnets(1)...).start().a.await("converged")
		flows := []*lab.Flow{p.connect(cable{}), p.flow(1)}
		// The peer is told that the tunnels are gone, and without traps would be the one to leak.
		p.b.whack("--route", "--name", "c")
		p.b.whack("--route", "--name", cable{}.name())
		before := p.a.settled()
		p.a.strike(syscall.SIGTERM)
		p.a.handedOver(before)
		for _, flow := range flows {
			t.Log(flow.Measure())
		}
		sealed(t, flows...)
	})
}

func TestFullStateDirectoryStopsNoTunnel(t *testing.T) {
	longOnly(t)
	t.Parallel()
	p := newPair(t, lab.V5)
	p.a.mountSmallState()
	p.start().a.fillState()
	flows := []*lab.Flow{p.connect(cable{}), p.connect(cable{subnet: 1})}
	p.survivesCrash(flows...)

	p.a.Remove(fillerPath)
	p.a.awaitStatus("no problem", func(s status.Status) bool { return len(s.Problems) == 0 })
	before := p.a.settled()
	p.a.daemon.Stop(syscall.SIGKILL)
	p.a.Shell("mount -o remount,ro /run/pluto/state")
	p.a.supervise()
	p.a.handedOver(before)
	survived(t, flows...)
	p.a.awaitStatus("the problem", func(s status.Status) bool { return hasProblem(s, status.ProblemUnwritable) })
}
