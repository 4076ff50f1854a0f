package test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// renegotiating is what the supervisor logs before it interrupts all of a peer's tunnels.
const renegotiating = "negotiating all IKE SAs with the peer again"

// A siding holds up one gateway's IKE_AUTH request to another.
type siding struct {
	from, to    *gateway
	entry, exit net.PacketConn
	request     []byte
}

func newSiding(from, to *gateway) *siding {
	from.t.Helper()
	s := &siding{from: from, to: to}
	lab.Must(from.t, errors.Join(
		to.Do(func() (err error) { s.entry, err = net.ListenPacket("udp4", ":5000"); return err }),
		from.Do(func() (err error) { s.exit, err = net.ListenPacket("udp4", ":5001"); return err }),
	))
	from.t.Cleanup(func() { s.entry.Close(); s.exit.Close() })
	to.Run("nft", fmt.Sprintf("table inet siding { chain in { type filter hook prerouting priority raw; "+
		"udp sport 500 udp dport 500 @th,208,16 0x%02x08 udp dport set 5000; }; }", ikeAuth))
	return s
}

func (s *siding) awaitRequest() {
	s.from.t.Helper()
	lab.Must(s.from.t, s.entry.SetReadDeadline(lab.Deadline()))
	buf := make([]byte, 2000)
	n, _, err := s.entry.ReadFrom(buf)
	lab.Must(s.from.t, err)
	s.request = buf[:n]
}

// deliver sends the request on as if from pluto, and holds up no more.
func (s *siding) deliver() {
	s.from.t.Helper()
	s.to.Run("nft", "flush chain inet siding in; add rule inet siding in udp sport 5001 udp sport set 500")
	_, err := s.exit.WriteTo(s.request, net.UDPAddrFromAddrPort(netip.AddrPortFrom(s.to.Addr, 500)))
	lab.Must(s.from.t, err)
}

// cross holds up slow's exchange for "c" while quick's own ends. What deliver brings about is in a later second than quick's SAs.
func cross(slow, quick *gateway) (deliver func()) {
	slow.t.Helper()
	s := newSiding(slow, quick)
	slow.whack("--name", "c", "--initiate", "--asynchronous")
	s.awaitRequest()
	quick.whack("--name", "c", "--initiate")
	time.Sleep(time.Second)
	return s.deliver
}

func (g *gateway) awaitGivingUp() {
	g.t.Helper()
	g.awaitLog(g.daemon, map[lab.System]string{lab.V4: "IKE SA was superseded", lab.V5: "dropping negotiation"}[g.System])
}

// Pluto gives up its exchange for the peer's IKE SA, although that has brought no Child SA for the connection.
func TestAConnectionWhoseExchangeIsSupersededAsksForItsChildSA(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.section("c", p.subnets(0)...))
		p.b.Write(configPath, p.section("other", p.subnets(1)...))
		p.start()
		newSiding(p.a, p.b)
		p.a.whack("--name", "c", "--initiate", "--asynchronous")
		p.a.awaitState("c", status.Negotiating)
		p.b.whack("--name", "other", "--initiate", "--asynchronous")
		p.a.awaitGivingUp()
		p.a.awaitLog(p.a.daemon, "sent CREATE_CHILD_SA request")
	})
}

// Pluto gives up its exchange when the peer's has ended, and the peer completes it all the same.
func TestCrossedExchangesDontEndOneWay(t *testing.T) {
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("add", p.subnets(0)...).start()
		// The rekey must not come before the damage, and traffic keeps the supervisor from doing more about it.
		lift := p.b.dropIKE(fmt.Sprint("@th,208,8 ", createChildSA))
		deliver := cross(p.a, p.b)
		p.flow(0)
		p.a.awaitGivingUp()
		deliver()
		p.b.awaitKernel("two generations", func(k lab.Kernel) bool { return len(k.SAs) == 4 })
		flow := p.Flow(p.a.Client(0), p.b.Client(0), rate)
		flow.AwaitOneWay()
		lift()
		flow.Begin()
		wantText(t, p.a.daemon.Output(), "an SA that pluto has given up")
		wantNoText(t, p.a.daemon.Output(), renegotiating)
	})
}

// The same with the sides changed: it is our pluto that sends on an SA which the peer lacks.
func TestExchangeThatThePeerGaveUpIsReplaced(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("add", p.subnets(0, "retransmit-timeout=30")...).start()
		p.b.whack("--name", "c", "--route")
		sibling := p.connect(cable{subnet: 1})
		deliver := cross(p.b, p.a)
		p.b.awaitGivingUp()
		flow, connected := p.flow(0), p.Flow(p.a.ownSocket(), p.b.Client(0), rate).Begin()
		deliver()
		p.a.awaitLog(p.a.daemon, "sending on the tunnel's other SA")
		for _, f := range []*lab.Flow{flow, connected} {
			if loss := f.Measure(); loss.Out == 0 || loss.Cleartext > 0 {
				t.Errorf("want an outage that has ended, and no cleartext; have %v", loss)
			}
		}
		const timedOut = "timeout exceeded"
		wantNoText(t, p.a.daemon.Output(), timedOut)
		lab.Eventually(t, func() error {
			if _, since, _ := strings.Cut(p.a.daemon.Output(), timedOut); !strings.Contains(since, "established Child SA") {
				return errors.New("pluto has not timed out and negotiated again")
			}
			return nil
		})
		t.Log(flow.Measure())
		sealed(t, flow)
		survived(t, sibling)
		wantNoText(t, p.a.daemon.Output(), renegotiating)
	})
}

// Each end completes the other's exchange and gives up its own, so nothing passes and no rekey is answered.
func TestExchangesThatBothEndsGaveUpAreReplaced(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.configure("add", p.subnets(0)...).start()
		p.b.whack("--name", "c", "--route")
		ours, theirs := newSiding(p.a, p.b), newSiding(p.b, p.a)
		// 4.10 gives up only for an exchange that it saw begin after its own.
		liftA, liftB := p.a.dropIKE(""), p.b.dropIKE("")
		p.a.whack("--name", "c", "--initiate", "--asynchronous")
		p.b.whack("--name", "c", "--initiate", "--asynchronous")
		liftA()
		liftB()
		ours.awaitRequest()
		theirs.awaitRequest()
		liftA, liftB = p.a.dropReplies(ikeAuth), p.b.dropReplies(ikeAuth)
		ours.deliver()
		theirs.deliver()
		p.a.awaitGivingUp()
		p.b.awaitGivingUp()
		liftA()
		liftB()
		flow := p.Flow(p.a.Client(0), p.b.Client(0), rate)
		p.a.awaitLog(p.a.daemon, renegotiating)
		sealed(t, flow)
		flow.Begin()
	})
}

// Both exchanges end well, and with traffic one way only, nothing shows that the peer has the later SAs.
// It is slow to answer the rekey, too.
func TestHarmlessCrossingCostsARekey(t *testing.T) {
	longOnly(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		// The peer would give up at its first retransmission.
		p.configure("add", p.subnets(0)...)
		p.b.Write(configPath, p.section("c", p.subnets(0, "retransmit-interval=59000")...))
		lift := p.start().b.dropIKE(fmt.Sprint("@th,208,8 ", createChildSA))
		deliver := cross(p.b, p.a)
		flow := p.flow(0)
		flow.OutOnly()
		p.a.Favour(true)
		deliver()
		p.a.awaitLog(p.a.daemon, "received soft EXPIRE")
		lift()
		p.a.awaitLog(p.a.daemon, "initiator rekeyed Child SA")
		lab.Eventually(t, func() error {
			if states := p.a.whack("--showstates"); strings.Contains(states, "REKEY_CHILD") || strings.Contains(states, "RETRANSMIT") {
				return fmt.Errorf("pluto is still in an exchange:\n%s", states)
			}
			return nil
		})
		survived(t, flow)
		wantNoText(t, p.a.daemon.Output(), renegotiating)
	})
}

// This is why a template's peer is not called once it may have called itself.
func TestLibreswan5BreaksATemplatesTunnelByCallingItsPeer(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.section("c", p.subnets(0, "right=%any")...))
		p.b.Write(configPath, p.section("c", p.subnets(0, "auto=start")...))
		runner{}.start(p.a)
		p.b.stock()
		flow := p.flow(0)

		// Despite its last flag, Libreswan 5's whack stays for as long as pluto tries.
		p.a.Start(whackPath, "--name", "c", "--initiate", "--remote-host", p.b.Addr.String(), "--asynchronous")
		if v == lab.V4 { // it only adds a Child SA to the instance that it has
			p.a.awaitLog(p.a.daemon, "initiator established Child SA")
			flow.Begin()
			return
		}
		p.a.awaitLog(p.a.daemon, `in use by established Child SA "c"[1]`)
		flow.AwaitDark()
	})
}
