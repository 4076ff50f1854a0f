package test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

func TestClientsSeeWhatTheySeeOfBarePluto(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		auto := map[lab.System]string{lab.V4: "ipsec auto --", lab.V5: "ipsec "}[v]
		add := whackPath + " --name w --psk --encrypt --host 192.0.2.1 --client 10.1.9.0/24 --to --host 192.0.2.2 --client 10.2.9.0/24"
		commands := []string{
			add, add, add + " --esp nonsense --name x", whackPath + " --name w --route", whackPath + " --name w --unroute",
			whackPath + " --name nobody --route", whackPath + " --name nobody --initiate", whackPath + " --name nobody --delete",
			addconnPath + " file", addconnPath + " nobody", auto + "replace file", auto + "route file", auto + "down file",
			"ipsec status | grep -v -e '^[0 ]*$' -e 'whack\\|rundir' | sed 's|configfile=/run/pluto/child/config/|configfile=/|'", "ipsec trafficstatus", "ipsec briefstatus", "ipsec showstates",
			whackPath + " --rereadsecrets", whackPath + " --listen", whackPath + " --debug none", whackPath + " --fipsstatus",
			addconnPath + " --config /etc/more.conf --autoall", whackPath + " --name started --delete >/dev/null",
			whackPath + " --unlisten", whackPath + " --name w --route", auto + "delete file", whackPath + " --name w --delete",
			whackPath + " --shutdown", whackPath + " --status",
		}
		transcript := func(start func(*gateway)) []string {
			g := alone(t, v)
			g.Write(configPath, section("file", "left=192.0.2.1", "right=192.0.2.2", "authby=secret"))
			g.Write("/etc/more.conf", section("routed", "left=192.0.2.1", "right=192.0.2.3", "authby=secret", "auto=route")+
				section("started", "left=192.0.2.1", "right=192.0.2.4", "authby=secret", "auto=start"))
			start(g)
			return strings.Split(g.Try("sh", "-c", strings.Join(commands, "\necho exit $?\n")+"\necho exit $?").Output, "\n")
		}
		bare, supervised := transcript((*gateway).stock), transcript(func(g *gateway) { g.supervise() })
		if diff := cmp.Diff(bare, supervised); diff != "" || !slices.Contains(bare, "exit 20") {
			t.Errorf("bare pluto (-) and the gate (+) differ, or the commands didn't run:\n%s", diff)
		}
	})
}

var connectionLine = regexp.MustCompile(`(?m)^(?:000 )?"(.*)": (\S*\.\.\.\S*; [A-Za-z -]+);`)

// loaded is pluto's own list of its connections, with their ends and routing.
func (g *gateway) loaded() map[string]string {
	g.t.Helper()
	connections := map[string]string{}
	for _, match := range connectionLine.FindAllStringSubmatch(g.whack("--status"), -1) {
		connections[match[1]] = match[2]
	}
	return connections
}

func TestConnectionsComeBackAsTheyWere(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		autos := map[string]string{
			"config-up": "start", "config-down": "start", "config-deleted": "start", "config-routed": "route", "config-unrouted": "route",
			"config-on-demand": "route", "addconn-up": "", "addconn-loaded": "", "addconn-deleted": "",
		}
		ours, theirs, subnet := "", "", map[string]int{}
		for name, auto := range autos {
			subnet[name] = 4 + len(subnet)
			ours += p.section(name, p.subnets(subnet[name], "leftid=@"+name, "auto="+auto)...)
			theirs += p.section(name, p.subnets(subnet[name], "leftid=@"+name)...)
		}
		p.a.Write(configPath, ours)
		p.b.Write(configPath, theirs)
		p.start().a.await("converged")
		p.flow(subnet["config-on-demand"])
		p.a.Run(addconnPath, "addconn-up", "addconn-loaded", "addconn-deleted")
		p.a.whack("--name", "addconn-up", "--initiate")
		for i := range 3 {
			p.connect(cable{subnet: i}).Pause(true)
		}
		for _, command := range [][]string{
			{"--terminate", "config-down"}, {"--delete", "config-deleted"}, {"--unroute", "config-unrouted"}, {"--delete", "addconn-deleted"},
			{"--terminate", cable{subnet: 1}.name()}, {"--delete", cable{subnet: 2}.name()},
		} {
			p.a.whack(command[0], "--name", command[1])
		}
		p.a.whack("--debug", "cpu-usage")
		before, loaded := p.a.settled(), p.a.loaded()
		if len(loaded) != 9 || len(before.SAs) != 8 {
			t.Fatalf("the scenario is not as meant: %d SAs, and %v", len(before.SAs), loaded)
		}

		p.a.crash()
		p.a.handedOver(before)
		if diff := cmp.Diff(loaded, p.a.loaded()); diff != "" {
			t.Errorf("pluto came back different:\n%s", diff)
		}
		wantText(t, p.a.whack("--status"), "cpu-usage")
	})
}

func TestDeclaringAReplayedConnectionAgain(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start()
		p.a.Randomize = true // 5.x's whack sends some of its own addresses
		flow := p.connect(cable{})
		other := cable{subnet: 1}
		other.add(p.a, p.b)
		p.a.settled()
		p.a.crash()
		spis := p.a.settled().SPIs()

		wantText(t, p.a.whack(cable{}.args(p.a, p.b)...), `": added `)
		wantFailure(t, p.a.tryWhack(cable{}.args(p.a, p.b)...), "attempt to redefine")
		if now := p.a.Kernel().SPIs(); len(now) == 0 || slices.ContainsFunc(now, func(spi string) bool { return !slices.Contains(spis, spi) }) {
			t.Errorf("the same definition disturbed the tunnel: SAs %v, before %v", now, spis)
		}
		survived(t, flow)
		p.a.Favour(false)

		other.extra = []string{"--ikelifetime", "4321"}
		other.add(p.a, p.b)
		p.a.crash()
		wantText(t, p.a.whack("--status"), "ike_life: 4321s")
	})
}

// Bare pluto refuses any second declaration. The supervisor lets one through after a crash, but only one that pluto takes.
func TestABadDeclarationLeavesTheConnectionAsItWas(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		besideBare(t, func(t *testing.T, r runner) {
			p := newPair(t, v)
			p.b.stock()
			r.start(p.a)
			cable{}.add(p.b, p.a)
			cable{}.declare(p.a, p.b)
			flow := p.flow(0)
			if r.supervised {
				p.survivesCrash(flow)
			}
			before, loaded := p.a.Kernel(), p.a.loaded()
			rejected := p.a.tryWhack(cable{extra: []string{"--ike", "nonsense"}}.args(p.a, p.b)...)
			wantFailure(t, rejected, `"`+cable{}.name()+`"`)
			now := p.a.Kernel()
			if diff := cmp.Diff(loaded, p.a.loaded()) + cmp.Diff(before.Policies, now.Policies) + cmp.Diff(before.SPIs(), now.SPIs()); diff != "" {
				t.Errorf("the rejected declaration has changed something:\n%s", diff)
			}
			survived(t, flow)
			if r.supervised {
				wantText(t, rejected.Output, "'nonsense' is not recognized")
				// A good one wins, and is routed and initiated as the last was. The peer needs a trap too, for the time between the SAs.
				p.b.whack("--route", "--name", cable{}.name())
				cable{extra: []string{"--ikelifetime", "4321"}}.add(p.a, p.b)
				wantText(t, p.a.whack("--status"), "ike_life: 4321s", "loaded 1,")
				p.a.handedOver(before)
				flow.Measure()
				sealed(t, flow)
			}
		})
	})
}

// holdStart makes the next plutos wait before they start, until release is called.
func (g *gateway) holdStart() (release func()) {
	g.t.Helper()
	g.Write("/run/hold", "")
	return func() { g.Remove("/run/hold") }
}

// wrapPluto installs, in a directory for --execdir, a script that runs before the real pluto whenever that is to start.
func (g *gateway) wrapPluto(script string) []string {
	g.t.Helper()
	g.Write("/opt/pluto", "#!/bin/sh\ncase \"$*\" in *--version*|*--selftest*) ;; *)\n"+script+"\n;; esac\nexec "+plutoPath+` "$@"`+"\n")
	g.Shell("ln -sf " + whackPath + " " + addconnPath + " /opt/")
	return []string{"--execdir", "/opt"}
}

// holdable gives the flags with which holdStart works.
func (g *gateway) holdable() []string {
	return g.wrapPluto("while [ -e /run/hold ]; do sleep 0.1; done")
}

// awaitClients waits until that many clients are connected to the gate.
func (g *gateway) awaitClients(n int) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		// The listener has a line too.
		if have := strings.Count(g.Run("cat", "/proc/net/unix"), " "+gatePath+"\n") - 1; have != n {
			return fmt.Errorf("the gate has %d clients, want %d", have, n)
		}
		return nil
	})
}

func TestRequestsWaitForARecovery(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.start(p.a.holdable()...)
		kept, deleted := p.connect(cable{}), cable{subnet: 1}
		p.connect(deleted).Pause(true)
		p.a.settled()
		release := p.a.holdStart()
		p.a.strike(syscall.SIGKILL)

		var waiting []*lab.Process
		for i, args := range [][]string{{"--delete", "--name", deleted.name()}, cable{subnet: 2}.args(p.a, p.b), {"--status"}, cable{subnet: 3}.args(p.a, p.b)} {
			waiting = append(waiting, p.a.Start(append([]string{whackPath}, args...)...))
			p.a.awaitClients(i + 1)
		}
		waiting[3].Stop(syscall.SIGKILL)
		p.a.awaitClients(3)
		release()
		for _, client := range waiting[:3] {
			if r := client.Wait(); r.Code != 0 {
				t.Errorf("a request that waited failed: %v", r)
			}
		}
		status := waiting[2].Output()
		wantText(t, status, cable{}.name(), cable{subnet: 2}.name(), "Total IPsec connections: loaded 2")
		wantEmpty(t, p.a.Kernel().Matching(p.a.Subnet(1).String()))
		p.a.await("converged")
		wantNoText(t, p.a.whack("--status"), deleted.name(), cable{subnet: 3}.name())
		survived(t, kept)
	})
}

func TestAQueuedRequestGivesUp(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	g := alone(t, lab.V5)
	g.supervise(append(g.holdable(), "--queue-timeout", "2s")...)
	g.holdStart()
	g.strike(syscall.SIGKILL)
	wantFailure(t, g.tryWhack("--status"), "no progress for 2s")
}

// manyConnections writes a config with n connections that are only loaded.
func (g *gateway) manyConnections(prefix string, n int, more ...string) {
	var config strings.Builder
	for i := range n {
		lines := []string{"left=192.0.2.1", fmt.Sprintf("right=198.18.%d.%d", i/250, 1+i%250), "authby=secret", "auto=add", "ike=aes_gcm256-sha2_256-dh19", "esp=aes_gcm256"}
		config.WriteString(section(fmt.Sprint(prefix, i), append(lines, more...)...))
	}
	g.Write("/etc/ipsec.d/many.conf", config.String())
}

// dialGate connects from the host's own network namespace, where awaitClients counts.
func (g *gateway) dialGate() (conn *net.UnixConn) {
	g.t.Helper()
	lab.Must(g.t, g.Do(func() (err error) {
		conn, err = net.DialUnix(g.socketType(), nil, &net.UnixAddr{Name: g.Path(gatePath)})
		return err
	}))
	g.t.Cleanup(func() { conn.Close() })
	lab.Must(g.t, conn.SetDeadline(time.Now().Add(2*time.Minute)))
	return conn
}

// record returns the bytes that whack sends for args.
func (g *gateway) record(args ...string) []byte {
	g.t.Helper()
	listener, err := net.Listen(g.socketType(), g.Path("/run/tape"))
	lab.Must(g.t, err)
	defer listener.Close()
	g.Start(append([]string{whackPath, "--ctlsocket", "/run/tape"}, args...)...)
	conn, err := listener.Accept()
	lab.Must(g.t, err)
	defer conn.Close()
	request := make([]byte, 16<<10)
	n, err := conn.Read(request)
	lab.Must(g.t, err)
	return request[:n]
}

func TestBadClientsHurtNobodyAtAThousandConnections(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.manyConnections("many-", 1000)
		g.launch("--probe-timeout", "2s") // far less than the load takes
		lab.Within(t, 5*time.Minute, func() error { return g.probe("converged") })
		request := g.record("--briefstatus")

		silent, half, slow := g.dialGate(), g.dialGate(), g.dialGate()
		for _, conn := range []*net.UnixConn{half, slow} {
			_, err := conn.Write(request[:len(request)/2])
			lab.Must(t, err)
		}
		wantText(t, g.whack("--briefstatus"), "IKE SAs:")
		_, err := slow.Write(request[len(request)/2:])
		lab.Must(t, err)
		reply, err := io.ReadAll(slow)
		lab.Must(t, err)
		wantText(t, string(reply), "IKE SAs:")

		reader := g.Start("sh", "-c", whackPath+" --status | { head -c 1; until [ -e /run/read ]; do sleep 1; done; grep -c 'many-.*policy: IKEv2'; }")
		g.awaitLog(reader, map[lab.System]string{lab.V4: "0", lab.V5: "u"}[v])
		wantText(t, g.whack("--briefstatus"), "IKE SAs:")
		for _, conn := range []*net.UnixConn{silent, half} {
			reply, _ := io.ReadAll(conn)
			wantText(t, string(reply), "033 pluto-supervisor: no whole request came")
		}
		g.await("ready")
		g.Write("/run/read", "")
		wantText(t, reader.Wait().Output, "1000\n")

		var crowd []*net.UnixConn
		for range gate.MaxClients {
			crowd = append(crowd, g.dialGate())
		}
		wantFailure(t, g.tryWhack("--briefstatus"), "256 clients are connected")
		for _, conn := range crowd {
			conn.Close()
		}
		g.awaitClients(0)
		wantText(t, g.whack("--briefstatus"), "IKE SAs:")

		// 4.x would take this for a shutdown.
		foreign := g.dialGate()
		_, err = foreign.Write(slices.Repeat([]byte{1}, len(request)))
		lab.Must(t, err)
		reply, err = io.ReadAll(foreign)
		if wantText(t, string(reply), "another build"); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("a refused request ended with %v, want a reset", err)
		}
		if status := g.status(); status.Restarts != 0 || len(status.Connections) != 1000 {
			t.Errorf("%d restarts, %d connections: %v", status.Restarts, len(status.Connections), status.Recoveries)
		}
	})
}

// blockingUpdown is an updown script that holds pluto for as long as /run/block exists, and then creates /run/blocked.
const blockingUpdown = "#!/bin/sh\nwhile [ -e /run/block ]; do touch /run/blocked; sleep 0.2; done\n"

func (g *gateway) awaitFile(name string) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		if !g.Exists(name) {
			return fmt.Errorf("%s: there is no %s", g.Name, name)
		}
		return nil
	})
}

// addWithUpdown loads a connection to a peer that isn't there, with a script of its own.
func (g *gateway) addWithUpdown(name string, peer int, script string) {
	g.t.Helper()
	g.Write("/etc/updown-"+name, script)
	g.whack("--name", name, "--psk", "--encrypt", "--host", g.Addr.String(), "--updown", "/etc/updown-"+name, "--to", "--host", fmt.Sprint("192.0.2.", peer))
}

func TestDeathInTheMiddleOfARequest(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.supervise()
		blockedRoute := func(name string, peer int) *lab.Process {
			g.addWithUpdown(name, peer, blockingUpdown)
			g.Write("/run/block", "")
			client := g.Start(whackPath, "--name", name, "--route")
			g.awaitFile("/run/blocked")
			return client
		}

		client := blockedRoute("repeated", 101)
		g.strike(syscall.SIGKILL)
		g.Remove("/run/block")
		if r := client.Wait(); r.Code != 0 || strings.Contains(g.loaded()["repeated"], "unrouted") {
			t.Errorf("a request that is safe to repeat gave %v, and left %q", r, g.loaded())
		}
		g.Remove("/run/blocked")

		client = g.Start(whackPath, "--name", "repeated", "--initiate")
		g.awaitLog(client, "IKE_SA_INIT")
		g.crash()
		wantFailure(t, client.Wait(), "pluto ended before it had answered")

		client = blockedRoute("lost", 102)
		g.daemon.Stop(syscall.SIGKILL)
		wantFailure(t, client.Wait(), "Connection reset")
	})
}

// withXauth configures the conn "c", for which b asks a for a user name and a password, and takes any.
func (p pair) withXauth() pair {
	p.t.Helper()
	p.a.setup("ikev1-policy=accept")
	p.b.setup("ikev1-policy=accept")
	return p.configure("add", p.subnets(0, "ikev2=no", "leftxauthclient=yes", "rightxauthserver=yes", "xauthby=alwaysok")...)
}

func TestXauthPromptsAreRelayedAndNotRecorded(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const password = "sesame-open"
		p := newPair(t, v).withXauth()
		p.start().a.whack("--name", "c", "--initiate", "--username", "lab", "--xauthpass", password)
		p.a.awaitState("c", status.Up)
		wantNoText(t, p.a.Read("/run/pluto/state/ledger")+p.a.daemon.Output(), password)
	})
}

// setup writes the "config setup" section.
func (g *gateway) setup(lines ...string) {
	g.t.Helper()
	g.Write("/etc/ipsec.conf", "config setup\n\t"+strings.Join(lines, "\n\t")+"\ninclude /etc/ipsec.d/*.conf\n")
}

func TestOddNamesStayText(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.supervise("--log-format", "json")
		names := []string{`quote": "d`, "two words", "né-日本", "../../etc/x", "100%41", "$(touch /run/x);`id`", "new\nline", "bad\xffbyte"}
		for i, name := range names {
			g.tryWhack("--name", name, "--psk", "--encrypt", "--host", "192.0.2.1", "--updown", "%disabled", "--to", "--host", fmt.Sprint("192.0.2.", 100+i))
			g.tryWhack("--name", name, "--route")
		}
		g.await("converged")
		g.daemon.Stop(syscall.SIGKILL)
		g.supervise("--log-format", "json")
		for _, name := range names {
			g.awaitState(status.Text(name), status.Routed)
		}
		if status := g.status(); len(status.Connections) != len(names) || g.Exists("/run/x") {
			t.Errorf("have %v", status.Connections)
		}
		wantText(t, g.Run("pluto-supervisor", "status"), `"new\nline"`, "né-日本")
		wantText(t, g.metrics(), `connection="new\nline"`, `connection="quote\": \"d"`)
		for _, name := range names {
			g.tryWhack("--name", name, "--delete")
		}
		g.await("converged")
		wantEmpty(t, g.Kernel())
	})
}

// spoilCalibration gives the flags for programs that work, but can't be calibrated.
func (g *gateway) spoilCalibration() []string {
	g.t.Helper()
	flags := g.wrapPluto(":")
	g.Write("/opt/whack", "#!/bin/sh\ncase \"$*\" in *tape.ctl*--unroute*) exit 33 ;; esac\nexec "+whackPath+` "$@"`+"\n")
	return flags
}

func TestARouteThatPlutoRefusesIsNamed(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.Write(configPath, section("c", "left=192.0.2.1", "right=192.0.2.2", "authby=secret", "auto=add"))
		g.supervise()
		g.whack("--name", "c", "--route")
		g.Run("ip", "addr", "del", "192.0.2.1/24", "dev", "eth0")
		for _, flags := range [][]string{nil, g.spoilCalibration()} {
			g.daemon.Stop(syscall.SIGKILL)
			g.supervise(flags...)
			wantText(t, g.awaitState("c", status.Stuck).Detail, "not routed", "waiting for a local address")
		}
	})
}
