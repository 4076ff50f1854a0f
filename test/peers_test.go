package test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/nss/nsstest"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/test/lab"
)

// These scenarios hold the promises against strongSwan, which keeps what a pluto has abandoned.

var (
	inUDP     = []string{"encapsulation=yes"}
	version1  = []string{"version = 1"}
	impatient = []string{"dpd_delay = 10s"}
)

// kindsOfLinks has each end initiating, each version of IKE, plain and in UDP, and each mode of unique=.
func kindsOfLinks() []link {
	return []link{
		{name: "plain", number: 1},
		{name: "dialled-udp-replace", number: 2, dials: true, ours: inUDP, theirs: []string{"unique = replace"}},
		{name: "v1", number: 3, ours: []string{"ikev2=no"}, theirs: version1},
		{name: "v1-dialled-udp", number: 4, dials: true, ours: []string{"ikev2=no", inUDP[0]}, theirs: version1},
		{name: "impatient-never", number: 5, theirs: []string{impatient[0], "unique = never"}},
		{name: "dialled-keep", number: 6, dials: true, theirs: []string{"unique = keep"}},
		{name: "sibling", number: 7, namesakeOf: 1},
	}
}

func TestStrongSwanThroughEachFault(t *testing.T) {
	longOnly(t)
	eachStrongSwan(t, lab.V4, func(t *testing.T, p swanPair) {
		links := kindsOfLinks()
		flows := p.startAll(impatience(10), links...)
		p.survives("a crash", flows, p.a.crash)
		p.survives("a hang", flows, func() { p.a.strike(syscall.SIGSTOP) })
		p.survives("a reload of the cipher", flows, func() {
			p.a.Write(configPath, p.configOf(links, "esp=aes_gcm128"))
			p.a.Run("pluto-supervisor", "reload")
		})
		p.survives("a reload of the names", flows, func() {
			p.a.Write(configPath, strings.ReplaceAll(p.a.Read(configPath), "conn ", "conn new-"))
			p.a.Run("pluto-supervisor", "reload")
		})
		p.survives("a reload of config setup", flows, func() {
			p.a.setup("ikev1-policy=accept", "nhelpers=1")
			p.a.Run("pluto-supervisor", "reload")
		})
		// ESP in UDP needs a socket, so between two pods it is lost unless this runs beside them.
		p.a.awaitLog(p.a.Start("pluto-supervisor", "hold"), "udp4-4500")
		p.survives("a new pod, which is an upgrade for 4.10", flows, func() {
			p.a.killContainer()
			if p.a.System == lab.Debian4 {
				p.a.Upgrade(lab.Debian5)
			}
			p.a.superviseInContainer()
		})
	})
}

// half is that half of a link's subnet at the peer which has its client.
func (p swanPair) half(l link) netip.Prefix { return netip.PrefixFrom(p.b.Subnet(l.number).Addr(), 29) }

func TestAWiderSubnetReplacesStrongSwansNarrowerOne(t *testing.T) {
	eachStrongSwan(t, lab.V5, func(t *testing.T, p swanPair) {
		busy, idle := link{name: "busy", number: 1}, link{name: "idle", number: 2}
		sibling, other := link{name: "sibling", number: 3, namesakeOf: 1}, link{name: "other", number: 4}
		narrow := func(l link) string {
			first := p.half(l)
			return p.sectionOf(l, fmt.Sprint("rightsubnet=", first))
		}
		p.startPeer("", busy, idle, sibling, other)
		narrowed, whole := narrow(busy)+narrow(idle)+p.configOf([]link{sibling, other}), p.configOf([]link{busy, idle, sibling, other})
		p.a.Write(configPath, narrowed)
		p.a.supervise()
		flows := p.connectAll(busy, idle, sibling, other)
		apply := func(config string) {
			p.a.settled()
			flows[1].Pause(true)
			p.a.Write(configPath, config)
			p.a.Run("pluto-supervisor", "reload", "--wait", "60s")
			p.a.awaitRest()
			flows[1].Pause(false)
			survived(t, flows[0], flows[1], flows[3])
			// The contact ends the sibling's SAs at the peer, so it lacks them for the rest of that exchange and for its own.
			if loss := flows[2].Measure(); loss.Cleartext > 0 || loss.Dark > 3*darkLimit {
				t.Errorf("the sibling did not survive: %v", loss)
			}
		}
		untouched := p.a.childSAs("other")
		apply(whole)
		if first := p.half(busy); !p.b.Kernel().Matching(first.String()).Empty() {
			t.Errorf("the peer still has the narrower subnet:\n%v", p.b.Kernel())
		}
		if *long {
			for _, flow := range flows {
				flow.Begin()
			}
			apply(narrowed)
		}
		if p.a.wantNoRestart(); !slices.Equal(p.a.childSAs("other"), untouched) {
			t.Error("a tunnel with other identities has new SAs")
		}
	})
}

// The route makes both the reload and the contact take a new pluto.
func TestAWiderSubnetThatOwnsRoutes(t *testing.T) {
	longOnly(t)
	eachStrongSwan(t, lab.V4, func(t *testing.T, p swanPair) {
		l := link{name: "c", number: 1}
		first := p.half(l)
		p.startPeer("", l)
		p.a.Write(configPath, p.sectionOf(l, fmt.Sprint("rightsubnet=", first)))
		p.a.Run("ip", "route", "add", first.String(), "via", p.b.Addr.String())
		p.a.supervise()
		flows := p.connectAll(l)
		p.a.settled()
		p.a.Write(configPath, p.sectionOf(l))
		p.a.Run("pluto-supervisor", "reload", "--wait", "90s")
		p.a.awaitRest()
		survived(t, flows...)
		wantText(t, p.a.daemon.Output(), "sending INITIAL_CONTACT")
	})
}

func TestStrongSwanThatKeepsItsIKESAIsRenegotiated(t *testing.T) {
	eachStrongSwan(t, lab.V4, func(t *testing.T, p swanPair) {
		keep := []string{"unique = keep"}
		crashed, reloaded := link{name: "crashed", number: 1, dials: true, theirs: keep}, link{name: "reloaded", number: 2, dials: true, theirs: keep}
		flows := p.startAll("", crashed, reloaded)
		p.a.settled()
		p.a.Write(configPath, p.sectionOf(crashed)+p.sectionOf(reloaded, "esp=aes_gcm128"))
		p.a.Run("pluto-supervisor", "reload", "--wait", "60s")
		p.a.awaitRest()
		survived(t, flows...)
		p.survives("a crash", flows, p.a.crash)
		wantText(t, p.b.daemon.Output(), "uniqueness policy")
	})
}

func TestStrongSwansChildWithSeveralSelectors(t *testing.T) {
	longOnly(t)
	eachStrongSwan(t, lab.V5, func(t *testing.T, p swanPair) {
		both := fmt.Sprint(p.b.Subnet(1), ",", p.b.Subnet(2))
		l := link{name: "c", number: 1, ours: []string{"rightsubnet=" + both}, child: []string{"local_ts = " + both}}
		if p.a.System == lab.V4 { // which makes a child of each
			l.ours = []string{"rightsubnet=", "rightsubnets=" + both}
		}
		flows := append(p.startAll("", l), p.Flow(p.a.Client(1), p.b.Client(2), rate))
		p.survives("a crash", flows, p.a.crash)
		p.survives("a reload", flows, func() {
			p.a.Write(configPath, p.sectionOf(l, "esp=aes_gcm128"))
			p.a.Run("pluto-supervisor", "reload")
		})
	})
}

func TestAPairOfRouteBasedTunnelsAsCloudsAskFor(t *testing.T) {
	longOnly(t)
	eachStrongSwan(t, lab.V5, func(t *testing.T, p swanPair) {
		var links []link
		p.b.Run("ip", "xfrm", "policy", "flush")
		for i := 1; i <= 2; i++ {
			links = append(links, link{
				name: fmt.Sprint("tunnel", i), number: i, theirs: append([]string{fmt.Sprint("if_id_in = ", i), fmt.Sprint("if_id_out = ", i)}, impatient...),
				ours:  []string{"leftsubnet=0.0.0.0/0", "rightsubnet=0.0.0.0/0", fmt.Sprint("ipsec-interface=", i), "overlapip=yes", fmt.Sprint("leftnexthop=", p.b.Addr), inUDP[0]},
				child: []string{"local_ts = 0.0.0.0/0", "remote_ts = 0.0.0.0/0"},
			})
			p.b.Shell(fmt.Sprintf("ip link add x%d up type xfrm dev eth0 if_id %[1]d; ip route add %v dev x%[1]d", i, p.a.Subnet(i)))
		}
		p.startPeer(impatience(10), links...)
		p.a.Write(configPath, p.configOf(links))
		p.a.supervise()
		p.a.await("converged")
		for _, l := range links {
			p.a.Run("ip", "route", "add", p.b.Subnet(l.number).String(), "dev", fmt.Sprint("ipsec", l.number))
		}
		flows := p.connectAll(links...)
		p.survives("a crash", flows, p.a.crash)
		p.survives("a reload", flows, func() {
			p.a.Write(configPath, p.configOf(links, "esp=aes_gcm128"))
			p.a.Run("pluto-supervisor", "reload")
		})
	})
}

func TestStrongSwanAsARoadWarrior(t *testing.T) {
	longOnly(t)
	eachStrongSwan(t, lab.V5, func(t *testing.T, p swanPair) {
		p.a.borrowOpenSSL()
		ca := nsstest.Issue(t, nsstest.Request{Name: "ca", CA: true})
		ours, theirs := nsstest.Issue(t, nsstest.Request{Name: "a", Issuer: ca}), nsstest.Issue(t, nsstest.Request{Name: "b", Issuer: ca})
		for path, text := range map[string]string{"/etc/tls/ca.crt": ca.Cert, "/etc/tls/tls.crt": ours.Cert, "/etc/tls/tls.key": ours.Key} {
			p.a.Write(path, text)
		}
		for path, text := range map[string]string{"x509ca/ca.pem": ca.Cert, "x509/b.pem": theirs.Cert, "private/b.pem": theirs.Key} {
			p.b.Write("/etc/swanctl/"+path, text)
		}
		leased := netip.MustParseAddr("10.2.200.1")
		p.a.Write(configPath, p.section("pool", append(certified("left"), fmt.Sprint("leftsubnet=", p.a.Subnet(0)), "narrowing=yes",
			"right=%any", "rightid=%fromcert", "rightca=%same", fmt.Sprintf("rightaddresspool=%v-%[1]v", leased), "leftmodecfgserver=yes")...))
		p.a.supervise("--cert-dir", "/etc/tls")
		p.startCharon(impatience(3), fmt.Sprintf(`connections { c {
			remote_addrs = %v
			vips = 0.0.0.0
			proposals = aes256gcm16-prfsha512-ecp256
			dpd_delay = 5s
			send_cert = always
			local { certs = b.pem }
			remote { id = a }
			children { c { remote_ts = %v
				esp_proposals = aes256gcm16
				dpd_action = restart } } } }`, p.a.Addr, p.a.Subnet(0)))
		p.b.Run("swanctl", "--initiate", "--child", "c")
		flow := p.Flow(p.a.Client(0), p.b.At(leased), rate).Begin()
		p.a.awaitState("pool", status.Up)
		p.a.settled()
		p.a.crash()
		p.a.awaitState("pool", status.Bridged)
		survived(t, flow)

		// Only the client can ask for a lease. It does so when it has given up on its old IKE SA, which over plain ESP only 6.0 checks under traffic.
		if p.b.System == lab.StrongSwan5 {
			p.b.Shell("swanctl --terminate --ike c --force; swanctl --initiate --child c")
		}
		p.a.awaitState("pool", status.Up)
		sealed(t, flow)
		flow.Begin()
	})
}

// Turns would take longer than this peer waits, whatever its tunnels carry.
func TestNoTunnelWaitsForATurnUntilItsPeerGivesUp(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newSwanPair(t, v, lab.StrongSwan6)
		var links []link
		for i := range 48 {
			links = append(links, link{name: fmt.Sprint("c", i), number: 1 + i, theirs: impatient})
		}
		p.startPeer(impatience(10), links...)
		p.a.Write(configPath, p.configOf(links))
		p.a.supervise()
		p.a.awaitRest()
		var flows []*lab.Flow
		for _, l := range links {
			flows = append(flows, p.Flow(p.a.Client(l.number), p.b.Client(l.number), 2))
		}
		p.a.Shell("tc qdisc add dev eth0 root netem delay 400ms limit 100000")
		before := p.a.settled()
		flows[len(flows)-1].Begin()
		crashed := p.a.strike(syscall.SIGKILL)
		p.a.handedOver(before)
		if took := time.Since(crashed); took > 30*time.Second {
			t.Errorf("the last tunnel had its new SAs after %v", took)
		}
		sealed(t, flows...)
	})
}

func TestReasonsWithStrongSwanAsThePeer(t *testing.T) {
	withoutESP(t)
	eachStrongSwan(t, lab.V5, func(t *testing.T, p swanPair) {
		narrowed := link{name: "narrowed", number: 7, ours: []string{"pfs=yes"}}
		first := p.half(narrowed)
		narrowed.child = []string{fmt.Sprint("local_ts = ", first)}
		cases := []struct {
			link
			reason whack.Reason
			advice string
		}{
			{link{name: "unknown-address", number: 1, theirs: []string{"remote_addrs = 192.0.2.99"}}, whack.Proposals, "no connection for this host's address"},
			{link{name: "other-version", number: 2, theirs: version1}, whack.Proposals, "version of IKE"},
			{link{name: "cipher", number: 3, ours: []string{"esp=chacha20_poly1305"}}, whack.Proposals, "esp="},
			{link{name: "our-id", number: 4, ours: []string{"leftid=@nobody"}}, whack.Authentication, "leftid="},
			{link{name: "subnet", number: 5, ours: []string{"rightsubnet=10.99.0.0/24"}}, whack.Selectors, "mirror"},
			{link{name: "absent", number: 6, ours: []string{"right=192.0.2.99"}}, whack.NoAnswer, "ports 500"},
			{narrowed, whack.Selectors, "narrowing=yes"},
		}
		var links []link
		for _, c := range cases {
			links = append(links, c.link)
		}
		if lab.Native() { // where the peer can't install the SA that it would narrow
			cases = cases[:len(cases)-1]
		}
		p.startPeer("", links...)
		p.a.Write(configPath, p.configOf(links))
		p.a.supervise()
		for _, c := range cases {
			p.a.awaitReason(c.name, c.reason)
			wantText(t, p.a.Run("pluto-supervisor", "status", c.name), c.advice)
		}
		lab.Throughout(t, sized(time.Second, 20*time.Second), func() error {
			for _, c := range cases {
				if reason := connection(p.a.status(), c.name).Reason(); reason != c.reason {
					return fmt.Errorf("%s has gone from %s to %s", c.name, c.reason, reason)
				}
			}
			return nil
		})
	})
}

// BenchmarkGuestStrongSwan deals crashes, reloads and rekeys in turn, under the flow of BenchmarkGuestOneTunnel.
func BenchmarkGuestStrongSwan(b *testing.B) {
	const rate, rounds = 1000, 11
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		p, l := newSwanPair(b, v, lab.StrongSwan6), link{name: "c", number: 1}
		p.startPeer("", l)
		p.a.Write(configPath, p.sectionOf(l))
		p.a.supervise()
		p.a.awaitRest()
		flow := p.Flow(p.a.Client(1), p.b.Client(1), rate)
		var crash, reload, rekey trial
		for round := range rounds {
			flow.Begin()
			p.a.crashUnwatched()
			crash.add(flow.Measure())

			flow.Begin()
			p.a.Write(configPath, p.sectionOf(l, fmt.Sprint("salifetime=", 20000+round)))
			_, err := p.a.api().Reload(b.Context(), status.ReloadOptions{})
			lab.Must(b, err)
			time.Sleep(2 * time.Second) // the handover, during which nothing is to poll
			p.a.awaitRest()
			reload.add(flow.Measure())

			flow.Begin()
			p.a.rekey()
			rekey.add(flow.Measure())
		}
		b.Logf("the crashes together: %+v; the reloads: %+v; the rekeys: %+v", crash.total, reload.total, rekey.total)
		for name, t := range map[string]trial{"a crash": crash, "a reload": reload} {
			figure{measure: "dark time against strongSwan 6, " + name, unit: " ms", ours: t.dark, against: "a rekey", baseline: rekey.dark, target: 1}.report(b, v.Name)
		}
	})
}
