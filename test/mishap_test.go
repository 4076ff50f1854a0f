package test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/test/lab"
)

// A mishap is one way for the connection "c", which a starts, not to come up.
type mishap struct {
	name string
	// ours are lines of a's section alone, and both of b's too.
	ours, both []string
	arrange    func(p pair)
	// initiator is the reason that a should give, and responder that of b, if b gets to know of one.
	initiator, responder whack.Reason
}

func wrongKey(p pair) {
	p.b.Write(secretsPath, strings.Replace(sharedKey, "a key", "another key", 1))
}

// ownAuthorities gives each gateway a certificate that the other has no reason to trust.
func ownAuthorities(p pair) {
	for _, g := range []*gateway{p.a, p.b} {
		g.Shell(`cd /var/lib/ipsec/nss; head -c 64 /dev/urandom >noise
			new() { certutil -S -d sql:. -z noise -k ec -q nistp256 "$@"; }
			printf 'y\n\ny\n' | new -m 1 -n ca -s CN=ca-` + g.Name + ` -x -t CT,, -2
			new -m 2 -n own -s CN=` + g.Name + ` -c ca -t u,u,u`)
	}
	p.b.Write(configPath, p.b.Read(configPath)+"\trightcert=own\n")
}

func dropPort4500(p pair) {
	p.b.Run("nft", "table inet fault { chain in { type filter hook input priority 0; udp dport 4500 drop; }; }")
}

func mishaps(p pair) []mishap {
	ikev1, byCertificate := []string{"ikev2=no"}, []string{"authby=ecdsa", "leftid=CN=a", "rightid=CN=b"}
	otherSubnet := []string{"rightsubnet=" + p.b.Subnet(9).String()}
	return []mishap{
		{name: "wrong key", arrange: wrongKey, initiator: "authentication", responder: "authentication"},
		{name: "no key", arrange: func(p pair) { p.a.Write(secretsPath, "") }, initiator: "authentication"},
		{name: "wrong identity", ours: []string{"leftid=@other"}, initiator: "authentication", responder: "authentication"},
		{name: "IKE proposals", both: []string{"ike=aes256-sha2_256-modp2048"}, ours: []string{"ike=aes128-sha2_512-modp2048"}, initiator: "proposals", responder: "proposals"},
		{name: "ESP proposals", both: []string{"esp=aes_gcm256"}, ours: []string{"esp=aes128-sha2_512"}, initiator: "proposals", responder: "proposals"},
		{name: "subnets", ours: otherSubnet, initiator: "selectors", responder: "selectors"},
		{name: "untrusted certificate", both: byCertificate, ours: []string{"leftcert=own"}, arrange: ownAuthorities, initiator: "authentication", responder: "certificate"},
		{name: "missing certificate", both: byCertificate, ours: []string{"leftcert=none"}, initiator: "certificate"},
		{name: "absent peer", ours: []string{"right=192.0.2.99"}, initiator: "no_answer"},
		{name: "port 4500 blocked", both: []string{"encapsulation=yes"}, arrange: dropPort4500, initiator: "no_answer_on_4500"},
		{name: "absent address", ours: []string{"left=192.0.2.98"}, initiator: "no_local_address"},
		{name: "unknown name", ours: []string{"right=branch.example.test"}, initiator: "name_not_resolved"},
		{name: "unknown cipher", ours: []string{"esp=nonsense"}, initiator: "rejected_at_load"},
		{name: "IKEv1 wrong key", both: ikev1, arrange: wrongKey, initiator: "authentication", responder: "authentication"},
		{name: "IKEv1 proposals", both: append([]string{"ike=aes256-sha2_256-modp2048"}, ikev1...), ours: []string{"ike=aes128-sha2_512-modp2048"}, initiator: "proposals", responder: "proposals"},
		{name: "IKEv1 ESP proposals", both: append([]string{"esp=aes256-sha2_256"}, ikev1...), ours: []string{"esp=aes128-sha2_512"}, initiator: "proposals", responder: "proposals"},
		{name: "IKEv1 subnets", both: ikev1, ours: otherSubnet, initiator: "selectors", responder: "selectors"},
	}
}

// prepare writes both configs.
func (m mishap) prepare(p pair) {
	p.t.Helper()
	p.b.Write(configPath, p.section("c", p.subnets(0, m.both...)...))
	p.a.Write(configPath, p.section("c", slices.Concat(p.subnets(0, "auto=start", "retransmit-timeout=20"), m.both, m.ours)...))
	for _, g := range []*gateway{p.a, p.b} {
		g.setup("ikev1-policy=accept")
	}
	if m.arrange != nil {
		m.arrange(p)
	}
}

// awaitReason waits until that is why the connection is not up.
func (g *gateway) awaitReason(name string, reason whack.Reason) status.Connection {
	g.t.Helper()
	described := fmt.Sprintf("the reason %q for %q", reason, name)
	return connection(g.awaitStatus(described, func(s status.Status) bool { return connection(s, name).Reason() == reason }), name)
}

// The responder logs to a file, and the initiator to us.
func TestEachFailureGivesItsReason(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		began, all := time.Now(), mishaps(newPair(t, v))
		// All start before the first is judged, so that their waits for an answer overlap.
		var pairs []pair
		for _, m := range all {
			p := newPair(t, v)
			m.prepare(p)
			if m.responder == "" {
				p.b.stock()
			} else {
				p.b.supervise("--", "--logfile", "/run/pluto.log")
			}
			p.a.supervise()
			pairs = append(pairs, p)
		}
		for i, m := range all {
			t.Log(m.name)
			a := pairs[i].a
			c := a.awaitReason("c", m.initiator)
			if c.Up || !c.Wanted || c.LastError.Time.Before(began) || c.StateSince.Before(began) {
				t.Errorf("%s: have %+v", m.name, c)
			}
			if m.initiator == whack.NameNotResolved || m.initiator == whack.NoAnswer {
				a.awaitTraffic("c", status.Blocked, false)
			}
			if m.initiator != whack.NoLocalAddress { // which shows in pluto's listing before it says so
				wantText(t, c.LastError.Line, `"c"`)
			}
			wantText(t, a.Run("pluto-supervisor", "status", "c"), "["+string(m.initiator)+"]", "What to do:")
			wantText(t, a.metrics(), `connection_up{connection="c"} 0`, fmt.Sprintf(`connection_info{connection="c",reason=%q`, m.initiator))
			wantNoText(t, a.metrics(), fmt.Sprintf(`connection_failures_total{reason=%q} 0`, m.initiator))
			a.awaitLog(a.daemon, "[WARN]  tunnel fails to come up: connection=c")
			if m.responder != "" {
				pairs[i].b.awaitReason("c", m.responder)
			}
		}
		// By now the first have gone without an answer for long, which must not hide why.
		for i, m := range all {
			if have := connection(pairs[i].a.status(), "c").Reason(); have != m.initiator {
				t.Errorf("%s: the reason has become %q", m.name, have)
			}
		}
	})
}

func TestAConnectionSharesTheFailureOfTheIKESAThatItWaitsFor(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.section("first", p.subnets(0, "auto=start")...)+p.section("second", p.subnets(1, "auto=start")...)+p.section("idle", p.subnets(2)...))
		p.a.supervise()
		p.a.awaitReason("first", whack.NoAnswer)
		p.a.awaitReason("second", whack.NoAnswer)
		if idle := connection(p.a.status(), "idle"); idle.Reason() != "" {
			t.Errorf("have %+v", idle)
		}
	})
}

func TestALogFileIsFollowedThroughRotation(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const log = "/var/log/pluto.log"
		p := newPair(t, v)
		wrongKey(p)
		p.configure("add", p.subnets(0)...)
		p.a.setup("logfile="+log, "logappend=no")
		p.start()
		for _, rotate := range []func(){
			func() {},
			func() { p.a.Shell("cp " + log + " " + log + ".1; : >" + log) },
			func() { p.a.Shell("mv " + log + " /var/pluto.log.2; touch " + log) },
			p.a.crash,
		} {
			p.a.whack("--name", "c", "--terminate")
			rotate()
			rotated := time.Now()
			p.a.tryWhack("--name", "c", "--initiate")
			p.a.awaitStatus("a failure from after the rotation", func(s status.Status) bool {
				e := connection(s, "c").LastError
				return e.Reason == whack.Authentication && e.Time.After(rotated) && strings.HasPrefix(e.Line, `"c" #`)
			})
		}
	})
}
