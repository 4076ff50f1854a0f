package lab

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// A datagram is the marker, the flow's number, a sequence number, and padding that IPComp finds worth compressing.
const (
	marker       = "lab-cleartext:"
	datagramSize = 200
)

// A Flow sends numbered UDP datagrams both ways between two endpoints, until its test ends.
type Flow struct {
	net      *Net
	id       uint32
	name     string
	interval time.Duration
	out, in  stream

	mu     sync.Mutex
	paused bool
	leaked int // cleartext before the measurement began
}

// A stream is one direction of a flow. The flow's lock covers it.
type stream struct {
	sent      []time.Time
	delivered []bool
	newest    int // one more than the highest number delivered
	from      int // where the measurement begins
	silent    bool
}

// Loss is what a flow's meters read. Out is from its first endpoint to its second.
type Loss struct {
	Out, In int
	// Dark is how long the worse direction delivered nothing, all gaps together.
	Dark time.Duration
	// Cleartext counts the flow's datagrams that crossed the switch unencrypted.
	Cleartext int
}

func (l Loss) String() string {
	return fmt.Sprintf("lost %d out and %d in, dark %v, %d cleartext", l.Out, l.In, l.Dark.Round(time.Millisecond), l.Cleartext)
}

// Flow starts sending rate datagrams a second each way.
func (n *Net) Flow(a, b Endpoint, rate int) *Flow {
	n.t.Helper()
	n.flows++
	f := &Flow{net: n, id: n.flows, name: fmt.Sprint(a.addr, " to ", b.addr), interval: time.Second / time.Duration(rate)}
	connB := n.bind(b, netip.AddrPort{})
	connA := n.bind(a, netip.MustParseAddrPort(connB.LocalAddr().String()))
	done := make(chan struct{})
	n.t.Cleanup(func() { close(done) })
	go f.receive(connB, &f.out)
	go f.receive(connA, &f.in)
	go func() {
		tick := time.NewTicker(f.interval)
		defer tick.Stop()
		for {
			select {
			case <-done:
				return
			case <-tick.C:
				f.send(connA, connB, &f.out)
				f.send(connB, connA, &f.in)
			}
		}
	}()
	return f
}

func (n *Net) bind(e Endpoint, peer netip.AddrPort) (conn *net.UDPConn) {
	n.t.Helper()
	Must(n.t, e.ns.do(func() (err error) {
		local := net.UDPAddrFromAddrPort(netip.AddrPortFrom(e.addr, e.port))
		if e.connected {
			conn, err = net.DialUDP("udp", local, net.UDPAddrFromAddrPort(peer))
		} else {
			conn, err = net.ListenUDP("udp", local)
		}
		return err
	}))
	n.t.Cleanup(func() { conn.Close() })
	Must(n.t, forceReadBuffer(conn))
	return conn
}

func (f *Flow) send(from, to *net.UDPConn, s *stream) {
	f.mu.Lock()
	if f.paused || s.silent {
		f.mu.Unlock()
		return
	}
	number := len(s.sent)
	s.sent, s.delivered = append(s.sent, time.Now()), append(s.delivered, false)
	f.mu.Unlock()
	datagram := append(make([]byte, 0, datagramSize), marker...)
	datagram = binary.BigEndian.AppendUint32(datagram, f.id)
	datagram = binary.BigEndian.AppendUint32(datagram, uint32(number))
	// One that a policy refuses counts as lost.
	if from.RemoteAddr() != nil {
		_, _ = from.Write(datagram[:datagramSize])
	} else {
		_, _ = from.WriteTo(datagram[:datagramSize], to.LocalAddr())
	}
}

func (f *Flow) receive(conn *net.UDPConn, s *stream) {
	buf := make([]byte, datagramSize)
	for {
		if _, err := conn.Read(buf); errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			continue // a connected socket hears of ICMP errors
		}
		number := int(binary.BigEndian.Uint32(buf[len(marker)+4:]))
		f.mu.Lock()
		if binary.BigEndian.Uint32(buf[len(marker):]) == f.id && number < len(s.delivered) {
			s.delivered[number], s.newest = true, max(s.newest, number+1)
		}
		f.mu.Unlock()
	}
}

// Pause stops or resumes sending.
func (f *Flow) Pause(paused bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.paused = paused
}

// OutOnly stops the datagrams towards the first endpoint.
func (f *Flow) OutOnly() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.in.silent = true
}

// run is how many datagrams in a row show that a flow works, or that it doesn't.
const run = 5

// await waits until the last run of datagrams in each direction, all sent after the call, had the wanted fate.
func (f *Flow) await(delivered bool) {
	f.net.t.Helper()
	f.mu.Lock()
	starts := map[*stream]int{&f.out: len(f.out.sent), &f.in: len(f.in.sent)}
	f.mu.Unlock()
	Eventually(f.net.t, func() error {
		f.mu.Lock()
		defer f.mu.Unlock()
		for s, start := range starts {
			end := len(s.sent)
			if delivered {
				end = s.newest
			}
			ok := end-start >= run
			for i := end - run; ok && i < end; i++ {
				ok = s.delivered[i] == delivered
			}
			if !ok && !s.silent {
				return fmt.Errorf("flow %s: want delivered=%v; last delivered %d of %d out, %d of %d in",
					f.name, delivered, f.out.newest, len(f.out.sent), f.in.newest, len(f.in.sent))
			}
		}
		return nil
	})
}

// AwaitDark waits until nothing gets through either way.
func (f *Flow) AwaitDark() {
	f.net.t.Helper()
	f.await(false)
}

// AwaitOneWay waits until a run of datagrams has gone out, and fails if any has come in.
func (f *Flow) AwaitOneWay() {
	f.net.t.Helper()
	Eventually(f.net.t, func() error {
		f.mu.Lock()
		defer f.mu.Unlock()
		if f.out.newest < run || f.in.newest > 0 {
			return fmt.Errorf("flow %s: want it one-way; last delivered %d out, %d in", f.name, f.out.newest, f.in.newest)
		}
		return nil
	})
}

// Begin waits until the flow works through a tunnel, and sets its meters to zero.
func (f *Flow) Begin() *Flow {
	f.net.t.Helper()
	Eventually(f.net.t, func() error {
		if before := f.net.wire.cleartext(f.id); f.BeginInTheClear().leaked != before {
			return fmt.Errorf("flow %s is in the clear", f.name)
		}
		return nil
	})
	return f
}

// BeginInTheClear is Begin for a flow that needs no tunnel.
func (f *Flow) BeginInTheClear() *Flow {
	f.net.t.Helper()
	f.await(true)
	leaked := f.net.wire.cleartext(f.id)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.out.from, f.in.from, f.leaked = f.out.newest, f.in.newest, leaked
	return f
}

// Cleartext reads the wire's meter alone, without waiting for the flow to work.
func (f *Flow) Cleartext() int {
	f.net.t.Helper()
	leaked := f.net.wire.cleartext(f.id)
	f.mu.Lock()
	defer f.mu.Unlock()
	return leaked - f.leaked
}

// Measure waits until the flow works, and reads its meters.
func (f *Flow) Measure() Loss {
	f.net.t.Helper()
	f.await(true)
	loss := Loss{Cleartext: f.Cleartext()}
	f.mu.Lock()
	defer f.mu.Unlock()
	var darkOut, darkIn time.Duration
	loss.Out, darkOut = f.out.gaps(f.interval)
	loss.In, darkIn = f.in.gaps(f.interval)
	loss.Dark = max(darkOut, darkIn)
	return loss
}

// gaps counts the lost datagrams. A gap lasts from the sending of its first to one interval after its last.
func (s *stream) gaps(interval time.Duration) (lost int, dark time.Duration) {
	for i := s.from; i < s.newest; i++ {
		if s.delivered[i] {
			continue
		}
		lost++
		if i > s.from && !s.delivered[i-1] {
			dark += s.sent[i].Sub(s.sent[i-1])
		} else {
			dark += interval
		}
	}
	return lost, dark
}

// Delivered counts the datagrams that have arrived since the flow began, in both directions.
func (f *Flow) Delivered() (n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, delivered := range slices.Concat(f.out.delivered, f.in.delivered) {
		if delivered {
			n++
		}
	}
	return n
}

// Tunnelled counts the datagrams that have arrived since the flow began, and were not seen on the wire.
func (f *Flow) Tunnelled() int {
	delivered := f.Delivered()
	return max(0, delivered-f.net.wire.cleartext(f.id))
}

// A Tally is what became of the datagrams that were sent in some period, in both directions.
type Tally struct{ Sent, Delivered, Cleartext int }

// Timeline tallies n periods in a row.
func (f *Flow) Timeline(from time.Time, period time.Duration, n int) []Tally {
	f.net.t.Helper()
	leaked := f.net.wire.leaked(f.id)
	f.mu.Lock()
	defer f.mu.Unlock()
	tallies := make([]Tally, n)
	at := func(sent time.Time) *Tally {
		if i := int(sent.Sub(from) / period); !sent.Before(from) && i < n {
			return &tallies[i]
		}
		return &Tally{}
	}
	for _, s := range []*stream{&f.out, &f.in} {
		for i, sent := range s.sent {
			if at(sent).Sent++; s.delivered[i] {
				at(sent).Delivered++
			}
		}
	}
	for _, number := range leaked {
		at(f.out.sent[number]).Cleartext++
	}
	return tallies
}
