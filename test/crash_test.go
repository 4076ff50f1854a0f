package test

import (
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// stockScript starts pluto as Libreswan's own unit and Submariner's script do.
const stockScript = `/usr/libexec/ipsec/addconn --config /etc/ipsec.conf --checkconfig
case "$(ipsec --version)" in *" 4."*) /usr/libexec/ipsec/_stackmanager start ;; esac
ipsec checknss
exec /usr/libexec/ipsec/pluto --config /etc/ipsec.conf --nofork --stderrlog`

// stockCrash kills a pluto that the stock script started, starts it again at once, and declares its cable again.
func stockCrash(t testing.TB, v lab.System, rate int) *lab.Flow {
	t.Helper()
	p, c := newPair(t, v), cable{}
	p.a.useStockUpdown()
	p.b.stock()
	c.add(p.b, p.a)
	p.a.stubModprobe()
	start := func() {
		p.a.daemon = p.a.StartContainer("sh", "-ec", stockScript)
		p.a.awaitLog(p.a.daemon, "listening for IKE messages")
		c.declare(p.a, p.b)
	}
	start()
	p.a.awaitLog(p.a.daemon, "established Child SA")
	flow := p.Flow(p.a.Client(0), p.b.Client(0), rate).Begin()
	p.a.daemon.Stop(syscall.SIGKILL)
	start()
	p.a.awaitLog(p.a.daemon, "established Child SA")
	return flow
}

// The main job, measured against the stock restart with the guest to itself. That the stock restart
// is dark and leaks also shows that the meters can fail.
func TestCrashCostsNoMoreThanARekey(t *testing.T) {
	const fine = 100 // datagrams a second
	for _, v := range lab.Versions {
		t.Run(v.Name, func(t *testing.T) {
			var stock lab.Loss
			t.Run("stock", func(t *testing.T) {
				stock = stockCrash(t, v, fine).Measure()
				if t.Log(stock); stock.Cleartext == 0 || stock.Dark == 0 {
					t.Fatalf("the meters did not catch the stock restart: %v", stock)
				}
			})
			for transport, natt := range map[string]bool{"esp": false, "nat-t": true} {
				t.Run(transport, func(t *testing.T) {
					// Nothing runs beside this scenario, so each round costs the whole guest's time.
					if natt != (v == lab.V4) {
						longOnly(t)
					}
					p := newPair(t, v)
					p.a.useStockUpdown()
					p.configure("start", p.subnets(1, encapsulation(natt))...).start()
					p.a.await("converged")
					p.connect(cable{natt: natt}).Pause(true)
					flows := []*lab.Flow{p.Flow(p.a.Client(0), p.b.Client(0), fine).Begin(), p.Flow(p.a.Client(1), p.b.Client(1), fine).Begin()}
					if encapsulated := len(p.a.Kernel().Matching("espinudp").SAs); natt != (encapsulated == 4) {
						t.Fatalf("%d SAs use NAT-T", encapsulated)
					}
					faults := []func(){
						func() { p.a.strike(syscall.SIGKILL) },
						func() { p.a.Run("pluto-supervisor", "restart") },
					}
					if !testing.Short() {
						faults = append(faults, func() { p.a.strike(syscall.SIGSEGV) })
					}
					for _, fault := range faults {
						before := p.a.settled()
						fault()
						p.a.handedOver(before)
						for _, flow := range flows {
							loss := flow.Measure()
							if t.Log(loss); loss.Cleartext > 0 || stock.Dark > 0 && loss.Dark > stock.Dark/10 || loss.Dark > darkLimit {
								t.Errorf("have %v; the stock restart had %v", loss, stock)
							}
							flow.Begin()
						}
					}
				})
			}
		})
	}
}

// eachTransport runs a scenario on both versions, with plain ESP and with NAT-T.
// The usual run has NAT-T on the version nattOn, and plain ESP on the other.
func eachTransport(t *testing.T, nattOn lab.System, scenario func(t *testing.T, v lab.System, natt bool)) {
	t.Helper()
	eachVersion(t, func(t *testing.T, v lab.System) {
		for transport, natt := range map[string]bool{"esp": false, "nat-t": true} {
			if *long || natt == (v == nattOn) {
				t.Run(transport, func(t *testing.T) { scenario(t, v, natt) })
			}
		}
	})
}

func encapsulation(natt bool) string { return map[bool]string{true: "encapsulation=yes"}[natt] }

func TestFourTunnelsWhoseReqidsShift(t *testing.T) {
	eachTransport(t, lab.V5, func(t *testing.T, v lab.System, natt bool) {
		p := newPair(t, v)
		p.configure("start", p.subnets(3, encapsulation(natt))...).start()
		p.a.await("converged")
		for i := range 3 {
			cable{subnet: i, natt: natt}.add(p.b, p.a)
			cable{subnet: i, natt: natt}.declare(p.a, p.b)
		}
		p.a.await("converged")
		first := cable{natt: natt}
		p.a.whack("--delete", "--name", first.name())
		first.declare(p.a, p.b)
		before := p.a.settled()
		p.survivesCrash(p.flow(0), p.flow(1), p.flow(2), p.flow(3))
		selector := "src " + p.a.Subnet(1).String()
		if cmp.Equal(before.Matching(selector).Matching("reqid").Policies, p.a.Kernel().Matching(selector).Matching("reqid").Policies) {
			t.Error("the reqids did not shift, so the scenario showed nothing")
		}
	})
}

func TestHostToHostAndDefaultRouteTunnels(t *testing.T) {
	longOnly(t)
	eachTransport(t, lab.V4, func(t *testing.T, v lab.System, natt bool) {
		p := newPair(t, v).configure("start", encapsulation(natt)).start()
		p.a.await("converged")
		ends := map[*gateway][]string{
			p.a: {"--host", p.a.Addr.String(), "--client", p.a.Subnet(0).String()},
			p.b: {"--host", p.b.Addr.String(), "--client", "0.0.0.0/0"},
		}
		for _, g := range []*gateway{p.b, p.a} {
			args := cable{natt: natt}.args(g, g)
			args = append(args[:slices.Index(args, "--name")], "--name", "everything")
			g.whack(slices.Concat(args, ends[p.a], []string{"--to"}, ends[p.b])...)
		}
		p.a.whack("--initiate", "--name", "everything")
		p.survivesCrash(p.Flow(p.a.At(p.a.Addr), p.b.At(p.b.Addr), rate), p.Flow(p.a.Client(0), p.b.Client(7), rate))
	})
}

// foreignSPIs is how the SPIs of plantForeign begin.
const foreignSPIs = "0x0000770"

// plantForeign adds SAs and policies that are not pluto's, but look as much like it as they can, and returns a check that they are unchanged.
// With -s in the ip command, that covers their limits and their time of creation too.
func plantForeign(p pair, ip string) (unchanged func(when string)) {
	p.t.Helper()
	const aead = "aead 'rfc4106(gcm(aes))' 0x1111111111111111111111111111111111111111 128"
	p.a.Shell(`ip xfrm state add src 192.0.2.1 dst 192.0.2.77 proto esp spi 0x7701 reqid 16389 mode tunnel ` + aead + `
		ip xfrm state add src 192.0.2.77 dst 192.0.2.1 proto esp spi 0x7702 reqid 16389 mode tunnel ` + aead + `
		ip xfrm policy add src 10.1.77.0/24 dst 10.77.0.0/16 dir out priority 77 tmpl src 192.0.2.1 dst 192.0.2.77 proto esp reqid 16389 mode tunnel
		ip xfrm policy add src 10.77.0.0/16 dst 10.1.77.0/24 dir in priority 77 tmpl src 192.0.2.77 dst 192.0.2.1 proto esp reqid 16389 mode tunnel
		ip xfrm policy add src 10.1.77.0/24 dst 10.78.0.0/16 dir out priority 77 action block`)
	read := func() string {
		return p.a.Shell(ip + ` xfrm state | grep 'spi ` + foreignSPIs + `' | sed 's/oseq 0x[0-9a-f]*//'; ` + ip + ` xfrm policy | grep 'priority 77 ' | sort`)
	}
	before := read()
	return func(when string) {
		p.t.Helper()
		if diff := cmp.Diff(before, read()); diff != "" {
			p.t.Errorf("%s, the foreign state has changed:\n%s", when, diff)
		}
	}
}

func TestForeignStateIsNeverTouched(t *testing.T) {
	eachTransport(t, lab.V4, func(t *testing.T, v lab.System, natt bool) {
		p := newPair(t, v)
		unchanged := plantForeign(p, "ip -s -o")
		foreign := p.a.Kernel()
		hold := p.a.Start("pluto-supervisor", "hold")
		p.configure("start", p.subnets(1, encapsulation(natt))...).start("--claim-timeout", "1s")
		unchanged("after the start")
		flow := p.connect(cable{natt: natt})
		if p.a.settled(); natt {
			p.a.awaitLog(hold, "udp4-4500") // or nothing would decapsulate between the two supervisors
		}
		p.a.crash()
		p.a.await("converged")
		unchanged("after a crash")
		p.a.daemon.Stop(syscall.SIGTERM)
		p.a.supervise()
		p.a.await("converged")
		unchanged("after a new supervisor")
		survived(t, flow)
		p.a.whack("--shutdown")
		unchanged("after the teardown")
		if diff := cmp.Diff(foreign, p.a.Kernel()); diff != "" {
			t.Errorf("the teardown left more than the foreign state:\n%s", diff)
		}
	})
}

// Each has the addresses of the connection's trap, and differs in one other part of its key.
func TestAnAdministratorsPoliciesBesideATrapAreNeverTouched(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		// Pluto's own come in these forms too, and each must still get its guard.
		config := p.section("c", p.subnets(0, "auto=ondemand")...)
		own := [][]string{{"leftprotoport=icmp/2048", "rightprotoport=icmp"}, {"leftprotoport=tcp", "rightprotoport=tcp/22"}, {"mark-in=5/0xf", "mark-out=7/0xff"}, {"ipsec-interface=3"}}
		for i, lines := range own {
			config += p.section(fmt.Sprint("own", i), p.subnets(1+i, append(lines, "auto=ondemand")...)...)
		}
		p.a.Write(configPath, config)
		p.a.supervise("--claim-timeout", "1s")
		for _, differs := range []string{"proto icmp dir out", "proto tcp dport 22 dir out", "dev eth0 dir out", "dir out mark 9", "dir out if_id 9"} {
			for i := range 2 {
				p.a.Shell(fmt.Sprintf("ip xfrm policy add src %v dst %v %s priority 100 action allow", p.a.Subnet(3*i), p.b.Subnet(3*i), differs))
			}
		}
		read := func() string { return p.a.Shell("ip -s -o xfrm policy | grep 'priority 100 ' | sort") }
		before := read()
		p.a.whack("--listen") // so that a poll follows
		if guards := p.a.settled().Matching(guardPriority).Policies; len(guards) != guardsEach*(1+len(own)) {
			t.Errorf("the guards are %q", guards)
		}
		p.a.crash()
		lab.Throughout(t, 6*time.Second, func() error {
			if diff := cmp.Diff(before, read()); diff != "" {
				return errors.New(diff)
			}
			return nil
		})
		p.a.whack("--shutdown")
		if diff := cmp.Diff(before, read()); diff != "" || len(p.a.Kernel().Policies) != 10 {
			t.Errorf("the teardown has changed them, or left more:\n%s", diff)
		}
	})
}

func TestAPlutoThatCannotStartStopsNoTraffic(t *testing.T) {
	eachTransport(t, lab.V4, func(t *testing.T, v lab.System, natt bool) {
		p := newPair(t, v)
		p.configure("start", p.subnets(1, encapsulation(natt))...).start()
		flows := []*lab.Flow{p.connect(cable{natt: natt}), p.flow(1)}
		before := p.a.settled()

		mend := p.a.keepPlutoFromStarting()
		wantFailure(t, p.a.Try("pluto-supervisor", "restart"), "not restarting", "FIFO")
		p.a.strike(syscall.SIGKILL)
		p.a.awaitStatus("pluto's error", func(s status.Status) bool { return s.State == status.Backoff && s.Pluto.Error != "" })
		wantText(t, p.a.Run("pluto-supervisor", "status"), "fifo.secrets", "bridged")
		wantFailure(t, p.a.tryWhack("--status"), "pluto can't start", "FIFO")
		wantFailure(t, p.a.tryWhack("--initiate", "--asynchronous", "--name", "c"), "pluto can't start")
		wantFailure(t, p.a.Try("pluto-supervisor", "probe", "ready"), "FIFO")
		p.a.Run("pluto-supervisor", "probe", "live")
		survived(t, flows...)

		mend()
		p.a.handedOver(before)
		survived(t, flows...)
	})
}

func TestKeysStayInTheKernel(t *testing.T) {
	eachTransport(t, lab.V5, func(t *testing.T, v lab.System, natt bool) {
		p := newPair(t, v)
		p.configure("start", p.subnets(1, encapsulation(natt))...).b.stock()
		// Every way to a key that a user might open by accident.
		p.a.daemon = p.a.Start("sh", "-c", "ulimit -c unlimited; NLDEBUG=1 exec pluto-supervisor run --log-level debug")
		p.a.await("ready")
		p.connect(cable{natt: natt})
		keys := p.a.settled().Keys()
		p.a.strike(syscall.SIGSEGV)
		keys = append(keys, p.a.settled().Keys()...)

		places := map[string]string{"log": p.a.daemon.Output(), "status": p.a.Run("pluto-supervisor", "status", "--json"), "metrics": p.a.metrics()}
		lab.Must(t, filepath.WalkDir(p.a.Path("/run/pluto"), func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.Type().IsRegular() {
				content, _ := os.ReadFile(path)
				places[path] = string(content)
			}
			return err
		}))
		// Some of the keys are of old SAs, which may have gone by now.
		kernel := p.a.Run("ip", "xfrm", "state")
		if len(keys) < 8 || len(places) < 6 || !slices.ContainsFunc(keys, func(key string) bool { return holdsKey(kernel, key) }) {
			t.Fatalf("the search can't find anything: %d keys, %d places", len(keys), len(places))
		}
		for place, content := range places {
			for _, key := range keys {
				if holdsKey(content, key) {
					t.Errorf("there is a key in %s", place)
				}
			}
		}
	})
}

// holdsKey looks for part of a key as bytes, in hex with or without spaces, and in base64 at any alignment.
func holdsKey(content, key string) bool {
	raw, _ := hex.DecodeString(key)
	forms := []string{string(raw[:12]), strings.Trim(fmt.Sprintf("%d", raw[:12]), "[]"), fmt.Sprintf("% x", raw[:12]), key[:24]}
	for offset := range 3 {
		forms = append(forms, base64.StdEncoding.EncodeToString(raw[offset:offset+12]))
	}
	return slices.ContainsFunc(forms, func(form string) bool { return strings.Contains(content, form) })
}

// Libreswan 4.10 crashes when it is told to unroute a connection that has a tunnel.
func TestAnUnrouteThatCrashesPlutoCostsNoTraffic(t *testing.T) {
	longOnly(t)
	onVersions(t, []lab.System{lab.V4}, func(t *testing.T, v lab.System) {
		p := newPair(t, v).start()
		flow := p.connect(cable{})
		before := p.a.settled()
		flow.Begin()
		t.Log(p.a.tryWhack("--name", cable{}.name(), "--unroute"))
		p.a.awaitStatus("a restart", func(s status.Status) bool { return s.Restarts > 0 })
		p.a.handedOver(before)
		survived(t, flow)
	})
}
