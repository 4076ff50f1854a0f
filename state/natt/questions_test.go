package natt

import (
	"net/netip"
	"testing"
	"time"
)

type fakeTap struct {
	senders      []netip.Addr
	opened, open int
}

func (f *fakeTap) Senders() (senders []netip.Addr) {
	senders, f.senders = f.senders, nil
	return senders
}

func (f *fakeTap) Close() { f.open-- }

func TestQuestionsAreKeptForAsLongAsTheirPeersHaveBridges(t *testing.T) {
	a, b, c := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("2001:db8::3")
	stranger := netip.MustParseAddr("198.51.100.1")
	tap := &fakeTap{}
	q := Questions{Open: func() Tap {
		tap.opened++
		tap.open++
		return tap
	}}
	early := time.Now()
	late := early.Add(time.Second)
	want := func(peer netip.Addr, first time.Time) {
		t.Helper()
		if have := q.First(peer); !have.Equal(first) {
			t.Errorf("%v has asked at %v, want %v", peer, have, first)
		}
	}

	if q.Hear(map[netip.Addr]bool{a: true}, early); tap.opened != 0 {
		t.Error("it listens for one peer")
	}
	all := map[netip.Addr]bool{a: true, b: true, c: true}
	tap.senders = []netip.Addr{a, stranger}
	q.Hear(all, early)
	tap.senders = []netip.Addr{a, c}
	q.Hear(all, late)
	want(a, early)
	want(b, time.Time{})
	want(c, late)
	want(stranger, time.Time{})

	q.Hear(map[netip.Addr]bool{b: true, c: true}, late)
	want(a, time.Time{})
	q.Hear(nil, late)
	want(c, time.Time{})
	if tap.opened != 1 || tap.open != 0 {
		t.Errorf("the tap was opened %d times, and %d are still open", tap.opened, tap.open)
	}
}

func TestARefusedTapIsTriedOnceInARecovery(t *testing.T) {
	tries := 0
	q := Questions{Open: func() Tap {
		tries++
		return nil
	}}
	two := map[netip.Addr]bool{netip.MustParseAddr("192.0.2.1"): true, netip.MustParseAddr("192.0.2.2"): true}
	for _, bridged := range []map[netip.Addr]bool{two, two, nil, two} {
		q.Hear(bridged, time.Now())
	}
	if tries != 2 {
		t.Errorf("%d tries in two recoveries", tries)
	}
}
