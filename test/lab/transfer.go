package lab

import (
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"
)

// A Transfer sends as much as it can over one TCP connection, until its test ends.
type Transfer struct {
	net *Net

	mu sync.Mutex
	// received is when the receiver last got something, and longest is the longest wait for that since Begin.
	received time.Time
	longest  time.Duration
}

// Transfer starts one.
func (n *Net) Transfer(from, to Endpoint) *Transfer {
	n.t.Helper()
	var listener net.Listener
	Must(n.t, to.ns.do(func() (err error) {
		listener, err = net.Listen("tcp", netip.AddrPortFrom(to.addr, to.port).String())
		return err
	}))
	defer listener.Close()
	var sender net.Conn
	Must(n.t, from.ns.do(func() (err error) {
		dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: from.addr.AsSlice()}, Deadline: Deadline()}
		sender, err = dialer.Dial("tcp", listener.Addr().String())
		return err
	}))
	n.t.Cleanup(func() { sender.Close() })
	receiver, err := listener.Accept()
	Must(n.t, err)
	n.t.Cleanup(func() { receiver.Close() })
	transfer := &Transfer{net: n, received: time.Now()}
	go sendZeros(sender)
	go transfer.receive(receiver)
	return transfer
}

func sendZeros(conn net.Conn) {
	zeros := make([]byte, 64<<10)
	for {
		if _, err := conn.Write(zeros); err != nil {
			return
		}
	}
}

func (t *Transfer) receive(conn net.Conn) {
	buf := make([]byte, 64<<10)
	for {
		if _, err := conn.Read(buf); err != nil {
			return
		}
		t.mu.Lock()
		t.longest, t.received = max(t.longest, time.Since(t.received)), time.Now()
		t.mu.Unlock()
	}
}

// Begin starts a measurement, once the transfer is under way.
func (t *Transfer) Begin() {
	t.net.t.Helper()
	t.LongestStall()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.longest = 0
}

// LongestStall waits for more data, and returns the longest time without any since Begin.
func (t *Transfer) LongestStall() (longest time.Duration) {
	t.net.t.Helper()
	asked := time.Now()
	Eventually(t.net.t, func() error {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.received.Before(asked) {
			return errors.New("the transfer has stalled")
		}
		longest = t.longest
		return nil
	})
	return longest
}
