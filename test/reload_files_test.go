package test

import (
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios are about what counts as an edit, and about who applies it when.

func (g *gateway) awaitPending(parts ...string) {
	g.t.Helper()
	g.awaitStatus(fmt.Sprintf("a pending config, with %q", parts), func(s status.Status) bool {
		message := fmt.Sprint(s.Problems)
		return hasProblem(s, status.ProblemConfig) && !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(message, part) })
	})
}

func (g *gateway) awaitNoProblem() {
	g.t.Helper()
	g.awaitStatus("no problem", func(s status.Status) bool { return len(s.Problems) == 0 })
}

func TestEditsReachTheConnectionsThatUseThem(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		shared := func(ikeLife, childLife string) {
			g.Write("/etc/ipsec.d/shared.conf", "conn %default\n\tikelifetime="+ikeLife+"\nconn base\n\tsalifetime="+childLife+"\n")
		}
		shared("3h", "1h")
		g.Write(configPath, p.apart("plain", 0, "leftprotoport=udp/6081")+p.apart("derived", 1, "also=base")+p.apart("own", 2, "ikelifetime=5h"))
		g.supervise()

		shared("3h", "2h")
		dryRun := g.Run("pluto-supervisor", "reload", "--dry-run")
		wantText(t, dryRun, "changed  derived\n", "salifetime: 1h -> 2h", "0 added, 1 changed, 0 removed, 2 left alone")
		wantNoText(t, g.whack("--status"), "ipsec_life: 7200s")
		g.reload(edit{Changed: []string{"derived"}})
		shared("4h", "2h")
		g.reload(edit{Changed: []string{"derived", "plain"}})
		wantText(t, g.whack("--status"), `"derived":   ike_life: 14400s; ipsec_life: 7200s`, `"own":   ike_life: 18000s`)

		// The same connections, in another order and other files, with other blanks and comments, and with no end to the last line.
		lines := strings.Split(strings.TrimSpace(p.apart("plain", 0, "leftprotoport=udp/6081")), "\n")
		slices.Reverse(lines[1:])
		g.Write("/etc/ipsec.d/z.conf", "# moved\n"+p.apart("own", 2, "ikelifetime=5h")+"\n\n"+strings.ReplaceAll(strings.Join(lines, " # why\n"), "=", " = "))
		g.Write(configPath, strings.ReplaceAll(p.apart("derived", 1, "salifetime=2h", `leftid="@a1"`), "\t", "    "))
		if result := g.reload(edit{}); result.Unchanged != 3 {
			t.Errorf("have %+v", result)
		}
		g.wantNoRestart()
	})
}

func TestAReloadLeavesWhatClientsDid(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		config := func(more string) {
			g.Write(configPath, p.apart("deleted", 0)+p.apart("unrouted", 1, "auto=ondemand")+p.apart("back", 2, more)+
				p.apart("by-name", 3, "auto=", more)+p.apart("replaced", 4, more)+p.apart("route", 5, "left=%defaultroute", "auto=ondemand"))
		}
		g.Run("ip", "route", "add", "default", "via", p.b.Addr.String())
		config("salifetime=1h")
		g.supervise("--no-repair")
		for _, name := range []string{"deleted", "back", "replaced"} {
			g.whack("--name", name, "--delete")
		}
		g.whack("--name", "unrouted", "--unroute")
		g.ipsec("add", "by-name")
		g.whack("--name", "by-name", "--route")
		p.addByWhack("replaced", g.Addr.String(), 9)
		p.addByWhack("whacks", g.Addr.String(), 10)
		g.Run("ip", "route", "del", "default")

		config("salifetime=2h")
		g.Write(secretsPath, ": PSK \"another key, which is just as long\"\n")
		rereads := strings.Count(g.daemon.Output(), "loading secrets from")
		g.reload(edit{Added: []string{"back"}, Changed: []string{"by-name"}})
		for _, then := range []func(){func() {}, func() { g.Run("ip", "route", "add", "default", "via", p.b.Addr.String()); g.crash() }} {
			then()
			for name, state := range map[string]status.ConnectionState{
				"deleted": "", "unrouted": status.Loaded, "back": status.Loaded, "by-name": status.Routed, "whacks": status.Loaded, "route": status.Routed,
			} {
				g.awaitState(name, state)
			}
			wantText(t, g.loaded()["replaced"], g.Subnet(9).String())
			wantText(t, g.whack("--status"), `"by-name":   ike_life: 28800s; ipsec_life: 7200s`)
			if strings.Count(g.daemon.Output(), "loading secrets from") == rereads {
				t.Error("pluto has not read its secrets again")
			}
		}
		g.reload(edit{})
	})
}

func TestARestartAndAReloadAgree(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		outcome := func(verb string) []string {
			p := newPair(t, v)
			g := p.a
			pass := []string{"type=passthrough", "authby=never", "leftid=", "rightid=", "auto=ondemand"}
			g.Write(configPath, p.apart("same", 0, "auto=ondemand")+p.apart("removed", 1, "auto=ondemand")+p.apart("old-name", 2, "auto=ondemand")+
				p.apart("unrouted", 3, "auto=ondemand")+p.apart("split", 4, "auto=ondemand")+p.apart("pass", 6, pass...))
			g.supervise()
			g.settled()
			flow := p.outbound(2)

			g.Write(configPath, p.apart("same", 0, "auto=ondemand")+p.apart("new-name", 2, "auto=ondemand")+p.apart("unrouted", 3)+p.apart("pass", 7, pass...)+
				p.apart("split", 4, "auto=ondemand", "leftsubnet=", fmt.Sprintf("leftsubnets=%v,%v", g.Subnet(5), g.Subnet(4)))+p.apart("added", 8, "auto=ondemand"))
			g.Run("pluto-supervisor", verb)
			g.awaitLog(g.daemon, `added=["added", "new-name"] changed=["pass", "split", "unrouted"] removed=["old-name", "removed"] unchanged=1`)
			g.awaitTrap("added", p.b.Subnet(8))
			sealed(t, flow)
			g.await("converged")
			var state []string
			for _, policy := range g.Kernel().Policies {
				selector, _, _ := strings.Cut(policy, " tmpl")
				state = append(state, selector)
			}
			slices.Sort(state)
			return append(state, slices.Sorted(maps.Keys(g.loaded()))...)
		}
		if diff := cmp.Diff(outcome("restart"), outcome("reload")); diff != "" {
			t.Errorf("after a restart (-) and a reload (+):\n%s", diff)
		}
	})
}

// Each subnet of a list is a connection of its own, which goes while its section stays. Its passthrough must go with it.
func TestASubnetThatLeavesItsListLosesItsPolicies(t *testing.T) {
	withoutESP(t)
	replace := func(g *gateway) {
		for _, name := range []string{"pass", "private"} {
			g.ipsec("replace", name)
			g.ipsec("route", name)
		}
	}
	// What a reload takes out stays closed, by one guard. What a client takes out is open, as on bare pluto.
	for _, way := range []struct {
		name   string
		apply  func(g *gateway)
		guards int
	}{
		{"reload", func(g *gateway) { g.Run("pluto-supervisor", "reload") }, 1},
		{"restart", func(g *gateway) { g.Run("pluto-supervisor", "restart") }, 1},
		{"client", replace, 0},
		{"client and crash", func(g *gateway) { replace(g); g.crash() }, 0},
	} {
		t.Run(way.name, func(t *testing.T) {
			eachVersion(t, func(t *testing.T, v lab.System) {
				p := newPair(t, v)
				g := p.a
				subnets := func(numbers ...int) string {
					var list []string
					for _, i := range numbers {
						list = append(list, p.b.Subnet(i).String())
					}
					return "rightsubnets=" + strings.Join(list, ",")
				}
				write := func(passed, protected string) {
					g.Write(configPath, p.apart("private", 0, "auto=ondemand", "rightsubnet=", protected)+
						p.apart("pass", 0, "auto=ondemand", "type=passthrough", "authby=never", "leftid=", "rightid=", "rightsubnet=", passed))
				}
				policiesFor := func(k lab.Kernel, subnet int) lab.Kernel { return k.Matching(p.b.Subnet(subnet).String()) }
				outbound := func(k lab.Kernel, subnet int) int { return len(policiesFor(k, subnet).Matching("dir out").Policies) }
				write(subnets(0, 1, 2), subnets(3, 4, 5))
				g.supervise()
				if k := g.settled(); outbound(k, 2) != 1 || outbound(k, 5) != 2 {
					t.Fatalf("the passthrough, the trap or its guard is missing from the start: %v", k)
				}

				write(subnets(0, 1), subnets(3, 4))
				way.apply(g)
				g.awaitKernel("no policy of pluto's for the subnets that have left", func(k lab.Kernel) bool {
					return policiesFor(k, 2).Empty() && outbound(k, 5) == way.guards && outbound(k, 1) == 1 && outbound(k, 4) == 2
				})
				g.await("converged")
			})
		})
	}
}

func TestAnEditOfTheSetupRestartsPluto(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.setup("uniqueids=yes")
		g.Write(configPath, p.apart("c", 0, "auto=ondemand")+p.apart("deleted", 1))
		g.supervise()
		g.whack("--name", "deleted", "--delete")

		g.setup("uniqueids=no")
		g.Write(configPath, p.apart("c", 0, "auto=ondemand", "esp=nonsense")+p.apart("deleted", 1))
		wantFailure(t, g.Try("pluto-supervisor", "reload"), "Nothing is applied", "conn c: ")
		g.wantNoRestart()

		g.Write(configPath, p.apart("c", 0, "auto=ondemand")+p.apart("deleted", 1))
		result := g.reload(edit{})
		if want := []status.Difference{{Key: "uniqueids", Old: "yes", New: "no"}}; !slices.Equal(result.Setup, want) || g.status().Restarts != 1 {
			t.Errorf("have %+v after %d restarts", result, g.status().Restarts)
		}
		wantText(t, g.whack("--status"), "uniqueids=no")
		g.awaitState("c", status.Routed)
		g.wantConnections(1)
	})
}

func TestASectionThatPlutoRejectsKeepsAllOfTheEditOut(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.Write(configPath, p.apart("c", 0, "auto=ondemand"))
		g.supervise()
		g.Write(configPath, p.apart("good", 1, "auto=ondemand", "right=peer.invalid")+p.apart("c", 2, "auto=ondemand", "esp=nonsense")+p.apart("endless", 3, "right="))
		result, code := g.tryReload()
		if code != 1 || len(result.Refused) != 2 || result.Applied || len(result.Added)+len(result.Changed) > 0 {
			t.Fatalf("have exit code %d and %+v", code, result)
		}
		wantText(t, fmt.Sprint(result.Refused), configPath+":12: conn c: ", "nonsense", "conn endless: ")
		g.awaitTrap("c", p.b.Subnet(0))
		g.wantConnections(1)
		g.awaitPending("nonsense")
		if code, body := g.request("", http.MethodPost, "/reload"); code != http.StatusConflict {
			t.Errorf("have %d: %s", code, body)
		}
		if code, _ := g.request("", http.MethodPost, "/reload?dryrun"); code != http.StatusBadRequest {
			t.Errorf("a mistyped dry run gets %d", code)
		}
	})
}

func TestAnEditIsPendingUntilSomebodyAppliesIt(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		g.Write(configPath, p.apart("kept", 0)+p.apart("old", 1))
		g.supervise()

		// As Open vSwitch's monitor does it.
		g.Write(configPath, p.apart("kept", 0, "leftprotoport=udp/6081")+p.apart("new", 1))
		g.awaitPending("added: new; changed: kept; removed: old")
		g.daemon.Signal(syscall.SIGHUP)
		g.ipsec("delete", "old")
		g.ipsec("add", "new")
		g.awaitPending("(changed: kept)")
		g.ipsec("add", "kept")
		g.awaitNoProblem()
		g.reload(edit{})

		mend := g.breakConfig()
		g.awaitPending("nonsense")
		mend()
		g.awaitNoProblem()

		g.Write(configPath, p.apart("new", 1))
		g.awaitPending("removed: kept")
		g.Run("pluto-supervisor", "restart")
		if status := g.status(); len(status.Problems) > 0 || status.Restarts != 1 {
			t.Errorf("have %+v", status)
		}
	})
}

func TestAWatchedConfigIsReloadedOnceItIsWhole(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		// As the kubelet updates a volume.
		swap := func(version, config string) {
			g.Write("/etc/volume/"+version+"/lab.conf", config)
			g.Shell("cd /etc/volume; ln -s " + version + " ..new; mv -T ..new ..data")
		}
		one, two := p.apart("one", 0, "auto=ondemand"), p.apart("two", 1, "auto=ondemand")
		swap("1", one)
		g.Shell("ln -s /etc/volume/..data/lab.conf " + configPath)
		g.supervise("--watch-config")
		swap("2", one+two)
		g.awaitState("two", status.Routed)

		swap("3", one+two+"\tlefft=1\n")
		g.awaitPending("lefft")
		keepsBoth := func() error {
			if len(g.status().Connections) != 2 {
				return errors.New("a connection has gone")
			}
			return nil
		}
		swap("4", "")
		g.awaitPending("is empty")
		g.Write("/run/one", one)
		writer := g.Start("sh", "-c", "exec >/etc/volume/4/lab.conf; cat /run/one; exec sleep 600")
		lab.Throughout(t, 3*time.Second, keepsBoth)
		writer.Stop(syscall.SIGKILL)
		lab.Throughout(t, 3*time.Second, keepsBoth)
		swap("5", one+two)
		g.awaitNoProblem()
		wantNoText(t, g.daemon.Output(), `removed=["`)

		swap("6", two)
		g.awaitState("one", "")
		g.awaitNoProblem()
		g.wantNoRestart()
	})
}

func TestOnTheBasicTierAReloadIsARestart(t *testing.T) {
	withoutESP(t)
	onBasicTier(t, func(t *testing.T, p pair, flags []string) {
		g := p.configure("route", p.subnets(0)...).a
		g.supervise(flags...)
		p.configure("route", p.subnets(1)...)
		wantText(t, g.Run("pluto-supervisor", "reload"), "Pluto was restarted")
		g.awaitKernel("the new trap", func(k lab.Kernel) bool { return !k.Matching(p.b.Subnet(1).String()).Empty() })
	})
}

func TestMistakesThatLibreswanPassesOver(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		g := p.a
		good := p.apart("c", 0, "auto=ondemand")
		g.Write(configPath, good)
		g.supervise()
		before := g.settled()
		for config, messages := range map[string][]string{
			p.apart("renamed", 0, "auto=ondemand", "esp=nonsense"): {"nonsense", "conn renamed: "},
			good + p.apart("c", 1, "auto=ondemand"):                {configPath + ":12: conn c: it is defined at " + configPath + ":1 already"},
		} {
			g.Write(configPath, config)
			wantFailure(t, g.Try("pluto-supervisor", "reload"), messages...)
			g.awaitPending(messages...)
			if diff := cmp.Diff(before.Policies, g.Kernel().Policies); diff != "" {
				t.Errorf("%q has changed the policies:\n%s", config, diff)
			}
		}

		// From 5.4 on, Libreswan can read such a section.
		g.Write(configPath, strings.ReplaceAll(good, "\n", "\r\n"))
		if result := g.Try("pluto-supervisor", "reload"); result.Code == 0 {
			wantText(t, result.Output, "0 added, 0 changed, 0 removed")
		} else {
			wantText(t, result.Output, configPath+" has Windows line ends")
			wantFailure(t, g.Try("pluto-supervisor", "restart"), configPath+" has Windows line ends")
		}
		g.Write(configPath, "\ufeff"+good)
		for _, verb := range []string{"reload", "restart"} {
			wantFailure(t, g.Try("pluto-supervisor", verb), configPath+" begins with a byte order mark")
		}
		g.Write(configPath, good)
		g.Run("mkdir", "/etc/ipsec.d/directory.conf")
		if result := g.Try("pluto-supervisor", "reload"); result.Code != 0 { // some versions pass over it
			wantText(t, result.Output, "/etc/ipsec.d/directory.conf is a directory")
		}
		g.Run("rmdir", "/etc/ipsec.d/directory.conf")

		g.Write(configPath, good+p.apart("added", 1, "auto=ondemand"))
		g.Write("/etc/ipsec.d/more.secrets", "@x @y : PSK \"never closed\n")
		result := g.Try("pluto-supervisor", "reload")
		wantFailure(t, result, "1 added", "/etc/ipsec.d/more.secrets:")
		wantNoText(t, result.Output, "never closed")
		if have := g.Kernel().Matching(p.b.Subnet(1).String()).Policies; len(have) != 1+guardsEach || hasProblem(g.status(), status.ProblemConfig) {
			t.Errorf("want a trap, its guards and no problem; have %q and %v", have, g.status().Problems)
		}
	})
}
