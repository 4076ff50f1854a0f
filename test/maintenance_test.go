package test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/test/lab"
)

// These scenarios suspend, resume and renew one connection among others, and ask what has happened to it.

func (g *gateway) history(args ...string) (events []status.Event) {
	g.t.Helper()
	lab.Must(g.t, json.Unmarshal([]byte(g.Run(append([]string{"pluto-supervisor", "history", "--json"}, args...)...)), &events))
	return events
}

// wantEvents checks that those are among the events, in that order.
func wantEvents(t testing.TB, events []status.Event, kinds ...status.EventKind) {
	t.Helper()
	for _, e := range events {
		if len(kinds) > 0 && e.Kind == kinds[0] {
			kinds = kinds[1:]
		}
	}
	if len(kinds) > 0 {
		t.Errorf("the history lacks %v: %+v", kinds, events)
	}
}

func TestSuspendAndRenewTouchOneTunnel(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		config := p.apart("lyon", 0) + p.apart("paris", 1)
		p.b.Write(configPath, strings.ReplaceAll(config, "auto=add", "auto=ondemand"))
		p.a.Write(configPath, started(config))
		p.start().a.awaitRest()
		lyon, paris := p.flow(0), p.flow(1)
		p.a.settled()
		old, untouched := p.a.childSAs("lyon"), p.a.childSAs("paris")

		wantText(t, p.a.Run("pluto-supervisor", "renew", "lyon", "--wait", "60s"), "lyon is renewed")
		if now := p.a.childSAs("lyon"); slices.Equal(now, old) || strings.Count(p.a.daemon.Output(), "sent IKE_SA_INIT") < 3 {
			t.Errorf("had the SAs %v, and have %v", old, now)
		}
		survived(t, lyon)

		p.a.Write(secretsPath, `@a0 @b0 : PSK "a key that the peer has never heard of"`+"\n"+sharedKey)
		wantFailure(t, p.a.Try("pluto-supervisor", "renew", "lyon", "--wait", "6s"), "authentication failed")
		survived(t, lyon)
		if !slices.Equal(p.a.childSAs("paris"), untouched) {
			t.Error("a renewal has given the other tunnel new SAs")
		}
		p.a.Write(secretsPath, sharedKey)
		p.a.Run("pluto-supervisor", "renew", "lyon", "--wait", "60s")
		survived(t, lyon)

		p.a.Run("pluto-supervisor", "suspend", "lyon")
		lyon.AwaitDark()
		p.a.await("converged")
		p.a.Run("pluto-supervisor", "resume", "lyon")
		p.a.awaitState("lyon", status.Up)
		sealed(t, lyon)
		lyon.Begin()

		p.a.Run("pluto-supervisor", "suspend", "lyon")
		p.b.awaitKernel("no SA of lyon's", func(k lab.Kernel) bool { return !slices.ContainsFunc(k.Policies, isInboundOf(p.a.Subnet(0).String())) })
		lyon.AwaitDark()
		sealed(t, lyon)
		survived(t, paris)
		if p.a.wantNoRestart(); !slices.Equal(p.a.childSAs("paris"), untouched) {
			t.Error("the other tunnel has new SAs")
		}
		wantEvents(t, p.a.history("lyon"), status.EventUp, status.EventRenewed, status.EventRenewalFailed, status.EventSuspended, status.EventResumed, status.EventUp)
	})
}

func isInboundOf(subnet string) func(policy string) bool {
	return func(policy string) bool {
		return strings.HasPrefix(policy, "src "+subnet) && strings.Contains(policy, "dir in")
	}
}

func TestASuspensionLastsUntilItIsResumed(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g, flags := p.a, []string{"--state-dir", stateDir}
		several := p.apart("lyon", 0, "leftsubnet=", fmt.Sprintf("leftsubnets=%v,%v", g.Subnet(0), g.Subnet(3)), "auto=ondemand")
		g.Write(configPath, several+p.apart("oslo", 1)+p.apart("paris", 2, "auto=ondemand"))
		g.superviseInContainer(flags...)
		cable{subnet: 4}.add(g, p.b)
		names := []string{"lyon", "oslo", cable{subnet: 4}.name()}
		for _, name := range names {
			g.Run("pluto-supervisor", "suspend", name)
		}
		closed := []*lab.Flow{p.unanswered(0), p.unanswered(1)}
		wantFailure(t, g.tryWhack("--name", "oslo", "--initiate"), "is suspended")
		wantFailure(t, g.Try(addconnPath, "oslo")) // 4.10 prints a reply only to a terminal
		for args, message := range map[string]string{"suspend nope": "there is no connection", "resume nope": "there is no connection", "history nope": "there is no connection",
			"suspend lyon/1x0": "name the section", "renew oslo": "is suspended", "renew paris": "no SAs"} {
			wantFailure(t, g.Try("sh", "-c", "pluto-supervisor "+args), message)
		}
		wantSuspended := func(after string) {
			g.await("converged")
			if loaded := g.loaded(); len(loaded) != 1 || connection(g.status(), "oslo").State != status.Suspended || len(g.status().Problems) > 0 {
				t.Errorf("after %s, pluto has %v, and the problems are %v", after, loaded, g.status().Problems)
			}
			wantClosed(t, closed...)
		}
		wantSuspended("the suspension")
		g.crash()
		wantSuspended("a crash")
		g.Write(configPath, several+p.apart("oslo", 1, "esp=aes_gcm128")+p.apart("paris", 2, "auto=ondemand"))
		g.reload(edit{Changed: []string{"oslo"}})
		wantSuspended("a reload")
		g.Run("pluto-supervisor", "restart")
		wantSuspended("a restart")
		g.Run("pluto-supervisor", "resume", names[2])
		g.whack("--name", names[2], "--delete")
		g.killContainer() // which leaves only the state directory, as a reboot does
		g.superviseInContainer(flags...)
		wantSuspended("a boot")
		wantText(t, g.metrics(), `connection_wanted{connection="oslo"} 0`, `connection_failing{connection="oslo"} 0`, "in_order 1")

		g.Run("pluto-supervisor", "resume", "lyon")
		g.Run("pluto-supervisor", "resume", "oslo")
		g.awaitState("lyon/2x0", status.Routed)
		wantText(t, g.whack("--status"), `"oslo":   ESP algorithms: AES_GCM_16_128`)
		p.Flow(p.a.Client(1), p.b.Client(1), rate).BeginInTheClear()
	})
}

func TestASuspensionThatCannotBeStoredChangesNothing(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.apart("c", 0, "auto=ondemand"))
		p.a.Shell("mkdir /small; mount -t tmpfs -o size=256k tmpfs /small")
		p.a.supervise("--state-dir", "/small")
		p.a.awaitFile("/small/guards")
		p.a.Try("sh", "-c", "cat /dev/zero >/small/filler")
		wantFailure(t, p.a.Try("pluto-supervisor", "suspend", "c"), "nothing is changed", "no space left")
		p.a.crash()
		p.a.awaitState("c", status.Routed)
		wantEvents(t, p.a.history("c"), status.EventRestart)
	})
}

func TestEachOfManyFailuresHasItsHistory(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const tunnels = 30
		p := newPair(t, v)
		p.manyTunnels(tunnels)
		p.b.Write(secretsPath, `%any %any : PSK "another key, and long enough for any PRF"`+"\n")
		p.start("--state-dir", stateDir)
		before := p.a.awaitStatus("all failing", func(s status.Status) bool {
			return !slices.ContainsFunc(s.Connections, func(c status.Connection) bool { return c.Reason() != whack.Authentication })
		})
		p.a.daemon.Stop(syscall.SIGTERM)
		p.a.Remove(p.a.rundir)
		p.b.daemon.Stop(syscall.SIGKILL)
		stopped := time.Now()
		p.a.supervise("--state-dir", stateDir)
		events := p.a.history()
		for _, was := range before.Connections {
			now := p.a.awaitStatus("it", func(s status.Status) bool { return connection(s, was.Name).Name != "" })
			if c := connection(now, was.Name); !c.UpChanged.Equal(was.UpChanged) || c.Failures < was.Failures {
				t.Errorf("had %+v, have %+v", was, c)
			}
			if !slices.ContainsFunc(events, func(e status.Event) bool { return e.Connection == was.Name && e.Reason == string(whack.Authentication) }) {
				t.Errorf("the history lacks the failure of %s", was.Name)
			}
		}
		if since := p.a.history("c0", "--since", stopped.Format(time.RFC3339Nano)); len(since) == 0 || since[0].Kind != status.EventStarted {
			t.Errorf("have %+v", since)
		}
		wantText(t, p.a.Shell("pluto-supervisor report -o - | tar -xzO --wildcards '*/history.txt'"), "c29", "AUTHENTICATION_FAILED")
	})
}

func TestATunnelThatTrafficStartsShowsWhenItFails(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.b.Write(configPath, p.apart("demand", 0)+p.apart("paris", 1))
		p.b.Write(secretsPath, `@a0 @b0 : PSK "another key, and long enough for any PRF"`+"\n"+sharedKey)
		p.a.Write(configPath, p.apart("demand", 0, "auto=ondemand")+p.apart("paris", 1, "rightid=@b1s"))
		p.start().a.await("converged")
		wantText(t, p.a.metrics(), `connection_failing{connection="demand"} 0`)
		p.unanswered(0).OutOnly()
		p.a.awaitReason("demand", whack.Authentication)
		wantText(t, p.a.metrics(), `connection_failing{connection="demand"} 1`)

		p.a.Write(configPath, p.apart("paris", 1, "rightid=@b1s"))
		p.a.Run("pluto-supervisor", "reload")
		p.b.whack("--name", "paris", "--initiate", "--asynchronous")
		p.a.awaitReason("paris", whack.Authentication)
		shown := p.a.Run("pluto-supervisor", "status", "paris")
		if wantText(t, shown, "expects @b1s"); v == lab.V4 { // 5.2 doesn't log the identity that has come
			wantText(t, shown, "'@b1'")
		}
	})
}

func TestWhoIsConnected(t *testing.T) {
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		leased := p.configureAddressPool()
		p.a.supervise()
		p.a.await("converged")
		wantText(t, p.a.metrics(), `pool_addresses{pool="10.2.200.1-10.2.200.1",state="free"} 1`)
		p.b.stock()
		p.Flow(p.a.Client(0), p.b.At(leased), rate).Begin()
		awaitClient := func(state status.ConnectionState) status.Client {
			return p.a.awaitStatus("the client", func(s status.Status) bool { return len(s.Clients) == 1 && s.Clients[0].State == state }).Clients[0]
		}
		up := awaitClient(status.Up)
		p.a.crash()
		if c := awaitClient(status.Bridged); c.Identity != "@b" || c.Address != "192.0.2.2" || c.Lease != leased.String() || !c.Since.Equal(up.Since) || c.InBytes == 0 {
			t.Errorf("had %+v, have %+v", up, c)
		}
		wantText(t, p.a.Run("pluto-supervisor", "status", "c"), "1 used, 0 free", "IDENTITY", "@b")
		wantText(t, p.a.metrics(), `state="used"} 1`)
		wantNoText(t, p.a.metrics(), "@b")
	})
}
