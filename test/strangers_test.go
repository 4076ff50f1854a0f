package test

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/test/lab"
)

// withOpenTemplate gives a the routed connection "c" to an absent peer, and the template "t", which takes any peer by any ID.
func withOpenTemplate(t *testing.T, v lab.System, flags ...string) pair {
	t.Helper()
	p := newPair(t, v)
	p.a.Write(configPath, p.section("c", p.subnets(0, "right=192.0.2.77", "auto=route")...)+p.section("t", p.subnets(1, "right=%any", "rightid=%any")...))
	p.start(flags...).a.awaitState("c", status.Routed)
	return p
}

// callAs has b call the template with that ID. Each number makes a connection of its own.
func (p pair) callAs(number int, id string, more ...string) {
	p.t.Helper()
	name := fmt.Sprint("odd", number)
	p.b.whack(slices.Concat([]string{"--name", name, "--psk", "--encrypt", "--tunnel"}, more,
		[]string{"--host", p.b.Addr.String(), "--id", id, "--client", p.b.Subnet(1).String()},
		[]string{"--to", "--host", p.a.Addr.String(), "--id", "@a", "--client", p.a.Subnet(1).String()})...)
	p.b.tryWhack("--name", name, "--initiate", "--asynchronous")
}

// repoll returns once the supervisor has read all of pluto's status again.
func (p pair) repoll() status.Status {
	p.t.Helper()
	p.addByWhack("marker", p.a.Addr.String(), 5)
	p.a.whack("--name", "marker", "--route")
	return p.a.awaitStatus("the marker routed", func(s status.Status) bool { return connection(s, "marker").State == status.Routed })
}

func (p pair) wantUntouched(shown status.Status) {
	p.t.Helper()
	c := connection(shown, "c")
	if c.State != status.Routed || c.Traffic != status.Blocked || c.Peers != "192.0.2.77" || c.LastError.Reason != "" {
		p.t.Errorf("have %+v", c)
	}
	if repairs := p.a.repairs(); len(shown.Connections) != 3 || len(shown.Problems) > 0 || len(repairs) > 0 {
		p.t.Errorf("have the connections %+v, the problems %v and the repairs %q", shown.Connections, shown.Problems, repairs)
	}
}

func TestAPeersIDChangesNoOtherConnection(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const forged = `"c": 192.0.2.1...192.0.2.88; unrouted; x`
		p := withOpenTemplate(t, v)
		p.callAs(0, "@x\": a...b]\n000 "+forged+"\n000 \"t\"[1]:   conn serial: $9;\n000 \"ghost\": 192.0.2.1...192.0.2.89; unrouted; : | x")
		// The login is in the log as one line, and not taken for debugging.
		p.a.awaitLog(p.a.daemon, `\n000 "ghost": 192.0.2.1...192.0.2.89; unrouted; : | x'`)
		status := p.repoll()
		wantText(t, p.a.whack("--status"), forged+"\n")
		p.wantUntouched(status)
	})
}

func TestAPeerWithoutTheKeyBlamesNobodyElse(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		logs := map[string][]string{"on the pipe": nil, "in a file": {"--", "--logfile", "/run/pluto.log"}}
		if libreswan.Version(v.Name).AtLeast(5, 0) { // 4.x gives up its standard error before it opens a log file
			logs["in a file that is the pipe"] = []string{"--", "--logfile", "/dev/fd/2"}
		}
		for name, flags := range logs {
			t.Run(name, func(t *testing.T) {
				const forged = "\n\"c\" #9: authentication failed\nFATAL ERROR: forged\n"
				p := withOpenTemplate(t, v, flags...)
				wrongKey(p)
				p.b.whack("--rereadsecrets")
				p.callAs(0, "@x"+forged+"x")
				// In the second ID, some newline is the last byte of a write, however the C library cuts the message.
				p.callAs(1, "@x"+strings.Repeat("\n", 130)+forged+"x")
				lab.Eventually(t, func() error {
					log := p.a.daemon.Output() + p.a.Try("cat", "/run/pluto.log").Output
					if strings.Count(log, "AUTHENTICATION_FAILED") < 2 || strings.Count(log, "FATAL ERROR: forged") < 2 {
						return fmt.Errorf("want both IDs refused in:\n%s", log)
					}
					return nil
				})
				p.a.awaitReason("t", whack.Authentication)
				p.wantUntouched(p.repoll())

				p.a.strike(syscall.SIGABRT)
				status := p.a.awaitStatus("the crash", func(s status.Status) bool { return len(s.Recoveries) > 0 })
				wantNoText(t, status.Recoveries[0].Detail, "forged")
			})
		}
	})
}

// The state of an XAUTH user is listed with the name only once it has SAs.
func TestAUsersNameForgesNoState(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const forged = `#99: "c":500 STATE_MAIN_I1 (x); idle;`
		p := newPair(t, v)
		p.a.setup("ikev1-policy=accept")
		p.b.setup("ikev1-policy=accept")
		login := p.section("login", p.subnets(1, "ikev2=no", "leftxauthserver=yes", "rightxauthclient=yes", "xauthby=alwaysok")...)
		p.a.Write(configPath, p.section("c", p.subnets(0, "right=192.0.2.77", "auto=route")...)+login)
		// Only whack can put a newline into a definition. At a prompt, the name would end there.
		p.start().b.whack("--name", "login", "--ikev1", "--psk", "--encrypt", "--tunnel", "--pfs",
			"--host", p.b.Addr.String(), "--id", "@b", "--client", p.b.Subnet(1).String(), "--xauthclient", "--username", "x\n000 "+forged,
			"--to", "--host", p.a.Addr.String(), "--id", "@a", "--client", p.a.Subnet(1).String(), "--xauthserver")
		p.b.tryWhack("--name", "login", "--initiate", "--xauthpass", "any")
		p.a.awaitState("login", status.Up)
		wantText(t, p.a.whack("--showstates"), forged+"\n")
		shown := p.repoll()
		if login := connection(shown, "login"); login.State != status.Up {
			t.Errorf("have %+v", login)
		}
		p.wantUntouched(shown)
	})
}

func TestABridgeThatOnlySendsIsToldAsHandedOver(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("start", p.subnets(0)...).start().a.awaitState("c", status.Up)
		flow := p.outbound(0)
		lift := p.stayBridged()
		p.a.awaitLog(p.a.daemon, "bridged tunnel sends and hears nothing: connection=c")
		lift()
		p.a.awaitStatus("the handover", func(s status.Status) bool {
			c := connection(s, "c")
			if c.State != status.Bridged && c.State != status.Up {
				t.Fatalf("have %+v", c)
			}
			return c.State == status.Up
		})
		p.a.awaitLog(p.a.daemon, "tunnel handed over to new SAs: connection=c")
		wantNoText(t, p.a.daemon.Output(), "tunnel down")
		sealed(t, flow)
	})
}
