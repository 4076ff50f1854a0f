package test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios reload the config under traffic.

func (g *gateway) tryReload(flags ...string) (result status.Reload, code int) {
	g.t.Helper()
	r := g.Try("sh", "-c", "pluto-supervisor reload --json 2>/dev/null "+strings.Join(flags, " "))
	if err := json.Unmarshal([]byte(r.Output), &result); err != nil {
		g.t.Fatalf("%s: reload exits with %d and prints %q: %v", g.Name, r.Code, r.Output, err)
	}
	return result, r.Code
}

// An edit is the names that a reload is to list.
type edit struct{ Added, Changed, Removed []string }

func editOf(result status.Reload) edit {
	e := edit{Added: result.Added, Removed: result.Removed}
	for _, c := range result.Changed {
		e.Changed = append(e.Changed, c.Name)
	}
	return e
}

// reload must succeed, and do just that.
func (g *gateway) reload(want edit) status.Reload {
	g.t.Helper()
	result, code := g.tryReload()
	if diff := cmp.Diff(want, editOf(result), cmpopts.EquateEmpty()); diff != "" || code != 0 {
		g.t.Fatalf("%s: reload exits with %d and refuses %v; want (-) and have (+):\n%s", g.Name, code, result.Refused, diff)
	}
	return result
}

// apart is a section on the subnets number i with an IKE SA of its own, and no updown script.
func (p pair) apart(name string, i int, more ...string) string {
	own := p.subnets(i, fmt.Sprint("leftid=@a", i), fmt.Sprint("rightid=@b", i), "leftupdown=%disabled", "rightupdown=%disabled")
	return p.section(name, append(own, more...)...)
}

func started(config string) string { return strings.ReplaceAll(config, "auto=add", "auto=start") }

// childSAs is pluto's line on the SAs of a connection, less their counters.
func (g *gateway) childSAs(name string) (spis []string) {
	g.t.Helper()
	for line := range strings.Lines(g.whack("--showstates")) {
		for word := range strings.FieldsSeq(line) {
			if strings.Contains(line, `"`+name+`"`) && strings.HasPrefix(word, "esp.") {
				spis = append(spis, word)
			}
		}
	}
	return spis
}

func lostNothing(t testing.TB, flows ...*lab.Flow) {
	t.Helper()
	for _, flow := range flows {
		if loss := flow.Measure(); loss != (lab.Loss{}) {
			t.Errorf("the flow was touched: %v", loss)
		}
	}
}

func TestAReloadAddsChangesAndRemoves(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		// The first of each pair has the IKE SA, and the second a Child SA under it.
		owner, guest := p.apart("owner", 0), p.apart("guest", 1, "leftid=@a0", "rightid=@b0")
		host, sibling := p.apart("host", 2), p.apart("sibling", 3, "leftid=@a2", "rightid=@b2")
		changed, added := p.apart("changed", 4, "esp=aes_gcm256"), p.apart("added", 5)
		p.b.Write(configPath, owner+guest+host+sibling+p.apart("changed", 4, "esp=aes_gcm256,aes_gcm128")+added)
		p.a.Write(configPath, owner+guest+host+sibling+started(changed))
		p.start()
		for _, name := range []string{"owner", "guest", "host", "sibling"} {
			p.a.whack("--name", name, "--initiate")
		}
		untouched, carried := p.flow(0), []*lab.Flow{p.flow(3), p.flow(4)}
		before, ownersSAs, old := p.a.settled(), p.a.childSAs("owner"), slices.Concat(p.a.childSAs("changed"), p.a.childSAs("sibling"))

		p.a.Write(configPath, owner+sibling+started(p.apart("changed", 4, "esp=aes_gcm128")+added))
		p.a.reload(edit{Added: []string{"added"}, Changed: []string{"changed"}, Removed: []string{"guest", "host"}})
		for name, i := range map[string]int{"guest": 1, "host": 2} {
			p.a.Run("pluto-supervisor", "open", name)
			wantEmpty(t, p.a.Kernel().Matching(p.b.Subnet(i).String()))
		}
		p.a.awaitRest()
		p.flow(5)
		lostNothing(t, untouched)
		survived(t, carried...)
		if now := p.a.childSAs("owner"); len(now) != 2 || !slices.Equal(now, ownersSAs) {
			t.Errorf("the unchanged connection had %v, and has %v", ownersSAs, now)
		}
		if now := slices.Concat(p.a.childSAs("changed"), p.a.childSAs("sibling")); len(now) != 4 || slices.Contains(old, now[0]) {
			t.Errorf("had the SAs %v, and have %v", old, now)
		}
		lab.Eventually(t, func() error {
			if left := slices.Concat(p.b.childSAs("guest"), p.b.childSAs("host")); len(left) > 0 {
				return fmt.Errorf("the peer has not been told of the end of %v", left)
			}
			return nil
		})
		// Two tunnels of five have gone and one has come, each with two SAs, three policies and its guards.
		if now := p.a.Kernel(); len(now.SAs) != len(before.SAs)-2 || len(now.Policies) != len(before.Policies)-3-guardsEach {
			t.Errorf("had\n%v\nand have\n%v", before, now)
		}
		wantNoText(t, p.a.whack("--status"), "no-delete", "no_delete")
		wantNoText(t, p.a.daemon.Output(), "repairing")
		p.a.wantNoRestart()
	})
}

// dropsWithoutSA is the namespace's setting, which a reload changes for a moment.
func (g *gateway) dropsWithoutSA() bool {
	g.t.Helper()
	return strings.TrimSpace(g.Run("cat", "/proc/sys/net/core/xfrm_larval_drop")) == "1"
}

// The supervisor is frozen while pluto deletes the SAs, which draws out the moment that they are away.
func TestAChangedTunnelsOutboundPacketsWaitForTheirSA(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write("/etc/updown", blockingUpdown)
		p.b.Write(configPath, p.apart("c", 0))
		config := started(p.apart("c", 0, "leftupdown=/etc/updown"))
		p.a.Write(configPath, config)
		p.start()
		forwarded, own := p.flow(0), p.Flow(p.a.ownSocket(), p.b.Client(0), rate).Begin()
		p.a.settled()

		p.a.Write(configPath, config+"\tsalifetime=2h\n")
		p.a.Write("/run/block", "")
		reload := p.a.Start("pluto-supervisor", "reload")
		p.a.awaitFile("/run/blocked")
		p.a.daemon.Signal(syscall.SIGSTOP)
		p.a.Remove("/run/block")
		forwarded.AwaitDark()
		own.AwaitDark()
		p.a.daemon.Signal(syscall.SIGCONT)
		if r := reload.Wait(); r.Code != 0 {
			t.Fatalf("have %+v", r)
		}
		p.a.awaitRest()
		for _, flow := range []*lab.Flow{forwarded, own} {
			// The kernel drops a packet that it has routed to an SA already when pluto deletes that.
			if loss := flow.Measure(); loss.Out > 1 || loss.Cleartext > 0 {
				t.Errorf("have %v", loss)
			}
		}
		if !p.a.dropsWithoutSA() {
			t.Error("the kernel still queues packets that have no SA")
		}
		p.a.wantNoRestart()
	})
}

// The peer gets its edit only after ours is in force, so the bridges must carry the traffic for a while.
func TestWhatBothDefinitionsCoverGoesOn(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		const moved = "192.0.2.102"
		p.b.Run("ip", "addr", "add", moved+"/24", "dev", "eth0")
		whole := func(i int) []string {
			return []string{fmt.Sprintf("leftsubnet=%v/24", p.a.Subnet(i).Addr()), fmt.Sprintf("rightsubnet=%v/24", p.b.Subnet(i).Addr())}
		}
		list := func(i, j int) []string {
			return []string{"leftsubnet=", fmt.Sprintf("leftsubnets=%v,%v", p.a.Subnet(i), p.a.Subnet(j))}
		}
		before := p.apart("widened", 16) + p.apart("narrowed", 32, whole(32)...) + p.apart("listed", 48, list(49, 48)...) +
			p.apart("old-name", 0) + p.apart("moved", 1)
		after := p.apart("widened", 16, whole(16)...) + p.apart("narrowed", 32) + p.apart("listed", 48, list(48, 50)...) +
			p.apart("new-name", 0) + p.apart("moved", 1, "right="+moved)
		p.b.Write(configPath, before+p.apart("auto", 2))
		p.a.Write(configPath, started(before+p.apart("auto", 2)))
		p.b.supervise()
		p.a.supervise()
		p.a.await("converged")
		p.a.whack("--name", "narrowed", "--route") // its new trap outranks a bridge that stays where it was
		var flows []*lab.Flow
		for _, i := range []int{16, 32, 48, 0, 1, 2} {
			flows = append(flows, p.flow(i))
		}
		p.a.settled()

		want := edit{Added: []string{"new-name"}, Changed: []string{"auto", "listed", "moved", "narrowed", "widened"}, Removed: []string{"old-name"}}
		p.a.Write(configPath, started(after)+p.apart("auto", 2, "auto=ondemand"))
		p.a.reload(want)
		p.a.Run("pluto-supervisor", "open", "listed")
		p.a.Run("pluto-supervisor", "open", "narrowed")
		kernel := p.a.Kernel()
		wantEmpty(t, kernel.Matching(p.a.Subnet(49).String()))
		wantEmpty(t, kernel.Matching(fmt.Sprintf("%v/24", p.a.Subnet(32).Addr())))
		survived(t, flows...)

		want.Changed = want.Changed[1:]
		p.b.Write(configPath, after+p.apart("auto", 2))
		p.b.reload(want)
		p.a.awaitRest()
		p.b.awaitRest()
		survived(t, flows...)
		p.flow(17)
		p.Flow(p.a.Client(50), p.b.Client(48), rate).Begin()
		wantText(t, p.a.Kernel().String(), moved)
		p.a.wantNoRestart()
	})
}

// Pluto keeps the SAs that a restarted peer has forgotten. The order in which they are put back depends on timing, so this takes
// several tunnels. Their bridges have to last, since the peer hears no IKE after the edit.
func TestAChangedTunnelStaysOnItsNewestSAs(t *testing.T) {
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		names := []string{"c0", "c1", "c2", "c3"}
		config := func(more ...string) (text string) {
			for i, name := range names {
				text += p.apart(name, i, more...)
			}
			return text
		}
		p.b.Write(configPath, started(config()))
		p.a.Write(configPath, config())
		p.a.supervise()
		p.b.stock()
		var flows []*lab.Flow
		for i := range names {
			flows = append(flows, p.flow(i))
		}
		p.b.daemon.Stop(syscall.SIGKILL)
		p.b.stock()
		p.a.awaitKernel("two generations of SAs", func(k lab.Kernel) bool { return len(k.SAs) == 4*len(names) })
		for _, flow := range flows {
			flow.Begin()
		}
		p.a.settled()

		lift := p.b.dropIKE("")
		p.a.Write(configPath, config("salifetime=2h"))
		p.a.reload(edit{Changed: names})
		p.a.awaitLog(p.a.daemon, "retransmission")
		survived(t, flows...)
		lift()
		p.a.awaitRest()
		survived(t, flows...)
	})
}

func TestAChangedIdentityEndsTheOldSAs(t *testing.T) {
	longOnly(t)
	t.Parallel()
	for verb, v := range map[string]lab.System{"reload": lab.V4, "restart": lab.V5} {
		t.Run(verb, func(t *testing.T) {
			onVersion(t, v, func(t *testing.T, v lab.System) {
				p := newPair(t, v)
				p.configure("start", p.subnets(0)...).start("--claim-timeout", "8s")
				flow := p.flow(0)
				old := p.a.settled().SPIs()

				p.a.Write(configPath, p.section("c", p.subnets(0, "leftid=@another", "auto=start")...))
				p.a.Run("pluto-supervisor", verb)
				survived(t, flow)
				wantText(t, p.a.daemon.Output(), `the edited config is in force: added=[] changed=["c"]`)
				p.a.awaitKernel("none of the old SAs", func(k lab.Kernel) bool { return k.Matching(old[0]).Empty() && k.Matching(old[1]).Empty() })
				flow.AwaitDark()
				sealed(t, flow)
			})
		})
	}
}

// Pluto's updown script would remove the routes, so this takes a new pluto.
func TestAConnectionWithRoutesOfItsOwnIsChangedByARestart(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.useStockUpdown()
		source := p.a.Subnet(0).Addr().Next().Next()
		lines := p.subnets(0, fmt.Sprint("leftsourceip=", source))
		p.configure("start", lines...).start().a.await("converged")
		flow := p.Flow(p.a.At(source), p.b.Client(0), rate).Begin()
		before := p.a.settled()

		p.configure("start", append(lines, "salifetime=2h")...)
		wantText(t, p.a.reload(edit{Changed: []string{"c"}}).Restart, `the routes of connection "c"`)
		p.a.handedOver(before)
		survived(t, flow)
	})
}

func TestABadEditLosesNoTunnel(t *testing.T) {
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("start", p.subnets(0)...).start()
		good := p.a.Read(configPath)
		flow := p.flow(0)
		before := p.a.settled()
		for config, message := range map[string]string{
			good + "\tlefft=1\n":                   configPath + ":10",
			good + "\tesp=nonsense\n":              configPath + ":1: conn c: ",
			"":                                     configPath + " is empty",
			good[:len(good)-10]:                    "/etc/ipsec",
			strings.Replace(good, "/28", "/99", 1): "/99",
			strings.Replace(good, "=start", "=often", 1): "often",
		} {
			p.a.Write(configPath, config)
			wantFailure(t, p.a.Try("pluto-supervisor", "reload"), message)
			if !hasProblem(p.a.status(), status.ProblemConfig) {
				t.Errorf("no problem stands over %q", config)
			}
		}
		p.a.Write(configPath, good)
		p.a.reload(edit{})
		if status := p.a.status(); len(status.Problems) > 0 || !slices.Equal(p.a.Kernel().SPIs(), before.SPIs()) {
			t.Errorf("have the problems %v and the SAs %v; had %v", status.Problems, p.a.Kernel().SPIs(), before.SPIs())
		}
		lostNothing(t, flow)
	})
}

// The reload is held up in the updown script of the connection that it removes, when the other one is on its bridge.
func TestAReloadThatIsCutShortEndsInTheConfigsState(t *testing.T) {
	longOnly(t)
	t.Parallel()
	for victim, v := range map[string]lab.System{"pluto": lab.V5, "supervisor": lab.V4} {
		t.Run(victim, func(t *testing.T) {
			onVersion(t, v, func(t *testing.T, v lab.System) {
				p := newPair(t, v)
				p.a.Write("/etc/updown", blockingUpdown)
				p.b.Write(configPath, p.apart("changed", 0)+p.apart("new", 2))
				p.a.Write(configPath, started(p.apart("changed", 0))+p.apart("removed", 1, "leftupdown=/etc/updown", "auto=ondemand"))
				p.start()
				flow := p.flow(0)
				p.a.settled()

				p.a.Write(configPath, started(p.apart("changed", 0, "salifetime=2h")+p.apart("new", 2)))
				p.a.Write("/run/block", "")
				first := p.a.Start("pluto-supervisor", "reload")
				p.a.awaitFile("/run/blocked")
				if victim == "pluto" {
					second, client := p.a.Start("pluto-supervisor", "reload"), p.a.Start(whackPath, "--name", "new", "--route")
					lab.Must(t, syscall.Kill(p.a.status().Pluto.Pid, syscall.SIGKILL))
					p.a.Remove("/run/block")
					for _, waiter := range []*lab.Process{first, second, client} {
						if r := waiter.Wait(); r.Code != 0 {
							t.Errorf("have %+v", r)
						}
					}
					wantText(t, first.Output(), "1 added, 1 changed, 1 removed")
				} else {
					p.a.daemon.Stop(syscall.SIGKILL)
					p.a.Remove("/run/block")
					wantFailure(t, first.Wait())
					p.a.supervise()
				}
				p.a.awaitRest()
				p.flow(2)
				survived(t, flow)
				wantText(t, p.a.whack("--status"), "ipsec_life: 7200s")
				p.a.wantConnections(2)
				p.a.Run("pluto-supervisor", "open", "removed")
				wantEmpty(t, p.a.Kernel().Matching(p.b.Subnet(1).String()))
				if !p.a.dropsWithoutSA() {
					t.Error("the kernel still queues packets that have no SA")
				}
				p.a.reload(edit{})
			})
		})
	}
}
