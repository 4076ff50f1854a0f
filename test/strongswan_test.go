package test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"pluto-supervisor/test/lab"
)

// This file makes strongSwan the peer.

// eachStrongSwan runs a scenario on that Libreswan against strongSwan 6. The long run takes both versions of each.
func eachStrongSwan(t *testing.T, v lab.System, scenario func(t *testing.T, p swanPair)) {
	t.Helper()
	peers := []lab.System{lab.StrongSwan6}
	if *long {
		peers = append(peers, lab.StrongSwan5)
	}
	onVersion(t, v, func(t *testing.T, v lab.System) {
		for _, peer := range peers {
			t.Run(peer.Name, func(t *testing.T) {
				t.Parallel()
				scenario(t, newSwanPair(t, v, peer))
			})
		}
	})
}

// A swanPair is a pair whose b runs strongSwan.
type swanPair struct{ pair }

func newSwanPair(t testing.TB, v, peer lab.System) swanPair {
	t.Helper()
	n := lab.NewNet(t)
	p := swanPair{pair{n, t, newGateway(t, n.Host("a", v)), &gateway{Host: n.Host("b", peer), t: t}}}
	p.a.setup("ikev1-policy=accept")
	// What the peer sends while it has no tunnel is not ours to protect.
	p.b.Run("ip", "xfrm", "policy", "add", "src", "10.2.0.0/16", "dst", "10.1.0.0/16", "dir", "out", "action", "block", "priority", "2000000000")
	return p
}

// A link is a connection as both ends have it. Its number gives it subnets, and unless it is a namesake, identities and an address at the peer.
type link struct {
	name   string
	number int
	// namesakeOf is the number of another link, whose identities and address it shares.
	namesakeOf int
	// dials is set if the peer initiates.
	dials bool
	// ours are more lines for our section. Theirs are for the peer's connection, and child for its child.
	ours, theirs, child []string
}

func (l link) identity() int {
	if l.namesakeOf != 0 {
		return l.namesakeOf
	}
	return l.number
}

func (l link) address() netip.Addr {
	return netip.AddrFrom4([4]byte{192, 0, 2, byte(100 + l.identity())})
}

func (p swanPair) sectionOf(l link, more ...string) string {
	lines := []string{
		fmt.Sprint("right=", l.address()), fmt.Sprint("leftid=@a", l.identity()), fmt.Sprint("rightid=@b", l.identity()),
		"ike=aes256-sha2_256-dh19", "esp=aes_gcm256", "pfs=no", "leftupdown=%disabled", "auto=start",
	}
	if l.dials {
		lines = append(lines, "auto=add")
	}
	return p.section(l.name, p.subnets(l.number, append(append(lines, l.ours...), more...)...)...)
}

func (p swanPair) configOf(links []link, more ...string) (config string) {
	for _, l := range links {
		config += p.sectionOf(l, more...)
	}
	return config
}

// impatience has strongSwan give up on an exchange after three times that many seconds.
func impatience(seconds int) string {
	return fmt.Sprintf("retransmit_timeout = %d\nretransmit_base = 1\nretransmit_tries = 2\n", seconds)
}

// startPeer runs charon with those settings of its own. In swanctl.conf a later line replaces an earlier one with the same key.
func (p swanPair) startPeer(settings string, links ...link) {
	p.t.Helper()
	var connections, addresses strings.Builder
	for _, l := range links {
		fmt.Fprintf(&addresses, "addr replace %v/24 dev eth0\n", l.address())
		fmt.Fprintf(&connections, `c%d {
			local_addrs = %v
			remote_addrs = %v
			proposals = aes256-sha256-ecp256
			local { auth = psk
				id = b%[1]d }
			remote { auth = psk
				id = a%[1]d }
			%[4]s
			children { %s {
				local_ts = %v
				remote_ts = %v
				esp_proposals = aes256gcm16,aes128gcm16
				%s
			} } }
		`, l.identity(), l.address(), p.a.Addr, strings.Join(l.theirs, "\n"), l.name, p.b.Subnet(l.number), p.a.Subnet(l.number), strings.Join(l.child, "\n"))
	}
	p.b.Write("/run/addresses", addresses.String())
	p.b.Run("ip", "-batch", "/run/addresses")
	p.startCharon(settings, fmt.Sprintf("connections {\n%s}\nsecrets { ike { secret = %s } }\n", &connections, strings.SplitAfter(sharedKey, "PSK ")[1]))
}

func (p swanPair) startCharon(settings, config string) {
	p.t.Helper()
	const logging = "filelog { stderr { default = 0\nike = 1\ncfg = 1\nike_name = yes\ntime_format = %T\nflush_line = yes } }\n"
	p.b.Write("/etc/strongswan.d/zz-lab.conf", "charon {\ninstall_routes = no\nthreads = 8\ncookie_threshold = 0\ndos_protection = no\n"+logging+settings+"}\n")
	p.b.Write("/etc/swanctl/swanctl.conf", config)
	p.b.daemon = p.b.Start("/usr/lib/ipsec/charon")
	p.b.awaitFile("/run/charon.vici")
	lab.Eventually(p.t, func() error {
		if r := p.b.Try("swanctl", "--load-all"); r.Code != 0 {
			return fmt.Errorf("swanctl says %s", r.Output)
		}
		return nil
	})
}

// connectAll has the peer dial the links that it initiates, and returns traffic over each.
func (p swanPair) connectAll(links ...link) (flows []*lab.Flow) {
	p.t.Helper()
	for _, l := range links {
		if l.dials {
			p.b.Run("swanctl", "--initiate", "--child", l.name, "--loglevel", "0")
		}
	}
	for _, l := range links {
		flows = append(flows, p.flow(l.number))
	}
	return flows
}

// startAll runs both ends, and returns traffic over each link.
func (p swanPair) startAll(settings string, links ...link) []*lab.Flow {
	p.t.Helper()
	p.startPeer(settings, links...)
	p.a.Write(configPath, p.configOf(links))
	p.a.superviseInContainer("--probe-timeout", "8s")
	return p.connectAll(links...)
}

// survives reads all three meters over a fault.
func (p pair) survives(what string, flows []*lab.Flow, fault func()) {
	p.t.Helper()
	p.t.Log(what)
	before := p.a.settled()
	for _, flow := range flows {
		flow.Begin()
	}
	fault()
	p.a.handedOver(before)
	survived(p.t, flows...)
}
