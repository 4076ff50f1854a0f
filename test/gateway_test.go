package test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

const (
	plutoPath   = "/usr/libexec/ipsec/pluto"
	whackPath   = "/usr/libexec/ipsec/whack"
	addconnPath = "/usr/libexec/ipsec/addconn"
	ipsecShim   = "/usr/local/sbin/ipsec"
	gatePath    = "/run/pluto/pluto.ctl"
	secretsPath = "/etc/ipsec.d/lab.secrets"
	configPath  = "/etc/ipsec.d/lab.conf"
	sharedKey   = `%any %any : PSK "a key for the lab, and long enough for any PRF"` + "\n"
)

// A gateway is a host that runs pluto, under the supervisor or not.
type gateway struct {
	*lab.Host
	t testing.TB
	// daemon is the supervisor, or the stock pluto.
	daemon *lab.Process
	rundir string
}

func newGateway(t testing.TB, host *lab.Host) *gateway {
	t.Helper()
	g := &gateway{Host: host, t: t, rundir: rundir.Default}
	g.Write(secretsPath, sharedKey)
	// Under emulation the stock updown script takes most of a scenario's time, and few scenarios need what it does.
	g.Write(ipsecShim, "#!/bin/sh\ncase $1 in _updown*) ;; *) exec /usr/sbin/ipsec \"$@\" ;; esac\n")
	t.Cleanup(func() {
		if t.Failed() {
			status, _ := g.api().Status(context.Background())
			t.Logf("%s: kernel:\n%.6000s\nstatus: %.3000s", g.Name, g.Kernel().String(), strings.Join(strings.Fields(string(status)), " "))
		}
	})
	return g
}

func (g *gateway) useStockUpdown() {
	g.t.Helper()
	g.Remove(ipsecShim)
}

// alone makes one gateway with a link and no peer.
func alone(t testing.TB, v lab.System) *gateway {
	t.Helper()
	return newGateway(t, lab.NewNet(t).Host("a", v))
}

// A pair is two gateways on a switch. The faults happen to a.
type pair struct {
	*lab.Net
	t    testing.TB
	a, b *gateway
}

func newPair(t testing.TB, v lab.System) pair {
	t.Helper()
	n := lab.NewNet(t)
	return pair{n, t, newGateway(t, n.Host("a", v)), newGateway(t, n.Host("b", v))}
}

// start runs the stock pluto on b and the supervisor on a.
func (p pair) start(flags ...string) pair {
	p.t.Helper()
	p.b.stock()
	p.a.supervise(flags...)
	return p
}

// rate is that of a scenario's flows, in datagrams a second each way.
const rate = 20

// flow starts traffic between the gateways' subnets number i, and waits until it passes.
func (p pair) flow(i int) *lab.Flow {
	p.t.Helper()
	return p.Flow(p.a.Client(i), p.b.Client(i), rate).Begin()
}

// ownSocket is a connected socket on the gateway itself, at an address in its subnet number 0.
func (g *gateway) ownSocket() lab.Endpoint {
	g.t.Helper()
	addr := g.Subnet(0).Addr().Next().Next()
	g.Run("ip", "addr", "add", addr.String(), "dev", "lo")
	return g.At(addr).Connected()
}

// stock starts pluto by itself.
func (g *gateway) stock() {
	g.t.Helper()
	g.Remove(gatePath)
	g.daemon = g.Start(plutoPath, "--config", "/etc/ipsec.conf", "--nofork", "--stderrlog")
	g.awaitLog(g.daemon, "listening for IKE messages")
}

// supervise starts the supervisor, and waits until it is ready.
func (g *gateway) supervise(flags ...string) {
	g.t.Helper()
	g.launch(flags...)
	g.await("ready")
}

func (g *gateway) launch(flags ...string) {
	g.t.Helper()
	g.daemon = g.Start(append([]string{"pluto-supervisor", "run"}, flags...)...)
}

// superviseInContainer is supervise as PID 1 of a namespace of its own.
func (g *gateway) superviseInContainer(flags ...string) {
	g.t.Helper()
	g.daemon = g.StartContainer(append([]string{"pluto-supervisor", "run"}, flags...)...)
	g.await("ready")
}

// killContainer ends the supervisor and pluto as the end of a pod does: without warning, and /run is lost.
func (g *gateway) killContainer() {
	g.t.Helper()
	g.daemon.Stop(syscall.SIGKILL)
	g.Remove(g.rundir)
}

func (g *gateway) api() health.Client { return health.Client{Dir: rundir.Dir(g.Path(g.rundir))} }

// await waits until the supervisor is live, ready or converged.
func (g *gateway) await(probe string) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		if g.daemon != nil && !g.daemon.Running() {
			g.t.Fatalf("%s: the supervisor has ended", g.Name)
		}
		return g.probe(probe)
	})
}

func (g *gateway) probe(probe string) error { return g.api().Probe(context.Background(), probe, 0) }

func (g *gateway) tryStatus() (status status.Status, err error) {
	text, err := g.api().Status(context.Background())
	if err == nil {
		err = json.Unmarshal(text, &status)
	}
	return status, err
}

func (g *gateway) status() status.Status {
	g.t.Helper()
	status, err := g.tryStatus()
	lab.Must(g.t, err)
	return status
}

// awaitStatus waits for a status that is as described.
func (g *gateway) awaitStatus(description string, ok func(status.Status) bool) (status status.Status) {
	g.t.Helper()
	lab.Eventually(g.t, func() (err error) {
		if status, err = g.tryStatus(); err == nil && !ok(status) {
			err = fmt.Errorf("%s: want a status with %s", g.Name, description)
		}
		return err
	})
	return status
}

func connection(s status.Status, name string) status.Connection {
	for _, c := range s.Connections {
		if c.Name == name {
			return c
		}
	}
	return status.Connection{}
}

func hasProblem(s status.Status, code status.ProblemCode) bool {
	return slices.ContainsFunc(s.Problems, func(p status.Problem) bool { return p.Code == code })
}

// awaitState waits until the connection is in that state. The empty one is for a connection that isn't there.
func (g *gateway) awaitState(name string, state status.ConnectionState) status.Connection {
	g.t.Helper()
	return connection(g.awaitStatus(fmt.Sprintf("%q %s", name, state), func(s status.Status) bool { return connection(s, name).State == state }), name)
}

func (g *gateway) awaitLog(p *lab.Process, text string) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		if !strings.Contains(p.Output(), text) {
			return fmt.Errorf("%s: no %q in the output", g.Name, text)
		}
		return nil
	})
}

// pluto is the pid of the one pluto process. A child that it has just forked has the same name, and comes later.
func (g *gateway) pluto() (pid int) {
	g.t.Helper()
	if g.isOpenswan() { // whose helpers are processes of that name too
		return g.status().Pluto.Pid
	}
	lab.Eventually(g.t, func() error {
		pids := g.Pids("pluto")
		if len(pids) != 1 {
			return fmt.Errorf("%s: want one pluto, have %v", g.Name, pids)
		}
		pid = pids[0]
		return nil
	})
	return pid
}

// strike sends pluto a signal, and waits until the supervisor has seen it end. It returns the time of the signal.
func (g *gateway) strike(sig syscall.Signal) (at time.Time) {
	g.t.Helper()
	before, pid := g.status().Restarts, g.pluto()
	at = time.Now()
	lab.Must(g.t, syscall.Kill(pid, sig))
	g.awaitStatus("one more restart", func(s status.Status) bool { return s.Restarts > before })
	return at
}

// crash kills pluto, and waits until the next one is ready.
func (g *gateway) crash() {
	g.t.Helper()
	g.strike(syscall.SIGKILL)
	g.await("ready")
}

func (g *gateway) whack(args ...string) string {
	g.t.Helper()
	return g.Run(append([]string{whackPath}, args...)...)
}

func (g *gateway) tryWhack(args ...string) lab.Result {
	g.t.Helper()
	return g.Try(append([]string{whackPath}, args...)...)
}

// dropIKE drops IKE on port 500 as it arrives, if it also fits the nft expression match, until lift is called.
func (g *gateway) dropIKE(match string) (lift func()) {
	g.t.Helper()
	g.Run("nft", "table inet fault { chain in { type filter hook input priority 0; udp dport 500 "+match+" counter drop; }; }")
	return func() { g.Run("nft", "delete table inet fault") }
}

// wrapAddconn runs a line of shell before each addconn, until undo is called.
func (g *gateway) wrapAddconn(line string) (undo func()) {
	g.t.Helper()
	const moved = "/usr/libexec/ipsec/real/addconn"
	g.Shell("install -D " + addconnPath + " " + moved)
	g.Write(addconnPath, "#!/bin/sh\n"+line+"\nexec "+moved+` "$@"`+"\n")
	return func() { g.Run("mv", moved, addconnPath) }
}

// keepPlutoFromStarting holds whatever the config, until mend is called: pluto would hang on its secrets.
func (g *gateway) keepPlutoFromStarting() (mend func()) {
	g.t.Helper()
	g.Run("mkfifo", "/etc/ipsec.d/fifo.secrets")
	return func() { g.Remove("/etc/ipsec.d/fifo.secrets") }
}

// breakConfig puts a typo in the config's files, until mend is called.
func (g *gateway) breakConfig() (mend func()) {
	g.t.Helper()
	g.Write("/etc/ipsec.d/broken.conf", "conn broken\n\tnonsense=yes\n")
	return func() { g.Remove("/etc/ipsec.d/broken.conf") }
}

// request calls a route on the supervisor's own socket, or with a TCP address there.
func (g *gateway) request(address, method, path string) (code int, body string) {
	g.t.Helper()
	var conn net.Conn
	lab.Must(g.t, g.Do(func() (err error) {
		if address == "" {
			conn, err = net.Dial("unix", g.api().Dir.API())
		} else {
			conn, err = net.Dial("tcp", address)
		}
		return err
	}))
	defer conn.Close()
	lab.Must(g.t, conn.SetDeadline(lab.Deadline()))
	fmt.Fprintf(conn, "%s %s HTTP/1.0\r\n\r\n", method, path)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	lab.Must(g.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	lab.Must(g.t, err)
	return response.StatusCode, string(text)
}

func (g *gateway) metrics() string {
	g.t.Helper()
	_, body := g.request("", http.MethodGet, "/metrics")
	return body
}

func (g *gateway) supervisorPid() int {
	g.t.Helper()
	pluto, err := procfs.NewProc(g.pluto())
	lab.Must(g.t, err)
	stat, err := pluto.Stat()
	lab.Must(g.t, err)
	return stat.PPID
}

// awaitRest waits until no handover is under way.
func (g *gateway) awaitRest() {
	g.t.Helper()
	g.await("converged")
	g.awaitStatus("no SA bridged", func(s status.Status) bool { return s.Converged.OK && s.BridgedSAs == 0 })
}

// awaitIdle waits until the supervisor has worked off all that it had to do, such as a backlog of pluto's log.
func (g *gateway) awaitIdle() {
	g.t.Helper()
	const period = time.Second
	pid := g.supervisorPid()
	lab.Eventually(g.t, func() error {
		before := cpuTime(g.t, pid)
		time.Sleep(period)
		if used := cpuTime(g.t, pid) - before; used > period/10 {
			return fmt.Errorf("%s: the supervisor has used %v of CPU in %v", g.Name, used, period)
		}
		return nil
	})
}

// cpuTime is that of all a process's threads, without its children's.
func cpuTime(t testing.TB, pid int) time.Duration {
	t.Helper()
	const schedulerClock = 2
	var spent unix.Timespec
	lab.Must(t, unix.ClockGettime(int32(^pid<<3|schedulerClock), &spent))
	return time.Duration(spent.Nano())
}
