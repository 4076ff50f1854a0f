package xfrm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

func TestStructuresHaveTheKernelsSizes(t *testing.T) {
	have := []int{len(encode(wirePolicy{})), len(encode(wirePolicyID{})), len(encode(wireTemplate{})), len(encode(wireSA{})), len(encode(wireSAID{}))}
	if want := []int{168, 64, 64, 224, 24}; !reflect.DeepEqual(have, want) {
		t.Errorf("have %v, want %v", have, want)
	}
}

var samplePolicy = Policy{
	Key: Key{
		Selector: Selector{Src: netip.MustParsePrefix("fd00:1::/64"), Dst: netip.MustParsePrefix("fd00:2::/64"), Proto: 17, DstPort: 6081, DstPortMask: 0xffff},
		Dir:      Out, Mark: Mark{7, 0xff},
	},
	Priority: 9, Lifetime: Unlimited,
	Templates: []Template{{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"), SPI: 5, Reqid: 16389, Proto: 50, Mode: 1}},
}

func sampleSA(key byte, flags uint8, sequence uint32) []byte {
	replay := make([]byte, 24)
	binary.NativeEndian.PutUint32(replay[4:], sequence)
	data, _ := join(wireSA{Family: unix.AF_INET, Flags: flags}, []netlink.Attribute{
		{Type: attrAEAD, Data: append(make([]byte, 72), bytes.Repeat([]byte{key}, 36)...)}, {Type: attrReplayESN, Data: replay},
	})
	return data
}

// asReported is the kernel's message for an SA that has been put back, which has no attribute for the usage.
func asReported(sa savedSA) ([]byte, error) {
	request, err := sa.marshal()
	if err != nil {
		return nil, err
	}
	head, attrs, _ := split[wireSA](request)
	return join(head, slices.DeleteFunc(attrs, func(a netlink.Attribute) bool { return a.Type == attrUsage }))
}

func FuzzNetlink(f *testing.F) {
	policy, _ := samplePolicy.marshal()
	if p, _, err := parsePolicy(policy); err != nil || !reflect.DeepEqual(p, samplePolicy) {
		f.Fatalf("the sample comes back as %+v, %v", p, err)
	}
	f.Add(policy)
	f.Add(sampleSA(1, 0, 1))
	f.Fuzz(func(t *testing.T, data []byte) {
		if saved, _, err := parseSaved(bytes.Clone(data)); err == nil {
			_, _ = saved.marshal()
		}
		_, _ = parseDeleted(data)
		p, _, err := parsePolicy(data)
		if err != nil || !p.Src.IsValid() || !p.Dst.IsValid() {
			return
		}
		again, err := p.marshal()
		if err != nil {
			return
		}
		if q, _, err := parsePolicy(again); err != nil || q.Key != p.Key || !reflect.DeepEqual(q.Templates, p.Templates) {
			t.Errorf("%+v comes back as %+v, %v", p, q, err)
		}
	})
}

func TestRestoredSequenceNumbers(t *testing.T) {
	const esn, nearEnd, inASecond = 128, 1<<32 - 5, 10_000_000
	for name, tt := range map[string]struct {
		sa   []byte
		want uint64
		err  string
	}{
		"move ahead":            {sa: sampleSA(1, 0, 7), want: 7 + inASecond},
		"carry if extended":     {sa: sampleSA(1, esn, nearEnd), want: nearEnd + inASecond},
		"never wrap":            {sa: sampleSA(1, 0, nearEnd), err: "too few sequence numbers"},
		"need the keys to show": {sa: sampleSA(0, esn, 7), err: ErrKeysBlanked.Error()},
	} {
		saved, _, parseErr := parseSaved(tt.sa)
		saved.goneBy = saved.seen.Add(time.Second)
		data, err := asReported(saved)
		if err = errors.Join(parseErr, err); err != nil || tt.err != "" {
			if err == nil || tt.err == "" || !strings.Contains(err.Error(), tt.err) {
				t.Errorf("%s: have %v", name, err)
			}
			continue
		}
		replay := data[len(data)-24:]
		if have := uint64(binary.NativeEndian.Uint32(replay[12:]))<<32 | uint64(binary.NativeEndian.Uint32(replay[4:])); have != tt.want {
			t.Errorf("%s: have %d, want %d", name, have, tt.want)
		}
	}
}

// Each restart takes a minute from the backup to the restore, but the SA is last read 100 ms before it is found gone.
func TestAnSAOutlastsACrashLoop(t *testing.T) {
	const restartsInEightHours = 8 * 360
	inKernel, now := sampleSA(1, 0, 7), time.Now()
	read := func() []savedSA {
		saved, _, err := parseSaved(bytes.Clone(inKernel))
		if err != nil {
			t.Fatal(err)
		}
		saved.seen = now
		return []savedSA{saved}
	}
	for restart := range restartsInEightHours {
		backup := Backup{sas: read()}
		now = now.Add(time.Minute)
		backup.update(read(), now)
		backup.update(nil, now.Add(100*time.Millisecond))
		backup.update(nil, now.Add(time.Minute))
		before := binary.NativeEndian.Uint32(inKernel[len(inKernel)-20:])
		var err error
		if inKernel, err = asReported(backup.sas[0]); err != nil {
			t.Fatalf("restart %d: %v", restart, err)
		}
		if jumped := binary.NativeEndian.Uint32(inKernel[len(inKernel)-20:]) - before; jumped != 1_000_000 {
			t.Fatalf("restart %d jumps by %d", restart, jumped)
		}
	}
	if _, err := sequenceJump(time.Hour); err == nil {
		t.Error("an SA that went unseen for an hour gets a sequence number")
	}
}

func TestCurtainCarriesOurKeys(t *testing.T) {
	ours := samplePolicy
	ours.User = 0x70730002
	_, rest, _ := strings.Cut(Curtain([]Policy{samplePolicy, ours}, nil), `comment "`)
	comment, rest, _ := strings.Cut(rest, `"`)
	if key, ok := parseComment(comment); !ok || key != ours.Key || len(comment) > 128 || strings.Contains(rest, "comment") {
		t.Errorf("%q comes back as %v", comment, key)
	}
}

func TestCurtainFollowsPrecedence(t *testing.T) {
	pass := samplePolicy
	pass.Priority, pass.Templates, pass.Mark, pass.Proto = 1, nil, Mark{}, 0
	const want = "ip6 saddr fd00:1::/64 ip6 daddr fd00:2::/64 accept\n" +
		"ip6 saddr fd00:1::/64 ip6 daddr fd00:2::/64 meta mark & 255 == 7 meta l4proto 17 @th,16,16 & 65535 == 6081 drop\n"
	if have := Curtain([]Policy{samplePolicy, pass}, nil); !strings.Contains(have, want) {
		t.Errorf("have\n%s", have)
	}
}

func TestTurnsExcludeEachOther(t *testing.T) {
	var k Kernel
	var inside atomic.Int32
	var all sync.WaitGroup
	for range 8 {
		all.Go(func() {
			done, _ := k.TakeTurn()
			defer done()
			if inside.Add(1) > 1 {
				t.Error("two have the turn")
			}
			runtime.Gosched()
			inside.Add(-1)
		})
	}
	all.Wait()
}

// The kernel takes no flag but the one for packet offload in a request, and reports an inbound policy with another beside it.
func TestAnOffloadedInboundPolicyCanBePutAgain(t *testing.T) {
	const packet, inbound = 4, 2
	offload := func(flags byte) string { return string([]byte{7, 0, 0, 0, flags, 0, 0, 0}) }
	subnet := netip.MustParsePrefix("10.1.0.0/24")
	report, err := Policy{Key: Key{Selector: Selector{Src: subnet, Dst: subnet}, Dir: In}, offload: offload(packet | inbound)}.marshal()
	if err != nil {
		t.Fatal(err)
	}
	if p, _, err := parsePolicy(report); err != nil || p.offload != offload(packet) {
		t.Errorf("have %q, %v", p.offload, err)
	}
}
