package test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/gate"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

func TestClientsThatWaitForPlutoLockNobodyOut(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		besideBare(t, func(t *testing.T, r runner) {
			// Names of one length, so that one recorded request serves for all.
			const first, waiting = 100, gate.MaxClients + 10
			g := alone(t, v)
			g.Shell("ip route add 198.18.0.0/15 via 192.0.2.2")
			g.manyConnections("c", first+waiting, "retransmit-interval=60000", "retransmit-timeout=600")
			r.start(g)
			request := g.record("--initiate", "--name", "c100")
			for i := range waiting {
				conn := g.dialGate()
				_, err := conn.Write(bytes.Replace(request, []byte("c100\x00"), fmt.Appendf(nil, "c%d\x00", first+i), 1))
				lab.Must(t, err)
				_, err = conn.Read(make([]byte, 1))
				lab.Must(t, err)
			}
			g.awaitClients(waiting)
			g.whack("--delete", "--name", "c0")
			g.whack("--shutdown")
			g.daemon.Wait()
		})
	})
}

func TestAReplyBeyondTheLimitReachesAClientThatReads(t *testing.T) {
	longOnly(t)
	if !lab.Native() {
		t.Skip("the guest takes too long to load that much, so make test-long runs this with -native")
	}
	eachVersion(t, func(t *testing.T, v lab.System) {
		besideBare(t, func(t *testing.T, r runner) {
			const n = 21_000
			g := alone(t, v)
			g.manyConnections(strings.Repeat("long", 20), n)
			// Bare 5.2 never gets through such a config by itself.
			g.Shell("mv /etc/ipsec.d/many.conf /etc/many.conf")
			r.start(g)
			g.Shell(addconnPath + " --config /etc/many.conf --autoall >/dev/null")
			g.Shell(whackPath + " --status >/run/listing")
			listing := g.Read("/run/listing")
			if wantText(t, listing[max(0, len(listing)-2000):], fmt.Sprint("loaded ", n)); len(listing) <= gate.MaxReply*3/2 {
				t.Errorf("the listing has only %d bytes", len(listing))
			}
		})
	})
}

// keyCommand is whack's for a public key of that identity, which is as good as any as long as nobody signs with it.
func keyCommand(id string, seed int, more string) string {
	modulus := make([]byte, 256)
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(modulus) // it never fails
	return fmt.Sprintf("%s --keyid %s --pubkeyrsa 0x03010001c0%x01 %s\n", whackPath, id, modulus[2:], more)
}

// publicKeys lists each key that pluto has, with its identity.
func (g *gateway) publicKeys() (keys []string) {
	g.t.Helper()
	for _, match := range regexp.MustCompile(`(?s)Key (\S+).*?FQDN '(\S+)'`).FindAllStringSubmatch(g.whack("--listpubkeys"), -1) {
		keys = append(keys, match[2]+" "+match[1])
	}
	slices.Sort(keys)
	return keys
}

func TestEveryPublicKeyOutlastsPluto(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const each = 20
		g := alone(t, v)
		g.manyConnections("c", 200)
		g.supervise()
		g.Randomize = true // 5.x's whack sends some of its own addresses
		ledgerSize := func() int { return len(g.Read("/run/pluto/state/ledger")) }
		before, script := ledgerSize(), ""
		for i := range each {
			script += keyCommand(fmt.Sprint("@peer", i), i, "") + keyCommand("@many", each+i, "--addkey")
		}
		for i := range 3 {
			script += keyCommand("@rotated", 2*each+i, "")
		}
		g.Shell(script)
		keys, request := g.publicKeys(), len(g.record("--keyid", "@x"))
		if grown := ledgerSize() - before; len(keys) != 2*each+1 || grown > len(keys)*2*(request+1000) {
			t.Fatalf("%d keys make the ledger grow by %d bytes", len(keys), grown)
		}

		g.daemon.Stop(syscall.SIGKILL)
		g.supervise()
		if diff := cmp.Diff(keys, g.publicKeys()); diff != "" {
			t.Errorf("the keys came back different:\n%s", diff)
		}
		if n := strings.Count(g.Read("/run/pluto/state/ledger"), "@rotated"); n != 1 {
			t.Errorf("the ledger has %d keys for an identity that has one", n)
		}
	})
}

// The supervisor in a container can't see its clients' arguments, and so can't encode their requests for another build.
func TestAKeyThatCannotBeKeptIsNamed(t *testing.T) {
	withoutESP(t)
	t.Parallel()
	g := alone(t, lab.V4)
	g.superviseInContainer()
	g.Shell(keyCommand("@hidden", 1, ""))
	g.daemon.Stop(syscall.SIGKILL)
	g.supervise()
	g.Shell(keyCommand("@seen", 2, ""))
	g.Upgrade(lab.V5)
	g.Run("pluto-supervisor", "restart")
	wantText(t, g.Run("pluto-supervisor", "status"), "lacks 1 of the public keys")
	if keys := g.publicKeys(); len(keys) != 1 || !strings.HasPrefix(keys[0], "@seen") {
		t.Errorf("have %v", keys)
	}
	g.Run("pluto-supervisor", "restart")
	if shown := g.status(); hasProblem(shown, status.ProblemReplay) {
		t.Errorf("have %v", shown.Problems)
	}
}

func TestPlutosLimitOnDescriptorsIsNeitherHugeNorSmall(t *testing.T) {
	longOnly(t)
	const huge, addresses = "1073741816", 100
	lab.SetGuestSysctl(t, "fs/nr_open", huge)
	for _, v := range lab.Versions {
		t.Run(v.Name, func(t *testing.T) {
			g := alone(t, v)
			g.Shell(fmt.Sprintf("for i in $(seq %d); do echo addr add 198.18.0.$i/32 dev lo; done | ip -batch -", addresses))
			for limit, debugging := range map[string]string{"-n " + huge: "base", "-Sn 64": "none"} {
				g.setup("plutodebug=" + debugging)
				g.daemon = g.Start("sh", "-ec", "ulimit "+limit+"; exec pluto-supervisor run")
				g.await("ready")
				limits, err := os.ReadFile(fmt.Sprintf("/proc/%d/limits", g.pluto()))
				lab.Must(t, err)
				wantText(t, strings.Join(strings.Fields(string(limits)), " "), "Max open files 65536 ")
				if sockets := strings.Count(g.whack("--status"), "interface lo "); sockets < 2*addresses {
					t.Errorf("with ulimit %s, pluto has %d sockets on lo", limit, sockets)
				}
				g.daemon.Stop(syscall.SIGTERM)
			}
		})
	}
}
