package natt

import (
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/kernel"
)

func TestATunnelGetsAKeepaliveAtOnceAndThenWhenItHasSentNothing(t *testing.T) {
	tunnel := func(spi uint32, proto uint8) Tunnel {
		policy := xfrm.Policy{Key: xfrm.Key{Selector: xfrm.Selector{Proto: proto}}, Templates: []xfrm.Template{{SPI: spi}}}
		return Tunnel{policy, []xfrm.SA{{SAID: xfrm.SAID{SPI: spi, Proto: unix.IPPROTO_ESP}}}}
	}
	idle, busy, onlyUDP := tunnel(1, 0), tunnel(2, 0), tunnel(3, unix.IPPROTO_UDP)
	var sentAt []int
	second := 0
	k := &Keepalives{Pause: SupervisorsPause, Send: func(p xfrm.Policy, _, _ netip.Addr) error {
		if spi := p.Templates[0].SPI; spi == 2 && second == 0 {
			busy.SAs[0].Packets++
			return nil
		} else if spi != 1 {
			t.Errorf("have one through %v", p.Templates)
		}
		sentAt = append(sentAt, second)
		idle.SAs[0].Packets++
		return nil
	}}
	for ; second < 10; second++ {
		busy.SAs[0].Packets++
		k.Serve([]Tunnel{idle, idle, busy, onlyUDP}, time.Unix(int64(second), 0))
	}
	if !slices.Equal(sentAt, []int{0, 3, 6, 9}) {
		t.Errorf("have keepalives at the seconds %v", sentAt)
	}
}

// A check that the peer sends before the first keepalive is never answered.
func TestTheHoldWaitsOnlyForBridgesSinceThoseHaveHadASupervisor(t *testing.T) {
	for user, want := range map[uint32]int{0: 1, kernel.BridgeUser: 0} {
		k := &Keepalives{Pause: HoldsPause, StandsIn: true, Send: func(xfrm.Policy, netip.Addr, netip.Addr) error { return nil }}
		policy := xfrm.Policy{Key: xfrm.Key{Selector: xfrm.Selector{User: user}}, Templates: []xfrm.Template{{}}}
		if sent := k.Serve([]Tunnel{{policy, []xfrm.SA{{}}}}, time.Now()); len(sent) != want {
			t.Errorf("with the user %x, the first look sends %d", user, len(sent))
		}
	}
}

func TestAMissingCapabilityIsToldOnceAndAFirewallNever(t *testing.T) {
	for refusal, want := range map[error]int{os.NewSyscallError("socket", unix.EPERM): 1, unix.EPERM: 0} {
		told := 0
		k := &Keepalives{Pause: time.Second, Send: func(xfrm.Policy, netip.Addr, netip.Addr) error { return refusal }, Denied: func(error) { told++ }}
		for second := range 5 {
			k.Serve([]Tunnel{{xfrm.Policy{Templates: []xfrm.Template{{}}}, []xfrm.SA{{}}}}, time.Unix(int64(second), 0))
		}
		if told != want {
			t.Errorf("%v is told %d times, want %d", refusal, told, want)
		}
	}
}
