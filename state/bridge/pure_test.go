package bridge

import (
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/whack"
	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/internal/xfrm/xfrmtest"
	"pluto-supervisor/state/kernel"
)

// A scene is one connection through the lives of several plutos, with all that the functions of this package are given.
type scene struct {
	kernel xfrmtest.Kernel
	look   Look
	conn   whack.Connection
	states []whack.State
	spi    uint32
}

func newScene() *scene {
	end := func(host, subnet string) whack.End {
		return whack.End{Host: netip.MustParseAddr(host), Subnets: []whack.Subnet{{Prefix: netip.MustParsePrefix(subnet)}}}
	}
	s := &scene{spi: 100, look: Look{
		Clock: kernel.Clock{Now: time.Now(), KeepFor: time.Hour}, Snapshot: kernel.NewSnapshot(), Logged: Logged{Hints: map[uint32]whack.Established{}},
		Closing: map[uint32]bool{}, Packets: map[xfrm.SAID]uint64{}, LostGuards: map[xfrm.Key]bool{},
	}}
	s.conn = whack.Connection{Name: "c", Parsed: true, Routed: true, Lifetime: time.Hour, Local: end("192.0.2.1", "10.1.0.0/24"), Remote: end("192.0.2.2", "10.2.0.0/16")}
	s.look.Loaded = whack.NewLoaded([]whack.Connection{s.conn})
	return s
}

// narrow halves the remote subnet.
func (s *scene) narrow() {
	wide := s.conn.Remote.Subnets[0].Prefix
	s.conn.Remote.Subnets = []whack.Subnet{{Prefix: netip.PrefixFrom(wide.Addr(), min(wide.Bits()+1, 32))}}
	s.look.Loaded = whack.NewLoaded([]whack.Connection{s.conn})
}

// establish gives each tunnel a priority ahead of the last one's bridge.
func (s *scene) establish() {
	const reqid = 16389
	s.spi += 2
	here, there := s.conn.Local.Host, s.conn.Remote.Host
	out, in := xfrm.SAID{Dst: there, SPI: s.spi, Proto: 50}, xfrm.SAID{Dst: here, SPI: s.spi + 1, Proto: 50}
	key := xfrm.Key{Selector: s.conn.Selectors()[0], Dir: xfrm.Out}
	install := func(id xfrm.SAID, src netip.Addr, key xfrm.Key) {
		_ = s.kernel.AddSA(xfrm.SA{SAID: id, Src: src, Reqid: reqid, Mode: 1, Lifetime: xfrm.Unlimited}) // nothing refuses it
		template := xfrm.Template{Src: src, Dst: id.Dst, Proto: 50, Reqid: reqid, Mode: 1}
		s.kernel.Place(xfrm.Policy{Key: key, Priority: 10_000 - s.spi, Templates: []xfrm.Template{template}, Lifetime: xfrm.Unlimited})
	}
	install(in, there, key.Reversed(xfrm.In))
	install(out, here, key)
	s.states = []whack.State{{Name: s.conn.Name, OwnsPolicy: true, SAs: []xfrm.SAID{out, in}}}
	s.look.Hints[out.SPI] = whack.Established{Name: s.conn.Name, Out: out.SPI, In: in.SPI}
}

func (s *scene) follow(t *testing.T, r Result) {
	s.look.Snapshot = r.Snap
	if err := r.Plan.Apply(&s.kernel); err != nil {
		t.Fatal(err)
	}
}

func (s *scene) death() Death { return Death{Look: s.look, Latest: s.look.Loaded, Adopt: true} }

func (s *scene) judge(asked Intent) Result {
	intentOf, isClosed := func(string) Intent { return asked }, func(xfrm.Key) bool { return false }
	return Judge(Poll{Look: s.look, States: s.states, ClaimTimeout: time.Minute, IntentOf: intentOf, IsClosed: isClosed}).Result
}

func (s *scene) retire() Result {
	retired, _ := Retire(s.look)
	return retired.Result
}

// checkPurity runs each function but Build on the scene as it is now.
func (s *scene) checkPurity(t *testing.T, when string) {
	bridging, refused := Build(s.death()), kernel.Refusals{}
	for i, sequence := range bridging.Plan {
		refused[i] = sequence
	}
	given := struct {
		Look
		States   []whack.State
		Refused  kernel.Refusals
		Bridging Bridging
	}{s.look, s.states, refused, bridging}
	before := spell(given)
	for name, f := range map[string]func(){
		"BuildFor":                         func() { BuildFor(s.death(), map[string]bool{s.conn.Name: true}) },
		"After":                            func() { bridging.After(refused) },
		"Judge":                            func() { s.judge(Intent{Known: true, Up: true}) },
		"Judge of one that was taken down": func() { s.judge(Intent{Known: true, TakenDown: true}) },
		"Retire":                           func() { s.retire() },
		"Limit":                            func() { Limit(s.death()) },
		"Clear":                            func() { Clear(s.death()) },
	} {
		f()
		if after := spell(given); !maps.Equal(before, after) {
			t.Fatalf("%s, %s changes its arguments:\n%s", when, name, cmp.Diff(before, after))
		}
	}
}

func TestNoFunctionChangesItsArguments(t *testing.T) {
	s := newScene()
	poll := func() { s.follow(t, s.judge(Intent{Known: true, Up: true})) }
	retire := func() { s.follow(t, s.retire()) }
	crash := func() {
		s.states = nil
		s.follow(t, Build(s.death()).Result)
	}
	receive := func() {
		s.kernel.SA(s.spi+1).Packets++
		s.look.Now = s.look.Now.Add(3 * time.Second)
	}
	story := []func(){s.establish, poll, crash, s.establish, crash, retire, s.narrow, poll, poll, s.establish, retire, receive, retire, poll, receive, retire, retire}
	for i, step := range story {
		step()
		s.look.Dump, _ = s.kernel.Dump() // the model's never fails
		before := spell(s.look)
		if Build(s.death()); !maps.Equal(before, spell(s.look)) {
			t.Fatalf("after step %d, Build changes its arguments", i)
		}
		s.checkPurity(t, fmt.Sprint("after step ", i))
	}
	if len(s.kernel.SAs) != 2 {
		t.Errorf("the story doesn't end with the old SAs retired: %v", s.kernel.SAs)
	}
}

// spell has a line for each plain value that can be reached from v, by its path. It covers unexported fields, and those that are added later.
func spell[T any](v T) map[string]string {
	lines := map[string]string{}
	spellInto(lines, "", reflect.ValueOf(v))
	return lines
}

func spellInto(lines map[string]string, path string, v reflect.Value) {
	switch kind := v.Kind(); {
	case !v.IsValid():
	case v.Type() == reflect.TypeFor[time.Time](), v.Type() == reflect.TypeFor[xfrm.Key](), v.Type() == reflect.TypeFor[netip.Addr]():
		lines[path] = fmt.Sprint(v) // nothing that these point to can be changed
	case kind == reflect.Pointer, kind == reflect.Interface:
		spellInto(lines, path, v.Elem())
	case kind == reflect.Struct:
		for i := range v.NumField() {
			spellInto(lines, path+"."+v.Type().Field(i).Name, v.Field(i))
		}
	case kind == reflect.Slice:
		for i := range v.Len() {
			spellInto(lines, fmt.Sprint(path, "/", i), v.Index(i))
		}
	case kind == reflect.Map:
		for key, value := range v.Seq2() {
			spellInto(lines, fmt.Sprint(path, "/", key), value)
		}
	default:
		lines[path] = fmt.Sprint(v)
	}
}
