package xfrm

import (
	"bytes"
	"errors"
	"slices"
	"testing"

	"github.com/mdlayher/netlink"
	"github.com/mdlayher/netlink/nltest"
	"golang.org/x/sys/unix"
)

// A slot is the kernel's place for one SA, with Linux's rules for an update.
type slot struct {
	// sa is the kernel's message, or nil.
	sa []byte
	// afterGet runs once, after the next reading.
	afterGet func()
	// installed has each SA that a request has put there.
	installed []savedSA
}

func (s *slot) kernel() *Kernel {
	return &Kernel{conn: nltest.Dial(s.answer), listed: map[netlink.HeaderType]int{}}
}

func (s *slot) answer(requests []netlink.Message) ([]netlink.Message, error) {
	request := requests[0]
	head, attrs, _ := split[wireSA](s.sa)
	switch kind := request.Header.Type; {
	case kind == msgNewSA, kind == msgUpdSA && s.sa != nil && len(attrs) == 0:
		s.install(request.Data)
	case s.sa == nil:
		return nltest.Error(int(unix.ESRCH), requests)
	case kind == msgGetSA:
		reply := netlink.Message{Header: request.Header, Data: bytes.Clone(s.sa)}
		if afterGet := s.afterGet; afterGet != nil {
			s.afterGet = nil
			afterGet()
		}
		return []netlink.Message{reply}, nil
	case kind == msgUpdSA:
		update, _, _ := decode[wireSA](request.Data)
		head.Lifetime = update.Lifetime
		s.sa, _ = join(head, attrs)
	case kind == msgDelSA:
		s.sa = nil
	}
	return nltest.Error(0, requests)
}

// install takes the usage from its attribute alone.
func (s *slot) install(request []byte) {
	head, attrs, _ := split[wireSA](bytes.Clone(request))
	head.Usage = wireUsage{}
	for _, attr := range attrs {
		if attr.Type == attrUsage {
			head.Usage, _, _ = decode[wireUsage](attr.Data)
		}
	}
	s.sa, _ = join(head, attrs)
	s.installed = append(s.installed, savedSA{head: head, attrs: attrs})
}

func TestANewLimitChangesNothingElse(t *testing.T) {
	s := slot{sa: sampleSA(1, 0, 7)}
	want, wantAttrs, _ := split[wireSA](sampleSA(1, 0, 7))
	want.Lifetime = Unlimited
	wantMessage, _ := join(want, wantAttrs)
	if err := s.kernel().SetLifetime(SAID{}, Unlimited); err != nil || !bytes.Equal(s.sa, wantMessage) {
		t.Errorf("have %x, %v", s.sa, err)
	}
}

func TestANewLimitInstallsNoCopyOverALarvalSA(t *testing.T) {
	larval := encode(wireSA{Family: unix.AF_INET})
	for name, key := range map[string]byte{"its key": 1, "a blanked key": 0} {
		s := slot{sa: sampleSA(key, 0, 7)}
		s.afterGet = func() { s.sa = larval }
		if err := s.kernel().SetLifetime(SAID{}, Unlimited); !errors.Is(err, unix.ESRCH) || s.sa != nil {
			t.Errorf("%s: have %v, and the kernel has %x", name, err, s.sa)
		}
		for _, sa := range s.installed {
			if bytes.Contains(sa.attrs[0].Data[72:], bytes.Repeat([]byte{key}, 16)) || sa.head.Usage.Bytes < sa.head.Lifetime.HardBytes {
				t.Errorf("for a moment the kernel had an SA with %s, or one that may send: %+v", name, sa)
			}
		}
	}

	s := slot{sa: larval}
	if err := s.kernel().SetLifetime(SAID{}, Unlimited); !errors.Is(err, unix.ESRCH) || len(s.installed) > 0 {
		t.Errorf("larval from the start: have %v and %+v", err, s.installed)
	}
}

// waysBack are a restore's and a reload's.
var waysBack = map[string]func(*Kernel, savedSA) error{
	"restore": func(k *Kernel, sa savedSA) error {
		sa.goneBy = sa.seen.Add(1)
		return k.Restore(&Backup{sas: []savedSA{sa}})
	},
	"reload": func(k *Kernel, sa savedSA) error {
		r := reviver{kernel: k}
		r.putBack(sa, false)
		return r.failures
	},
}

func TestAnSAKeepsItsUsageAndLimits(t *testing.T) {
	for name, putBack := range waysBack {
		sa, _, _ := parseSaved(sampleSA(1, 0, 7))
		sa.head.Usage, sa.head.Lifetime = wireUsage{Bytes: 900, Packets: 9, Added: 1000, Used: 1001}, Lifetime{HardBytes: 1000, HardAdd: 3600}
		var s slot
		if err := putBack(s.kernel(), sa); err != nil || len(s.installed) != 1 || s.installed[0].head != sa.head {
			t.Errorf("%s: have %+v, %v", name, s.installed, err)
		}
	}
}

func TestAnSAWhoseSequenceNumbersAreInTheCardIsNotPutBack(t *testing.T) {
	const crypto = 0
	for name, putBack := range waysBack {
		for flags, want := range map[byte]error{crypto: nil, offloadInbound: nil, offloadPacket: ErrOffloaded, offloadPacket | offloadInbound: ErrOffloaded} {
			offload, _ := netlink.MarshalAttributes([]netlink.Attribute{{Type: attrOffload, Data: []byte{7, 0, 0, 0, flags, 0, 0, 0}}})
			sa, _, _ := parseSaved(slices.Concat(sampleSA(1, 0, 0), offload))
			var s slot
			if err := putBack(s.kernel(), sa); !errors.Is(err, want) || (s.sa == nil) != (want != nil) {
				t.Errorf("%s with the flags %d: have %v, and the kernel has %x", name, flags, err, s.sa)
			}
		}
	}
}
