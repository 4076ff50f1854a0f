package test

import (
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// idleTunnels is a supervised gateway with n tunnels that are up and carry nothing. The peer's sections end in theirs.
func idleTunnels(b *testing.B, v lab.System, n int, theirs string) pair {
	p := newPair(b, v)
	p.manyTunnels(n)
	p.b.Write(configPath, strings.ReplaceAll(p.b.Read(configPath), "\tpfs=no\n", "\tpfs=no\n"+theirs))
	p.b.muteAddconn()
	p.start().a.awaitRest()
	return p
}

// crashUntilUp kills pluto, and returns how long the next one took to have that many connections up.
func (g *gateway) crashUntilUp(want int) time.Duration {
	began := g.strike(syscall.SIGKILL)
	var last time.Time
	g.awaitStatus(fmt.Sprint(want, " connections up again"), func(s status.Status) bool {
		up := 0
		for _, c := range s.Connections {
			if c.State == status.Up && c.StateSince.After(began) {
				up++
				if c.StateSince.After(last) {
					last = c.StateSince
				}
			}
		}
		return up >= want
	})
	return last.Sub(began)
}

var peerVerdict = regexp.MustCompile(`"(c\d+)" #(\d+): .*(?:timeout exceeded|established Child SA using #(\d+))`)

// givenUp counts the IKE SAs that a peer's log has timing out while they bore some connection's newest Child SA.
// Those that have been replaced time out as well, and at no cost. It also counts the connections that it has seen established.
func givenUp(log string) (n, connections int) {
	parents := map[string]string{}
	for _, match := range peerVerdict.FindAllStringSubmatch(log, -1) {
		name, state, parent := match[1], match[2], match[3]
		if parent != "" {
			parents[name] = parent
		} else if slices.Contains(slices.Collect(maps.Values(parents)), state) {
			n++
		}
	}
	return n, len(parents)
}

func TestGivenUpCountsTimeoutsThatComeFirst(t *testing.T) {
	withoutESP(t)
	const timeout = ": ESTABLISHED_IKE_SA: 60 second timeout exceeded after 7 retransmits.  No response (or no acceptable response) to our IKEv2 message"
	const log = `"c0" #2: responder established Child SA using #1
"c1" #3: responder established Child SA using #1
"c2" #5: responder established Child SA using #4
"c0" #7: responder established Child SA using #6
"c2" #9: responder established Child SA using #8
"c0" #1` + timeout + `
"c2" #4` + timeout
	if n, connections := givenUp(log); n != 1 || connections != 3 {
		t.Errorf("have %d among %d connections, want only the one that still bore c1", n, connections)
	}
}

// BenchmarkGuestWatchfulPeers counts the peers with liveness checks that give their idle tunnels up before those are renegotiated.
// It asks only the probes meanwhile: a status of that many connections each second would take half of an emulated CPU.
func BenchmarkGuestWatchfulPeers(b *testing.B) {
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		p := idleTunnels(b, v, manyTunnels, "\tdpddelay=30\n\tdpdtimeout=60\n\tretransmit-timeout=60\n")
		var lost, took samples
		for range longRounds {
			before, _ := givenUp(p.b.daemon.Output())
			took = append(took, p.a.crashUntilConverged().Seconds())
			after, connections := givenUp(p.b.daemon.Output())
			if connections < manyTunnels {
				b.Fatalf("the peer's log tells of only %d tunnels", connections)
			}
			lost = append(lost, float64(after-before))
		}
		reportGivenUp(b, v, "peers with `dpddelay=30` that give up, of 500 with 1,000 idle tunnels", lost, took)
	})
}

// BenchmarkGuestImpatientPeers has traffic to 100 identities of strongSwan. Each asks after 10 seconds whatever the traffic, and waits 30 more.
func BenchmarkGuestImpatientPeers(b *testing.B) {
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		p := newSwanPair(b, v, lab.StrongSwan6)
		var links []link
		for i := range someTunnels {
			links = append(links, link{name: fmt.Sprint("c", i), number: 1 + i, theirs: impatient})
		}
		p.startPeer(impatience(10), links...)
		p.a.Write(configPath, p.configOf(links))
		p.a.supervise()
		p.a.awaitRest()
		for _, l := range links {
			p.Flow(p.a.Client(l.number), p.b.Client(l.number), 1)
		}
		var lost, took samples
		for range longRounds {
			old, logged := establishedIKESAs(p.b.Run("swanctl", "--list-sas")), len(p.b.daemon.Output())
			if len(old) < someTunnels {
				b.Fatalf("the peer has only %d IKE SAs", len(old))
			}
			took = append(took, p.a.crashUntilConverged().Seconds())
			log := p.b.daemon.Output()[logged:]
			if verdicts := len(swansVerdict.FindAllString(log, -1)); verdicts < someTunnels {
				b.Fatalf("the peer's log tells of only %d tunnels", verdicts)
			}
			lost = append(lost, float64(givenUpByStrongSwan(log, old)))
		}
		reportGivenUp(b, v, "impatient strongSwan peers that give up, of 100 with traffic", lost, took)
	})
}

var (
	listedIKESA  = regexp.MustCompile(`(?m)^(c\d+): #(\d+), ESTABLISHED`)
	swansVerdict = regexp.MustCompile(`<(c\d+)\|(\d+)> (giving up after|CHILD_SA \S+ established)`)
)

// establishedIKESAs gives the number of each connection's newest, from what swanctl lists.
func establishedIKESAs(listing string) map[string]int {
	newest := map[string]int{}
	for _, match := range listedIKESA.FindAllStringSubmatch(listing, -1) {
		number, _ := strconv.Atoi(match[2])
		newest[match[1]] = max(newest[match[1]], number)
	}
	return newest
}

// givenUpByStrongSwan counts those of the IKE SAs that its log has timing out before their connections had new Child SAs.
func givenUpByStrongSwan(log string, old map[string]int) (n int) {
	replaced := map[string]bool{}
	for _, match := range swansVerdict.FindAllStringSubmatch(log, -1) {
		if name := match[1]; match[3] != "giving up after" {
			replaced[name] = true
		} else if !replaced[name] && match[2] == strconv.Itoa(old[name]) {
			n++
		}
	}
	return n
}

func TestGivenUpByStrongSwanCountsTimeoutsThatComeFirst(t *testing.T) {
	withoutESP(t)
	old := establishedIKESAs("c1: #7, ESTABLISHED, IKEv2\nc1: #2, ESTABLISHED, IKEv2\nc2: #8, ESTABLISHED, IKEv2\n")
	const log = `10:00:01 05[IKE] <c1|2> giving up after 2 retransmits
10:00:02 06[IKE] <c2|10> CHILD_SA c1{10} established with SPIs c1a2b3c4_i 0a0b0c0d_o
10:00:03 07[IKE] <c2|8> giving up after 2 retransmits
10:00:04 08[IKE] <c1|7> giving up after 2 retransmits`
	if n := givenUpByStrongSwan(log, old); n != 1 {
		t.Errorf("have %d", n)
	}
}

func reportGivenUp(b *testing.B, v lab.System, measure string, lost, took samples) {
	b.Helper()
	reportRow(b, tableRow(measure, v.Name, lost.format(""), "converged after "+took.format(" s"), "", judge("none", slices.Max(lost) == 0)))
}

// BenchmarkGuestAbsentPeers has every tenth peer vanish without a word, just before a crash.
func BenchmarkGuestAbsentPeers(b *testing.B) {
	const tunnels, oneIn = 2 * someTunnels, 10
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		p := idleTunnels(b, v, tunnels, "")
		var absent []string
		for peer := 1; peer <= tunnels/2; peer += oneIn {
			absent = append(absent, netip.AddrFrom4([4]byte{198, 18, 0, byte(peer)}).String())
		}
		p.b.Write("/run/absent", "table ip absent { chain in { type filter hook input priority 0; ip daddr { "+strings.Join(absent, ", ")+" } drop; }; }\n")
		f := figure{measure: "crash until the others are up, a tenth of 100 peers absent", unit: " s", against: "all present", target: 1.2}
		for range rounds {
			f.baseline = append(f.baseline, p.a.crashUntilUp(tunnels).Seconds())
			p.a.awaitRest()
			p.b.Run("nft", "-f", "/run/absent")
			f.ours = append(f.ours, p.a.crashUntilUp(tunnels-2*len(absent)).Seconds())
			p.b.Run("nft", "delete", "table", "ip", "absent")
			p.a.awaitRest()
		}
		f.report(b, v.Name)
	})
}

// BenchmarkGuestDeletingBridged freezes the peer, so that the tunnels stay on their bridges until a controller has deleted them all.
func BenchmarkGuestDeletingBridged(b *testing.B) {
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		f := figure{measure: "deleting 1,000 bridged connections", unit: " ms", against: "100", target: 12}
		deleteAll := func(n int, took *samples) func(*testing.B) {
			return func(b *testing.B) {
				p := idleTunnels(b, v, n, "")
				p.b.daemon.Signal(syscall.SIGSTOP)
				lab.Must(b, syscall.Kill(p.a.pluto(), syscall.SIGKILL))
				p.a.awaitStatus("all bridged", func(s status.Status) bool { return s.Restarts == 1 && s.Ready.OK && s.BridgedSAs == 2*n })
				took.add(p.a.timed(fmt.Sprintf("for i in $(seq 0 %d); do %s --delete --name c$i; done", n-1, whackPath)))
				if left := p.a.Kernel().SPIs(); len(left) > 0 {
					b.Errorf("%d SAs are left", len(left))
				}
			}
		}
		for range longRounds {
			b.Run("100", deleteAll(someTunnels, &f.baseline))
			b.Run("1000", deleteAll(manyTunnels, &f.ours))
		}
		f.report(b, v.Name)
	})
}

// BenchmarkGuestBulkTransfer downloads through the gateway, which is the direction that loses packets in a handover.
func BenchmarkGuestBulkTransfer(b *testing.B) {
	measureEachVersion(b, func(b *testing.B, v lab.System) {
		p := newPair(b, v)
		p.a.useStockUpdown()
		p.configure("start", p.subnets(0)...).start().a.awaitRest()
		// At full speed the emulated ESP would leave the plutos no CPU.
		p.b.Shell("tc qdisc add dev eth0 root netem rate 10mbit delay 2ms limit 100")
		transfer := p.Transfer(p.b.Client(0), p.a.Client(0))
		f := figure{measure: "longest stall of a TCP transfer across a crash", unit: " ms", against: "a rekey"}
		for range 2*rounds + 1 {
			transfer.Begin()
			p.a.crashUnwatched()
			f.ours.add(transfer.LongestStall())

			transfer.Begin()
			p.a.rekey()
			f.baseline.add(transfer.LongestStall())
		}
		f.report(b, v.Name)
	})
}
