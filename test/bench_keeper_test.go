package test

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/guard"
	"pluto-supervisor/test/lab"
)

const growthFrom, growthTo = 1000, 10_000

func growth(measure, unit string) figure {
	return figure{measure: measure + ", 10,000 connections", unit: unit, against: "at 1,000", target: 12}
}

// A tableKernel stands in for the kernel: no guest negotiates 10,000 tunnels in useful time. Each change costs it the same.
type tableKernel struct {
	SAs      []xfrm.SA
	Policies []xfrm.Policy
	policyAt map[xfrm.Key]int
	saAt     map[xfrm.SAID]int
}

func (*tableKernel) Spare(xfrm.Pardon, func()) error { return errors.ErrUnsupported }

func (*tableKernel) DropsWithoutSA() bool { return true }

func (*tableKernel) SetDropsWithoutSA(bool) error { return errors.ErrUnsupported }

func (*tableKernel) TakeTurn() (func(), bool) { return func() {}, true }

func (k *tableKernel) Dump() (xfrm.Dump, error) {
	return xfrm.Dump{SAs: slices.Clone(k.SAs), Policies: slices.Clone(k.Policies)}, nil
}

func (k *tableKernel) Put(p xfrm.Policy) error {
	if i, ok := k.policyAt[p.Key]; ok {
		k.Policies[i] = p
	} else {
		k.policyAt[p.Key], k.Policies = len(k.Policies), append(k.Policies, p)
	}
	return nil
}

func (k *tableKernel) SetLifetime(id xfrm.SAID, lifetime xfrm.Lifetime) error {
	k.SAs[k.saAt[id]].Lifetime = lifetime
	return nil
}

func (*tableKernel) DeletePolicy(key xfrm.Key) error {
	return fmt.Errorf("the policy %v was deleted", key)
}

func (k *tableKernel) DeletePolicyIf(key xfrm.Key, _ func(xfrm.Policy) bool) error {
	return k.DeletePolicy(key)
}

func (*tableKernel) DeleteSA(id xfrm.SAID) error { return fmt.Errorf("the SA %v was deleted", id) }

// established is what the kernel and pluto have for n tunnels, two to a peer.
func established(n int) (*tableKernel, whack.Listing) {
	k := &tableKernel{policyAt: make(map[xfrm.Key]int, 9*n), saAt: map[xfrm.SAID]int{}}
	k.Policies = make([]xfrm.Policy, 0, 9*n)
	var listing whack.Listing
	here, ours := netip.MustParseAddr("192.0.2.1"), netip.MustParsePrefix("10.1.0.0/16")
	for i := range n {
		name, reqid := fmt.Sprint("submariner-cable-", i), uint32(16389+4*i)
		peer := netip.AddrFrom4([4]byte{198, 18, byte(i / 2 / 250), byte(1 + i/2%250)})
		theirs := netip.PrefixFrom(netip.AddrFrom4([4]byte{100, 64, byte(i / 64), byte(i % 64 * 4)}), 30)
		side := func(src, dst netip.Addr, selector xfrm.Selector, dirs ...xfrm.Dir) xfrm.SAID {
			id := xfrm.SAID{Dst: dst, SPI: uint32(256 + len(k.SAs)), Proto: unix.IPPROTO_ESP}
			k.saAt[id], k.SAs = len(k.SAs), append(k.SAs, xfrm.SA{SAID: id, Src: src, Reqid: reqid, Mode: 1, Lifetime: xfrm.Unlimited})
			for _, dir := range dirs {
				_ = k.Put(xfrm.Policy{
					Key: xfrm.Key{Selector: selector, Dir: dir}, Priority: 1757393, Lifetime: xfrm.Unlimited,
					Templates: []xfrm.Template{{Src: src, Dst: dst, Proto: unix.IPPROTO_ESP, Reqid: reqid, Mode: 1}},
				})
			}
			return id
		}
		listing.States = append(listing.States, whack.State{Name: name, SAs: []xfrm.SAID{
			side(here, peer, xfrm.Selector{Src: ours, Dst: theirs}, xfrm.Out), side(peer, here, xfrm.Selector{Src: theirs, Dst: ours}, xfrm.In, xfrm.Forward),
		}})
		listing.Connections = append(listing.Connections, whack.Connection{
			Name: name, Parsed: true, Routed: true,
			Local: whack.End{Host: here, Subnets: []whack.Subnet{{Prefix: ours}}}, Remote: whack.End{Host: peer, Subnets: []whack.Subnet{{Prefix: theirs}}},
		})
	}
	return k, listing
}

// BenchmarkNativeKeeperGrowth times the supervisor's own work on established tunnels, and counts what it allocates.
func BenchmarkNativeKeeperGrowth(b *testing.B) {
	type cost struct{ time, memory samples }
	measure := func(c *cost, work func() error) {
		var before, after runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&before)
		began := time.Now()
		lab.Must(b, work())
		c.time.add(time.Since(began))
		runtime.ReadMemStats(&after)
		c.memory = append(c.memory, float64(after.TotalAlloc-before.TotalAlloc)/1e6)
	}
	snapshot, bridging := map[int]*cost{growthFrom: {}, growthTo: {}}, map[int]*cost{growthFrom: {}, growthTo: {}}
	for range 3 * rounds {
		for _, n := range []int{growthFrom, growthTo} {
			kernel, listing := established(n)
			var intent []guard.Connection
			for _, c := range listing.Connections {
				intent = append(intent, guard.Connection{Name: c.Name, Traffic: guard.TrafficOf(c), InForce: true})
			}
			keeper, err := state.NewKeeper(state.KeeperConfig{
				Kernel: kernel, Dir: b.TempDir(), KeepFor: time.Hour, OtherIKE: func() bool { return false }, Intent: func() []guard.Connection { return intent },
			})
			lab.Must(b, err)
			measure(snapshot[n], func() error {
				_, err := keeper.Poll(func(bool) (*whack.Loaded, []whack.State, error) {
					return whack.NewLoaded(listing.Connections), listing.States, nil
				}, func(string) bridge.Intent { return bridge.Intent{Known: true} })
				return err
			})
			measure(bridging[n], func() error {
				_, err := keeper.Bridge()
				return err
			})
			// Out, in and forward, and a bridge and a guard for each.
			if len(keeper.Kept()) != n || len(kernel.Policies) != 9*n {
				b.Fatalf("of %d tunnels, %d are kept, with %d policies", n, len(keeper.Kept()), len(kernel.Policies))
			}
		}
	}
	report := func(name string, costs map[int]*cost) {
		time, memory := growth(name+": time", " ms"), growth(name+": allocation", " MB")
		time.ours, time.baseline, memory.ours, memory.baseline = costs[growthTo].time, costs[growthFrom].time, costs[growthTo].memory, costs[growthFrom].memory
		time.report(b, "stand-in")
		memory.report(b, "stand-in")
	}
	report("snapshot", snapshot)
	report("bridging", bridging)
}
