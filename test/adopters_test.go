//go:build deploy

package test

import (
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

func TestDeploySubmariner(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		// The gateway is PID 1, waits for the socket's file, and ends if its child does.
		for _, g := range []*gateway{p.a, p.b} {
			g.useStockUpdown()
			g.daemon = g.StartContainer("sh", "-c", "sh "+lab.Files+"/packaging/submariner/pluto --stderrlog & wait")
			g.awaitFile(gatePath)
		}
		add := func(g, peer *gateway, i int, ours, host, theirs string) string {
			name := cable{subnet: i}.name()
			g.Shell(fmt.Sprintf(`ipsec whack --listen
				ipsec whack --psk --encrypt %s --name %s --id @%v-0-%d --host %[3]v --client %[5]v %s \
					--to --id @%v-0-%[4]d --host %[8]s --client %v %s --dpdaction=hold --dpddelay 30`,
				forceNATT(v), name, g.Addr, i, g.Subnet(i), ours, peer.Addr, host, peer.Subnet(i), theirs))
			return name
		}
		// In subnet 1 we are the client, in subnet 2 the server, and in subnet 0 both ends initiate.
		for i, roles := range map[int][2]*gateway{1: {p.a, p.b}, 2: {p.b, p.a}} {
			client, server := roles[0], roles[1]
			add(server, client, i, "--ikeport 4500", "%any", "")
			name := add(client, server, i, "", server.Addr.String(), "--ikeport 4500")
			client.Shell("ipsec whack --route --name " + name + "; ipsec whack --initiate --asynchronous --name " + name)
			client.await("converged")
		}
		both := cable{natt: true, extra: []string{"--dpddelay", "30"}}
		p.connect(both).Pause(true)
		p.b.Shell("ipsec whack --route --name " + both.name() + "; ipsec whack --initiate --asynchronous --name " + both.name())
		poller := p.a.Start("sh", "-ec", "while ipsec whack --trafficstatus; do sleep 1; done")

		p.survivesCrash(p.flow(0), p.flow(1), p.flow(2))
		if !p.a.daemon.Running() || !poller.Running() {
			t.Error("the crash reached the gateway process")
		}
		wantText(t, p.a.Run("ipsec", "whack", "--trafficstatus"), cable{subnet: 0}.name(), cable{subnet: 1}.name(), cable{subnet: 2}.name(), "inBytes=")
	})
}

// Debian has Open vSwitch's monitor with Libreswan 5.2.
func TestDeployOpenVSwitch(t *testing.T) {
	t.Parallel()
	n := lab.NewNet(t)
	var nodes []*gateway
	for _, name := range []string{"a", "b", "c"} {
		nodes = append(nodes, newGateway(t, n.Host(name, lab.V5)))
	}
	overlay := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{100, 64, 0, byte(i + 1)}) }
	var monitor *lab.Process
	for i, g := range nodes {
		g.Remove(secretsPath)
		g.supervise()
		script := `modprobe -a openvswitch vport-geneve; mkdir -p /run/openvswitch; rm -f /tmp/db; ovsdb-tool create /tmp/db
			ovsdb-server /tmp/db --remote=punix:/run/openvswitch/db.sock --pidfile --detach
			ovs-vswitchd --pidfile --detach
			ovs-vsctl set Open_vSwitch . other_config:ipsec_skb_mark=0/1 -- add-br br0 -- set bridge br0 fail_mode=secure`
		for j, peer := range nodes {
			if j != i {
				script += fmt.Sprintf(` -- add-port br0 to%s -- set interface to%[1]s type=geneve ofport_request=%d options:local_ip=%v options:remote_ip=%v options:psk=a-key-for-the-lab-and-long-enough`,
					peer.Name, j+1, g.Addr, peer.Addr)
			}
		}
		g.Shell(script + fmt.Sprintf(`
			ovs-ofctl add-flow br0 in_port=LOCAL,actions=flood; ovs-ofctl add-flow br0 priority=1,actions=LOCAL
			ip addr add %v/24 dev br0; ip link set br0 up mtu 1300`, overlay(i)))
		process := g.Start("python3", "/usr/share/openvswitch/scripts/ovs-monitor-ipsec", "unix:/run/openvswitch/db.sock", "--ike-daemon=libreswan",
			"--no-restart-ike-daemon", "--ipsec-conf=/etc/ipsec.d/ovs.conf", "--root-ipsec-conf=/etc/ipsec.conf",
			"--ipsec-secrets=/etc/ipsec.d/ovs.secrets", "--ipsec-d=/var/lib/ipsec/nss", "--verbose=console:info")
		if g.awaitLog(process, "Refreshing is done"); i == 0 {
			monitor = process
		}
	}
	a := nodes[0]
	flows := []*lab.Flow{n.Flow(a.At(overlay(0)), nodes[1].At(overlay(1)), rate), n.Flow(a.At(overlay(0)), nodes[2].At(overlay(2)), rate)}
	for _, g := range nodes {
		g.awaitStatus("four connections up", func(s status.Status) bool {
			return strings.Count(fmt.Sprint(s.Connections), " up addconn ") == 4 && s.Converged.OK
		})
	}
	// 5.2 rejects both the monitor's command for its drop rules and their text. This is the rule as 5.2 takes it.
	a.Write("/etc/drop.conf", section("prevent_unencrypted_geneve", "type=drop", "authby=never", "mark=0/1",
		fmt.Sprint("left=", a.Addr), "leftprotoport=udp/6081", "right=%any", "rightsubnet=0.0.0.0/0"))
	a.Run("ipsec", "add", "--config", "/etc/drop.conf", "prevent_unencrypted_geneve")
	a.Run("ipsec", "route", "prevent_unencrypted_geneve")
	a.await("converged")
	loaded := a.loaded()
	if !strings.Contains(loaded["prevent_unencrypted_geneve"], "routed-never") {
		t.Fatalf("there is no drop rule: %v", loaded)
	}

	actions := regexp.MustCompile(`removing|Adding ipsec|Starting ipsec|Failed to`)
	before := len(actions.FindAllString(monitor.Output(), -1))
	pair{n, t, a, nodes[1]}.survivesCrash(flows...)
	// The monitor reconciles every 15 s.
	lab.Throughout(t, 20*time.Second, func() error {
		if now := actions.FindAllString(monitor.Output(), -1); len(now) > before {
			return fmt.Errorf("the monitor has acted: %v", now[before:])
		}
		return nil
	})
	if diff := cmp.Diff(loaded, a.loaded()); diff != "" {
		t.Errorf("pluto came back different:\n%s", diff)
	}
	survived(t, flows...)

	// To take the keys away is how IPsec is turned off.
	a.Run("ipsec", "delete", "prevent_unencrypted_geneve")
	for _, g := range nodes {
		for _, peer := range nodes {
			if peer != g {
				g.Run("ovs-vsctl", "remove", "interface", "to"+peer.Name, "options", "psk")
			}
		}
	}
	for _, g := range nodes {
		g.awaitKernel("nothing", lab.Kernel.Empty)
	}
	for _, flow := range flows {
		flow.BeginInTheClear()
	}
}

// A router is Neutron's: a network namespace, and a directory that stands for /etc and /run in each call.
type router struct {
	*gateway
	dir, enter string
}

func (g *gateway) router(id string, ownNamespace bool) router {
	g.t.Helper()
	r := router{gateway: g, dir: "/srv/" + id}
	if ownNamespace {
		r.enter = fmt.Sprintf("nsenter --net=/proc/%d/ns/net ", g.Start("unshare", "--net", "sleep", "1h").Pid())
	}
	r.configure(routerSection(id, "add"))
	return r
}

func routerSection(id, auto string) string {
	return section(id, "left=192.0.2.1", "right=192.0.2.2", "leftsubnet=10.1.0.0/28", "rightsubnet=10.2.0.0/28", "authby=secret", "auto="+auto)
}

func (r router) configure(config string) {
	r.t.Helper()
	r.Write(r.dir+"/etc/ipsec.conf", "config setup\n"+config)
	r.Write(r.dir+"/etc/ipsec.secrets", sharedKey)
	r.Write(r.dir+"/var/run/.keep", "")
}

// ipsec is one call through Neutron's wrapper, which reads both pipes to their end.
func (r router) ipsec(args string) lab.Result {
	r.t.Helper()
	return r.Try("bash", "-o", "pipefail", "-c", fmt.Sprintf(
		`%sunshare --mount sh -c 'mount --bind %s/etc /etc; mount --bind %[2]s/var/run /run; /usr/sbin/ipsec %s' 2>&1 | cat`, r.enter, r.dir, args))
}

func (r router) must(args string) string {
	r.t.Helper()
	result := r.ipsec(args)
	if result.Code != 0 {
		r.t.Fatalf("ipsec %s: %v", args, result)
	}
	return result.Output
}

const startRouter = "pluto --use-xfrm --uniqueids"

func TestDeployNeutron(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.standInForPluto()
		r := p.a.router("vpn", false)
		p.a.rundir = r.dir + "/var/run/pluto"
		p.b.Write(configPath, p.section("c", p.subnets(0, "leftid=", "rightid=")...))
		p.b.stock()
		// From an earlier boot: the pid is now another process's.
		p.a.Write(p.a.rundir+"/pluto.pid", fmt.Sprintln(p.b.daemon.Pid()))
		p.a.leaveDeadSocket(p.a.rundir + "/pluto.ctl")
		start := func() {
			if out := r.must(startRouter); out != "" {
				t.Errorf("the start printed %q", out)
			}
			r.must("whack --listen")
			r.must("whack --name vpn --asynchronous --initiate")
		}
		start()
		flow := p.flow(0)
		if twice := r.ipsec(startRouter); twice.Code != 10 || !strings.Contains(twice.Output, "is in use") {
			t.Errorf("a second start gives %v", twice)
		}

		before := p.a.settled()
		lab.Must(t, syscall.Kill(p.a.status().Pluto.Pid, syscall.SIGKILL))
		p.a.awaitStatus("a restart", func(s status.Status) bool { return s.Restarts == 1 })
		p.a.awaitKernel("the old SAs gone", func(k lab.Kernel) bool { return k.Matching(before.SPIs()[0]).Empty() && len(k.SAs) == 2 })
		wantText(t, r.must("whack --status"), "esp.")
		survived(t, flow)

		r.must("whack --name vpn --terminate")
		r.must("whack --shutdown && /usr/sbin/ipsec " + startRouter)
		r.must("whack --name vpn --asynchronous --initiate")
		flow.Begin()

		p.a.Remove(r.dir)
		p.a.awaitKernel("nothing", lab.Kernel.Empty)
		p.a.awaitNoProcess()
	})
}

// Neutron changes a service by stopping pluto and starting it on another config. What that no longer has must pass, as on bare pluto.
func TestDeployNeutronDropsASite(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.standInForPluto()
		r := p.a.router("vpn", false)
		r.configure(routerSection("vpn", "start"))
		lan := p.lanPath(0)
		r.must(startRouter)
		awaitClosed(t, lan)

		r.must("whack --name vpn --terminate")
		r.must("whack --shutdown")
		r.configure("")
		r.must(startRouter)
		awaitOpen(lan)
		wantEmpty(t, p.a.Kernel())
	})
}

func (g *gateway) awaitNoProcess() {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		if left := append(g.Pids("pluto-superviso"), g.Pids("pluto.distrib")...); len(left) > 0 {
			return fmt.Errorf("the processes %v are left", left)
		}
		return nil
	})
}

func TestDeployTwentyRouters(t *testing.T) {
	t.Parallel()
	g := alone(t, lab.V4)
	g.standInForPluto()
	var routers []router
	for i := range 20 {
		r := g.router(fmt.Sprint("vpn", i), true)
		r.must(startRouter)
		routers = append(routers, r)
	}
	for i, r := range routers {
		if status := r.must("whack --status"); strings.Count(status, fmt.Sprintf(`"vpn%d":`, i)) == 0 || !strings.Contains(status, "loaded 1,") {
			t.Errorf("router %d has\n%s", i, status)
		}
		if i%2 == 0 {
			r.must("whack --shutdown")
		} else {
			g.Remove(r.dir)
		}
	}
	g.awaitNoProcess()
}
