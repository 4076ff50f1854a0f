package test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// A cable is a connection as Submariner declares it, by whack alone, between the gateways' subnets of one number.
type cable struct {
	subnet int
	natt   bool
	// extra goes before the connection's ends.
	extra []string
}

func (c cable) name() string { return fmt.Sprint("submariner-cable-0-", c.subnet) }

func forceNATT(v lab.System) string {
	if libreswan.Version(v.Name).AtLeast(5, 0) {
		return "--encapsulation=yes"
	}
	return "--forceencaps"
}

func (c cable) args(g, peer *gateway) []string {
	args := []string{"--psk", "--encrypt"}
	var port []string
	if c.natt {
		port = []string{"--ikeport", "4500"}
		args = append(args, forceNATT(g.System))
	}
	end := func(h *gateway) []string {
		return append([]string{"--id", h.Addr.String(), "--host", h.Addr.String(), "--client", h.Subnet(c.subnet).String()}, port...)
	}
	return slices.Concat(args, c.extra, []string{"--name", c.name()}, end(g), []string{"--to"}, end(peer), []string{"--dpdaction=hold"})
}

// add only loads the cable.
func (c cable) add(g, peer *gateway) {
	g.t.Helper()
	g.whack(c.args(g, peer)...)
}

// declare is Submariner's whole sequence.
func (c cable) declare(g, peer *gateway) {
	g.t.Helper()
	g.whack("--listen")
	c.add(g, peer)
	g.whack("--route", "--name", c.name())
	g.whack("--initiate", "--asynchronous", "--name", c.name())
}

// connect brings up a cable from a, and returns traffic over it.
func (p pair) connect(c cable) *lab.Flow {
	p.t.Helper()
	c.add(p.b, p.a)
	c.declare(p.a, p.b)
	p.a.await("converged")
	return p.flow(c.subnet)
}

// section is a conn of ipsec.conf, with a on the left. Lines replace the defaults of the same key, and "key=" removes one.
func (p pair) section(name string, lines ...string) string {
	// Identities of its own keep it off a cable's IKE SA, on which 4.10 would answer with the wrong proposals.
	defaults := []string{fmt.Sprint("left=", p.a.Addr), fmt.Sprint("right=", p.b.Addr), "authby=secret", "leftid=@a", "rightid=@b", "auto=add"}
	return section(name, slices.Concat(defaults, lines)...)
}

func section(name string, lines ...string) string {
	text := "conn " + name + "\n"
	for i, line := range lines {
		key, value, _ := strings.Cut(line, "=")
		if value != "" && !slices.ContainsFunc(lines[i+1:], func(later string) bool { return strings.HasPrefix(later, key+"=") }) {
			text += "\t" + line + "\n"
		}
	}
	return text
}

// subnets are the lines for a tunnel between the subnets number i, and more.
func (p pair) subnets(i int, more ...string) []string {
	return append([]string{fmt.Sprint("leftsubnet=", p.a.Subnet(i)), fmt.Sprint("rightsubnet=", p.b.Subnet(i))}, more...)
}

// configure gives both gateways the conn "c", which a starts in the way that auto says.
func (p pair) configure(auto string, lines ...string) pair {
	p.t.Helper()
	p.b.Write(configPath, p.section("c", lines...))
	p.a.Write(configPath, p.section("c", append(slices.Clone(lines), "auto="+auto)...))
	return p
}

// manyTunnels configures n tunnels that a starts, two to each of b's many addresses, as in a cluster of n/2 nodes.
// Unless more says otherwise they have no updown script, which under emulation would take most of the stock restart's time.
func (p pair) manyTunnels(n int, more ...string) {
	p.t.Helper()
	var addresses, ours, theirs strings.Builder
	for i := range n {
		peer := netip.AddrFrom4([4]byte{198, 18, byte(i / 2 / 250), byte(1 + i/2%250)})
		if i%2 == 0 {
			fmt.Fprintf(&addresses, "addr add %v/32 dev eth0\n", peer)
		}
		lines := p.subnets(i, fmt.Sprint("right=", peer), "leftid=", "rightid=", "leftupdown=%disabled", "rightupdown=%disabled",
			"ike=aes_gcm256-sha2_256-dh31", "esp=aes_gcm256", "pfs=no")
		lines = append(lines, more...)
		theirs.WriteString(p.section(fmt.Sprint("c", i), lines...))
		ours.WriteString(p.section(fmt.Sprint("c", i), append(lines, "auto=start")...))
	}
	p.a.Write(configPath, ours.String())
	p.a.Run("ip", "route", "add", "198.18.0.0/15", "via", p.b.Addr.String())
	p.b.Write(configPath, theirs.String())
	p.b.Write("/run/addresses", addresses.String())
	p.b.Run("ip", "-batch", "/run/addresses")
}

// guardPriority is in the line of each guard that no gap lies within. Each connection in tunnel mode has guardsEach: out, in and forward.
const guardPriority, guardsEach = "priority 4294967294", 3

// withGuards is the kernel of a stock pluto as handedOver is to find it under the supervisor.
func withGuards(k lab.Kernel, tunnels int) lab.Kernel {
	k.Policies = append(k.Policies, slices.Repeat([]string{"a guard"}, guardsEach*tunnels)...)
	return k
}

// darkLimit tells a handover from an outage. A rekey is dark for a few tens of milliseconds in the lab, and more while
// other scenarios have the CPU; no pluto starts and negotiates there within a second.
const darkLimit = time.Second

// survived checks the first two meters: no cleartext, and no more darkness than a handover's.
func survived(t testing.TB, flows ...*lab.Flow) {
	t.Helper()
	for _, flow := range flows {
		loss := flow.Measure()
		if t.Log(loss); loss.Cleartext > 0 || loss.Dark > darkLimit {
			t.Errorf("the flow did not survive: %v", loss)
		}
	}
}

// sealed checks that nothing leaked, of flows that may have been dark for long.
func sealed(t testing.TB, flows ...*lab.Flow) {
	t.Helper()
	for _, flow := range flows {
		if leaked := flow.Cleartext(); leaked > 0 {
			t.Errorf("%d datagrams crossed the wire in the clear", leaked)
		}
	}
}

// settled waits for convergence, and returns the kernel's state with its guards in place.
// A fault follows, so from here until handedOver these hosts come first.
func (g *gateway) settled() lab.Kernel {
	g.t.Helper()
	g.await("converged")
	defer g.Favour(true)
	return g.Kernel()
}

// handedOver is the third meter: all SAs are new and pluto's, and there are as many policies as before, so no bridge.
func (g *gateway) handedOver(before lab.Kernel) {
	g.t.Helper()
	g.awaitStatus("convergence, and no SA bridged", func(s status.Status) bool { return s.Converged.OK && s.BridgedSAs == 0 })
	g.Favour(false)
	lab.Eventually(g.t, func() error {
		now, states := g.Kernel(), g.whack("--showstates")
		for _, spi := range now.SPIs() {
			if strings.HasPrefix(spi, foreignSPIs) {
				continue
			}
			if slices.Contains(before.SPIs(), spi) {
				return fmt.Errorf("%s: the old SA %s is still there", g.Name, spi)
			}
			if !strings.Contains(states, strings.TrimLeft(spi, "0x")+"@") {
				return fmt.Errorf("%s: pluto doesn't manage the SA %s:\n%s", g.Name, spi, states)
			}
		}
		if len(now.SAs) == 0 || len(now.Policies) != len(before.Policies) {
			return fmt.Errorf("%s: have %d SAs and %d policies; before, there was\n%v", g.Name, len(now.SAs), len(now.Policies), before)
		}
		return nil
	})
}

// survivesCrash kills a's pluto and reads all three meters.
func (p pair) survivesCrash(flows ...*lab.Flow) {
	p.t.Helper()
	before := p.a.settled()
	for _, flow := range flows {
		flow.Begin()
	}
	p.a.crash()
	p.a.handedOver(before)
	survived(p.t, flows...)
}

// awaitKernel waits for a kernel state that is as described.
func (g *gateway) awaitKernel(description string, ok func(lab.Kernel) bool) {
	g.t.Helper()
	lab.Eventually(g.t, func() error {
		if k := g.Kernel(); !ok(k) {
			return fmt.Errorf("%s: want %s, have\n%v", g.Name, description, k)
		}
		return nil
	})
}

func wantEmpty(t testing.TB, k lab.Kernel) {
	t.Helper()
	if !k.Empty() {
		t.Errorf("want nothing in the kernel, have\n%v", k)
	}
}

func wantText(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("want %q in:\n%.3000s", part, text)
		}
	}
}

func wantNoText(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("want no %q in:\n%.3000s", part, text)
		}
	}
}

// wantFailure checks that a command failed, and said why.
func wantFailure(t testing.TB, r lab.Result, parts ...string) {
	t.Helper()
	if r.Code == 0 {
		t.Errorf("want a failure, have success:\n%.3000s", r.Output)
	}
	wantText(t, r.Output, parts...)
}
