package test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/pluto/plutotest"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/test/lab"
)

// A script is steps that can be taken on the model of pluto, on bare pluto and on supervised pluto alike.
type script []scriptStep

// A scriptStep is a client's request, or an event. The name is a connection's.
type scriptStep struct{ verb, name string }

// parseScript reads "route c; listen".
func parseScript(text string) (s script) {
	for step := range strings.SplitSeq(text, ";") {
		verb, name, _ := strings.Cut(strings.TrimSpace(step), " ")
		s = append(s, scriptStep{verb, name})
	}
	return s
}

// randomScript draws steps from verbs, each for one of names.
func randomScript(seed uint64, steps int, verbs, names []string) (s script) {
	random := rand.New(rand.NewPCG(seed, 0))
	for range steps {
		s = append(s, scriptStep{verbs[random.IntN(len(verbs))], names[random.IntN(len(names))]})
	}
	return s
}

var (
	scriptLocal = netip.MustParseAddr("192.0.2.1")
	scriptPeer  = netip.MustParseAddr("192.0.2.2")
)

// scriptConfig is gateway a's config for every script.
var scriptConfig = func() map[string]plutotest.Definition {
	define := func(kind plutotest.Kind, peer netip.Addr, subnet string, auto libreswan.Auto) plutotest.Definition {
		return plutotest.Definition{
			Kind: kind, Local: scriptLocal, Peer: peer, LocalSubnet: netip.MustParsePrefix("10.1.0.0/24"), RemoteSubnet: netip.MustParsePrefix(subnet), Auto: auto,
		}
	}
	config := map[string]plutotest.Definition{
		"added":    define(plutotest.Tunnel, scriptPeer, "10.2.1.0/24", libreswan.AutoAdd),
		"routed":   define(plutotest.Tunnel, scriptPeer, "10.2.2.0/24", libreswan.AutoRoute),
		"started":  define(plutotest.Tunnel, scriptPeer, "10.2.3.0/24", libreswan.AutoStart),
		"hole":     define(plutotest.Passthrough, scriptPeer, "10.2.2.128/25", libreswan.AutoRoute),
		"template": define(plutotest.Template, netip.Addr{}, "10.2.4.0/24", libreswan.AutoAdd),
		"pool":     define(plutotest.Pool, netip.Addr{}, "10.2.5.0/24", libreswan.AutoAdd),
		"group":    define(plutotest.Group, netip.Addr{}, "198.51.100.0/24", libreswan.AutoRoute),
		"roaming":  define(plutotest.Tunnel, netip.MustParseAddr("198.18.0.2"), "10.2.6.0/24", libreswan.AutoRoute),
	}
	roaming := config["roaming"]
	roaming.Local = netip.Addr{}
	config["roaming"] = roaming
	return config
}()

// scriptSection is a definition as a section of ipsec.conf. Identities of its own keep each connection on its own IKE SA.
func scriptSection(name string, d plutotest.Definition, more ...string) string {
	lines := []string{
		fmt.Sprint("left=", d.Local), fmt.Sprint("right=", d.Peer), fmt.Sprint("leftsubnet=", d.LocalSubnet), fmt.Sprint("rightsubnet=", d.RemoteSubnet),
		"authby=secret", "leftid=@a-" + name, "rightid=@b-" + name, fmt.Sprint("auto=", d.Auto),
	}
	lines = append(lines, map[plutotest.Kind][]string{
		plutotest.Passthrough: {"type=passthrough", "authby=never", "leftid=", "rightid="},
		plutotest.Template:    {"right=%any"},
		plutotest.Pool:        {"right=%any", "rightsubnet=", "rightaddresspool=10.2.5.1-10.2.5.9", "leftmodecfgserver=yes", "rightmodecfgclient=yes"},
		plutotest.Group:       {"right=%opportunisticgroup", "rightsubnet=", "authby=null", "leftid=%null", "rightid=%null", "failureshunt=passthrough"},
	}[d.Kind]...)
	if !d.Local.IsValid() {
		lines = append(lines, "left=%defaultroute")
	}
	return section(name, append(lines, more...)...)
}

// otherConfig is a copy of the config, for a client's addconn.
const otherConfig = "/etc/other.conf"

// scripted makes a pair of gateways for a script. With a live peer, b runs pluto and answers for the plain tunnels and the template.
func scripted(p pair, livePeer bool) pair {
	var ours, theirs strings.Builder
	for _, name := range slices.Sorted(maps.Keys(scriptConfig)) {
		d := scriptConfig[name]
		ours.WriteString(scriptSection(name, d))
		if d.Peer == scriptPeer && d.Kind == plutotest.Tunnel || d.Kind == plutotest.Template {
			theirs.WriteString(scriptSection(name, d, "auto=add", fmt.Sprint("right=", scriptPeer)))
		}
	}
	p.a.Write(configPath, ours.String())
	p.a.Write(otherConfig, ours.String())
	p.a.Write("/etc/ipsec.d/policies/group", scriptConfig["group"].RemoteSubnet.String()+"\n")
	if livePeer {
		p.b.Write(configPath, theirs.String())
		runner{}.start(p.b)
	}
	return p
}

// take carries out a step on real pluto.
func (p pair) take(step scriptStep) lab.Result {
	p.t.Helper()
	switch step.verb {
	case "add":
		return p.a.Try(addconnPath, "--config", otherConfig, step.name)
	case "initiate":
		return p.a.tryWhack("--name", step.name, "--initiate", "--asynchronous")
	case "call":
		// Libreswan 5 holds this client until the tunnel is up.
		return p.a.Try("timeout", "3", whackPath, "--name", step.name, "--initiate", "--asynchronous", "--remote-host", scriptPeer.String())
	case "listen":
		return p.a.tryWhack("--listen")
	case "dial":
		return p.b.tryWhack("--name", step.name, "--initiate")
	case "hangup":
		return p.b.tryWhack("--name", step.name, "--terminate")
	case "away":
		return p.a.Try("ip", "addr", "del", "192.0.2.1/24", "dev", "eth0")
	case "back":
		p.a.RestoreLink()
		return lab.Result{}
	case "flap":
		p.a.Run("ip", "link", "set", "eth0", "down")
		p.a.RestoreLink()
		return lab.Result{}
	}
	return p.a.tryWhack("--name", step.name, "--"+step.verb)
}

// describeListing has a line for each connection, with all that the planner reads of it.
func describeListing(listing whack.Listing) (lines []string) {
	established := map[string]bool{}
	for _, s := range listing.States {
		established[s.Name] = established[s.Name] || len(s.SAs) > 0
	}
	for _, c := range listing.Connections {
		line := c.Name
		for _, flag := range []struct {
			name string
			set  bool
		}{
			{"unoriented", c.Unoriented}, {"routed", c.Routed}, {"tunnelled", c.Tunnelled}, {"up", c.Up}, {"shunt", c.Shunt}, {"template", c.Template() && !c.Unoriented},
			{"leases", c.Leases && !c.Unoriented}, {"opportunistic", c.Opportunistic}, {"group", c.Group}, {"established", established[c.Name]},
		} {
			if flag.set {
				line += " " + flag.name
			}
		}
		if !c.Instance {
			lines = append(lines, line)
		}
	}
	slices.Sort(lines)
	return lines
}

var outboundPattern = regexp.MustCompile(`^src \S+ dst (\S+) dir out (action block )?priority (\d+)`)

// describePolicies says what happens to the traffic for each destination that has an outbound policy.
// A guard decides only where no other policy does.
func describePolicies(k lab.Kernel) (lines []string) {
	fates := map[string]string{}
	for _, policy := range k.Policies {
		m := outboundPattern.FindStringSubmatch(policy)
		switch {
		case m == nil, m[3] == "4294967294" && fates[m[1]] != "":
		case m[2] != "" || strings.Contains(policy, "tmpl src 0.0.0.0 "):
			fates[m[1]] = "closed"
		case strings.Contains(policy, "tmpl"):
			fates[m[1]] = "tunnel"
		default:
			fates[m[1]] = "pass"
		}
	}
	for _, dst := range slices.Sorted(maps.Keys(fates)) {
		lines = append(lines, dst+" "+fates[dst])
	}
	return lines
}

// describe is a gateway's connections and what happens to their traffic.
func (g *gateway) describe() []string {
	g.t.Helper()
	return append(describeListing(whack.ParseListing(whack.Reply(g.whack("--status")))), describePolicies(g.Kernel())...)
}
