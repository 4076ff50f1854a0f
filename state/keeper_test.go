package state

import (
	"net/netip"
	"os"
	"reflect"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/kernel"
	"pluto-supervisor/state/natt"
)

type fataler interface {
	Helper()
	Fatalf(format string, args ...any)
}

func must(t fataler, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Whatever reqids the plutos deal, and wherever they or the supervisor are killed: after every single change
// to the kernel, each tunnel sends on its own SAs and lets its answers in, and foreign state is as it was.
func TestTrafficSurvivesAnyHistory(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &model{}
		foreign := conn{number: 99, priority: 7}
		m.establish(&foreign, 77, 9900)
		m.SAs[0].Reqid = 16389
		m.SAs[0].Dst = there.Next()
		pristine, _ := m.Dump()

		conns := make([]conn, rapid.IntRange(1, 4).Draw(t, "connections"))
		owner, spi := map[uint32]int{}, uint32(100)
		var up []conn
		establish := func(i int, reqid uint32) {
			spi += 2
			m.establish(&conns[i], reqid, spi)
			m.SA(conns[i].in).Packets++
			owner[spi], up = i, append(up, conns[i])
		}
		for i := range conns {
			conns[i] = conn{number: i, priority: rapid.Uint32Range(0, 3).Draw(t, "priority")}
			establish(i, 16389+4*uint32(i))
		}
		check := func() {
			for i, c := range conns {
				if out := m.Send(c.selector()); out <= cleartext || owner[out] != i || !m.Accepts(c.selector(), c.in) {
					t.Fatalf("connection %d sends on %d, and accepts: %v\n%v", i, out, m.Accepts(c.selector(), c.in), m.Policies)
				}
			}
		}
		m.After = check
		k := newKeeper(m, "")
		_, err := poll(k, conns, up)
		must(t, err)

		for range rapid.IntRange(1, 4).Draw(t, "crashes") {
			if rapid.Bool().Draw(t, "the supervisor is killed too") {
				m.refuseAfter(rapid.IntRange(0, 20).Draw(t, "changes before that"))
				_, _ = k.Bridge()
				k, m.Before = newKeeper(m, ""), nil
			}
			_, err := k.Bridge()
			must(t, err)
			up = nil
			for turn, i := range rapid.Permutation(slices.Collect(func(yield func(int) bool) {
				for i := range conns {
					yield(i)
				}
			})).Draw(t, "order") {
				steps := rapid.IntRange(0, 4).Draw(t, "steps")
				if steps > 0 {
					m.route(conns[i])
				}
				if steps > 1 {
					establish(i, 16389+4*uint32(turn))
				}
				if check(); steps > 2 {
					_, _, err = k.Retire()
					must(t, err)
				}
				if steps > 3 {
					_, err = poll(k, conns, up)
					must(t, err)
				}
			}
		}
		m.After = nil
		_, err = k.Teardown(Open)
		must(t, err)
		if left, _ := m.Dump(); !reflect.DeepEqual(left, pristine) {
			t.Fatalf("after the teardown there is\n%v\nwant\n%v", left, pristine)
		}
	})
}

// crashed is one tunnel whose pluto has just died.
func crashed(t *testing.T, dir string, before func(*model)) (*model, *Keeper, conn) {
	t.Helper()
	m, c := &model{}, conn{priority: 100}
	m.establish(&c, 16389, 100)
	k := newKeeper(m, dir)
	_, err := poll(k, []conn{c}, []conn{c})
	must(t, err)
	if before != nil {
		before(m)
	}
	_, err = k.Bridge()
	must(t, err)
	return m, k, c
}

func tend(t *testing.T, k *Keeper, after time.Duration) []bridge.Peering {
	t.Helper()
	time.Sleep(after)
	retry, _, err := k.Retire()
	must(t, err)
	return retry
}

func TestPacketsDecideTheHandover(t *testing.T) {
	const old, fresh = 100, 200
	for name, tt := range map[string]struct {
		initiated   bool
		installing  string
		receivingOn uint32
		wait        time.Duration
		sendsOn     uint32
		retries     int
	}{
		"our initiate has completed":    {initiated: true, receivingOn: old + 1, sendsOn: fresh},
		"ours is at its updown script":  {installing: "a", sendsOn: fresh},
		"another's is at its script":    {installing: "b", sendsOn: old},
		"the new SA has received":       {receivingOn: fresh + 1, sendsOn: fresh},
		"no sign yet":                   {wait: time.Second, sendsOn: old},
		"all is quiet for long":         {wait: 3 * time.Second, sendsOn: fresh},
		"the peer stays on the old one": {receivingOn: old + 1, wait: 6 * time.Second, sendsOn: old, retries: 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m, k, c := crashed(t, "", nil)
				m.establish(&c, 16393, fresh)
				k.NoteEstablished(whack.Established{Name: c.name(), Initiator: tt.initiated, Out: c.out, In: c.in})
				k.NoteInstalling(tt.installing)
				tend(t, k, 0)
				m.SA(tt.receivingOn).Packets++
				if retry := tend(t, k, tt.wait); m.Send(c.selector()) != tt.sendsOn || len(retry) != tt.retries {
					t.Errorf("sends on %d, with %d retries", m.Send(c.selector()), len(retry))
				}
			})
		})
	}
}

func TestAPeerThatNeverMovesIsAskedLessAndLess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, k, c := crashed(t, "", nil)
		old := c.in
		m.establish(&c, 16393, 200)
		retries := 0
		for range 3600 {
			m.SA(old).Packets++
			retries += len(tend(t, k, time.Second))
		}
		if retries != 11 {
			t.Errorf("%d retries in an hour", retries)
		}
	})
}

func TestBridgeFollowsThePeerAfterARekey(t *testing.T) {
	for name, tt := range map[string]struct{ receivingOn, sendsOn uint32 }{
		"the peer has the new SAs": {201, 200}, "the peer never got them": {101, 100}, "no traffic": {0, 200},
	} {
		m, _, c := crashed(t, "", func(m *model) {
			m.establish(&conn{priority: 100}, 16389, 200)
			m.SA(tt.receivingOn).Packets++
		})
		if have := m.Send(c.selector()); have != tt.sendsOn {
			t.Errorf("%s: sends on %d", name, have)
		}
	}
}

func TestBridgeNeverOvertakesItsNeighbour(t *testing.T) {
	m, _, c := crashed(t, "", func(m *model) {
		pass := m.Policies[1]
		pass.Priority, pass.Templates, pass.Proto = 99, nil, 6
		// Last, so that it would lose a tie.
		defer func() {
			m.After = func() {
				m.Policies = append(slices.DeleteFunc(m.Policies, func(p xfrm.Policy) bool { return p.Proto == 6 }), pass)
			}
		}()
		m.Place(pass)
	})
	m.route(c)
	tcp, udp := c.selector(), c.selector()
	tcp.Proto, udp.Proto = 6, 17
	if m.Send(tcp) != cleartext || m.Send(udp) != c.out {
		t.Errorf("TCP goes to %d and UDP to %d", m.Send(tcp), m.Send(udp))
	}
}

func TestKeptSAsExpireAfterTheirBridge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, k, c := crashed(t, "", func(*model) { time.Sleep(time.Minute) })
		time.Sleep(10 * time.Minute)
		_, err := k.Bridge()
		must(t, err)
		if sa, bridge := m.SA(c.out).Lifetime.HardAdd, m.Lookup(xfrm.Out, c.selector()).Lifetime.HardAdd; sa != 3660 || bridge != 3598 {
			t.Errorf("the SA's limit is %d s from its creation, and the bridge's %d s from the first crash", sa, bridge)
		}
	})
}

func TestTheClaimTimeoutBeginsAgainWithEachPluto(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, k, c := crashed(t, "", nil)
		carriesAfter := func(pause time.Duration) bool {
			time.Sleep(pause)
			withoutConnections := func(bool) (*whack.Loaded, []whack.State, error) { return whack.NewLoaded(nil), nil, nil }
			_, err := k.Poll(withoutConnections, func(string) bridge.Intent { return bridge.Intent{} })
			must(t, err)
			return m.Send(c.selector()) == c.out
		}
		if !carriesAfter(0) || !carriesAfter(50*time.Second) {
			t.Fatal("the tunnel has gone before the first pluto's timeout")
		}
		_, err := k.Bridge()
		must(t, err)
		if !carriesAfter(10*time.Minute) || !carriesAfter(50*time.Second) {
			t.Fatal("the tunnel has gone before its client had the time to declare it to the second pluto")
		}
		if carriesAfter(10 * time.Second) {
			t.Error("the tunnel outlasts the timeout")
		}
	})
}

// occupiedKernel is one whose turn another process has.
type occupiedKernel struct{ *model }

func (occupiedKernel) TakeTurn() (done func(), taken bool) { return func() {}, false }

func TestTheHoldLimitsNothingWhileASupervisorMayBeBridging(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, c, hold := &model{}, conn{priority: 100}, &natt.Hold{}
		m.establish(&c, 16389, 100)
		_, err := poll(newKeeper(m, ""), []conn{c}, []conn{c})
		must(t, err)
		for _, round := range []struct {
			pause time.Duration
			want  int
		}{{0, 0}, {9 * time.Minute, 0}, {time.Minute, 2}} {
			time.Sleep(round.pause)
			limited, err := hold.Watch(occupiedKernel{m}, time.Hour, func() bool { return true })
			must(t, err)
			if limited != round.want {
				t.Errorf("after another %v, %d SAs were limited; want %d", round.pause, limited, round.want)
			}
		}
	})
}

func TestOnlyAPolicyThatIsReallyGoneFences(t *testing.T) {
	m, c := &model{}, conn{priority: 100}
	m.establish(&c, 16389, 100)
	k, key := newKeeper(m, ""), xfrm.Key{Selector: c.selector(), Dir: xfrm.Out}
	for _, step := range []struct {
		fault  func()
		fenced int
	}{
		{func() {}, 0},
		{func() { m.Skip = key }, 0},
		{func() { _ = m.DeletePolicy(key) }, 1},
	} {
		step.fault()
		if found, _ := poll(k, []conn{c}, []conn{c}); len(found.Fenced) != step.fenced || (m.Send(c.selector()) == cleartext) != (step.fenced > 0) {
			t.Fatalf("fenced: %v, with the policies %v", found.Fenced, m.Policies)
		}
	}
}

// Pluto adds a tunnel's SAs one by one and then its policies, and can die after any of them.
func TestAnSAWithoutItsPolicyDiesWithPluto(t *testing.T) {
	m := &model{}
	add := func(spi, reqid uint32, dst netip.Addr) {
		m.SAs = append(m.SAs, xfrm.SA{SAID: xfrm.SAID{Dst: dst, SPI: spi, Proto: 50}, Src: here, Reqid: reqid, Mode: 1, Lifetime: xfrm.Unlimited})
	}
	const older, half, elsewhere, otherReqid, inUse = 200, 201, 202, 203, 204
	add(older, 16393, there)
	k := newKeeper(m, "")
	_, err := poll(k, []conn{{}}, nil)
	must(t, err)
	add(half, 16389, there)
	add(elsewhere, 16389, there.Next())
	add(otherReqid, 7, there)
	m.establish(&conn{number: 9}, 16397, inUse)
	_, err = k.Bridge()
	must(t, err)
	for _, spi := range []uint32{older, half, elsewhere, otherReqid, inUse} {
		if gone := m.SA(spi).SPI == 0; gone != (spi == half) {
			t.Errorf("SA %d: gone is %v", spi, gone)
		}
	}
}

// Pluto replaces a connection's policies one by one, and a dump can fall between any two.
func TestWhatPlutoPutsAfterTheDumpStays(t *testing.T) {
	for name, remove := range map[string]func(*model, *Keeper, conn) error{
		"the rest of a replaced tunnel": func(m *model, k *Keeper, c conn) error {
			m.route(c)
			time.Sleep(2 * bridge.IdleAfter)
			_, _, err := k.Retire()
			return err
		},
		"a released tunnel": func(m *model, k *Keeper, c conn) error {
			m.Overtake() // since a release goes by the last dump
			m.Overtake = nil
			return k.Release([]string{c.name()}, false)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m, k, c := crashed(t, "", nil)
				m.SAs = nil
				tend(t, k, 0)
				m.Overtake = func() { m.establish(&c, 16393, 200) }
				must(t, remove(m, k, c))
				if m.Send(c.selector()) != c.out || !m.Accepts(c.selector(), c.in) {
					t.Errorf("the new tunnel is left with %v", m.Policies)
				}
			})
		})
	}
}

// An administrator's policy may have all that the connection's has but one part of its key, and may even use pluto's SAs.
func TestPoliciesBesidePlutosAreNeverTouched(t *testing.T) {
	variants := map[string]func(*xfrm.Policy){
		"protocol": func(p *xfrm.Policy) { p.Proto = 1 }, "device": func(p *xfrm.Policy) { p.Ifindex = 2 },
		"mark": func(p *xfrm.Policy) { p.Mark = xfrm.Mark{Value: 1, Mask: 1} }, "if_id": func(p *xfrm.Policy) { p.IfID = 9 },
		"port": func(p *xfrm.Policy) { p.Proto, p.DstPort, p.DstPortMask = 6, 22, 0xffff },
	}
	for name, vary := range variants {
		for _, usesSAs := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				m, c := &model{}, conn{priority: 100}
				m.establish(&c, 16389, 100)
				foreign := m.Policies[1]
				if vary(&foreign); !usesSAs {
					foreign.Templates = nil
				}
				foreign.Priority = 7
				m.Place(foreign)
				foreign = m.Policies[3]
				m.After = func() {
					sameKey := func(p xfrm.Policy) bool { return kernel.WithUser(p.Key, 0) != foreign.Key }
					if have := slices.DeleteFunc(slices.Clone(m.Policies), sameKey); !reflect.DeepEqual(have, []xfrm.Policy{foreign}) {
						t.Fatalf("another %s, using the SAs: %v; have %v", name, usesSAs, have)
					}
				}
				k := newKeeper(m, "")
				_, err := poll(k, []conn{c}, []conn{c})
				must(t, err)
				_, err = k.Bridge()
				must(t, err)
				for range 2 {
					_, err = poll(k, []conn{c}, nil)
					must(t, err)
					time.Sleep(time.Hour)
				}
				_, err = k.Teardown(Open)
				must(t, err)
				if len(m.Policies) != 1 || len(m.SAs) != 0 {
					t.Errorf("another %s: the teardown leaves %v", name, m.Policies)
				}
			})
		}
	}
}

func TestAnInboundPolicyOppositeATrapIsNeverTouched(t *testing.T) {
	m, c := &model{}, conn{priority: 100}
	foreign := c.policy(xfrm.In, xfrm.Template{Src: there, Dst: here, Proto: 50, Reqid: 7, Mode: 1})
	m.Place(foreign)
	foreign = m.Policies[0] // with its time
	m.route(c)
	k := newKeeper(m, "")
	_, err := poll(k, []conn{c}, nil)
	must(t, err)
	_, err = k.Bridge()
	must(t, err)
	_, err = k.Teardown(Open)
	must(t, err)
	if !reflect.DeepEqual(m.Policies, []xfrm.Policy{foreign}) {
		t.Errorf("have %v", m.Policies)
	}
}

func TestNothingIsAdoptedBesideAnotherDaemon(t *testing.T) {
	m, _, _ := crashed(t, "", nil)
	m.establish(&conn{number: 1, priority: 100}, 16389, 300)
	before, _ := m.Dump()
	k := newKeeper(m, "")
	k.config.OtherIKE = func() bool { return true }
	_, err := k.Bridge()
	must(t, err)
	_, err = k.Teardown(Open)
	must(t, err)
	if after, _ := m.Dump(); !reflect.DeepEqual(before, after) {
		t.Errorf("have %v", after)
	}
}

// The samples are never regenerated: each is what some release stored.
func TestEverySnapshotVersionOpens(t *testing.T) {
	s, err := kernel.LoadSnapshot("testdata/snapshot-v1", "epoch")
	must(t, err)
	key := xfrm.Key{Selector: conn{}.selector(), Dir: xfrm.Out}
	if site, kept := s.Selectors[key], s.Kept[kernel.NewTag(key)]; site.Name != "a" || !site.Guarded || kept == nil || kept.Name != "a" || len(s.Listed) != 1 || len(s.Foreign) != 1 {
		t.Errorf("have %+v", s)
	}
	if s, err := kernel.LoadSnapshot("testdata/snapshot-v1", "another boot"); err != nil || len(s.Selectors) > 0 {
		t.Errorf("in another epoch, have %+v, %v", s, err)
	}
}

func FuzzSnapshot(f *testing.F) {
	sample, err := os.ReadFile("testdata/snapshot-v1")
	must(f, err)
	f.Add(sample)
	f.Fuzz(func(t *testing.T, text []byte) {
		dir := t.TempDir()
		must(t, os.WriteFile(dir+"/snapshot", text, 0o600))
		if m, _, c := crashed(t, dir, nil); m.Send(c.selector()) == cleartext {
			t.Error("the tunnel leaks")
		}
	})
}

// Among 1,000 tunnels the bridging takes ten times as long as the keepalives, and each peer that asks meanwhile is in danger.
func TestTheFirstKeepalivesDoNotWaitForTheBridges(t *testing.T) {
	m, conns := &model{}, []conn{{number: 0, priority: 100}, {number: 1, priority: 100}}
	for i := range conns {
		m.establish(&conns[i], 16389+4*uint32(i), 100+2*uint32(i))
	}
	k, sent := newKeeper(m, ""), 0
	k.config.Keepalives = &natt.Keepalives{Pause: time.Hour, Send: func(xfrm.Policy, netip.Addr, netip.Addr) error {
		sent++
		if slices.ContainsFunc(m.Policies, func(p xfrm.Policy) bool { return p.User == kernel.BridgeUser }) {
			t.Error("a keepalive has come after a bridge")
		}
		return nil
	}}
	_, err := poll(k, conns, conns)
	must(t, err)
	_, err = k.Bridge()
	must(t, err)
	if sent != len(conns) {
		t.Errorf("%d keepalives for %d tunnels", sent, len(conns))
	}
}
