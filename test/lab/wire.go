package lab

import (
	"bytes"
	"encoding/binary"
	"errors"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// wire sees every frame that enters the switch.
type wire struct {
	t  testing.TB
	fd int

	mu     sync.Mutex
	closed bool
	leaks  map[uint32][]int // the datagrams' numbers, by flow
	seen   map[[8]byte]bool
	reused int
}

func watchWire(ns *netns) *wire {
	ns.t.Helper()
	w := &wire{t: ns.t, leaks: map[uint32][]int{}, seen: map[[8]byte]bool{}}
	Must(ns.t, ns.do(func() (err error) {
		const allProtocols = unix.ETH_P_ALL << 8 // in network byte order
		w.fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, allProtocols)
		return err
	}))
	Must(ns.t, errors.Join(
		unix.SetsockoptInt(w.fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64<<20),
		unix.SetsockoptInt(w.fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1)))
	ns.t.Cleanup(func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.closed = true
		unix.Close(w.fd)
	})
	// Reading in batches costs the emulated CPU far less than waking for each frame.
	go func() {
		for w.drain() {
			time.Sleep(250 * time.Millisecond)
		}
	}()
	return w
}

// drain inspects the frames that have arrived, and reports whether the wire is still there.
func (w *wire) drain() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	buf := make([]byte, 2048)
	for !w.closed {
		n, err := unix.Read(w.fd, buf)
		if err != nil {
			return true
		}
		w.inspect(buf[:n])
	}
	return false
}

func (w *wire) inspect(packet []byte) {
	if _, rest, found := bytes.Cut(packet, []byte(marker)); found && len(rest) >= 8 {
		// An ICMP error quotes the datagram that caused it, and is no second leak.
		if packet[0]>>4 != 4 || packet[9] != unix.IPPROTO_ICMP {
			flow := binary.BigEndian.Uint32(rest)
			w.leaks[flow] = append(w.leaks[flow], int(binary.BigEndian.Uint32(rest[4:])))
		}
	}
	if len(packet) >= 28 && packet[0] == 0x45 && packet[9] == unix.IPPROTO_ESP {
		spiAndSequence := [8]byte(packet[20:28])
		if w.seen[spiAndSequence] {
			w.reused++
		}
		w.seen[spiAndSequence] = true
	}
}

func (w *wire) cleartext(flow uint32) int {
	w.t.Helper()
	return len(w.leaked(flow))
}

func (w *wire) leaked(flow uint32) []int {
	w.t.Helper()
	w.drain()
	stats, err := unix.GetsockoptTpacketStats(w.fd, unix.SOL_PACKET, unix.PACKET_STATISTICS)
	Must(w.t, err)
	if stats.Drops > 0 {
		w.t.Fatalf("the cleartext meter missed %d frames", stats.Drops)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.leaks[flow]
}

// ReusedSequenceNumbers counts the plain IPv4 ESP packets whose SPI and sequence number had crossed the switch before.
func (n *Net) ReusedSequenceNumbers() int {
	n.wire.drain()
	n.wire.mu.Lock()
	defer n.wire.mu.Unlock()
	return n.wire.reused
}

// forceReadBuffer keeps a starved receiver from losing what the tunnel delivered.
func forceReadBuffer(conn syscall.Conn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var setErr error
	err = raw.Control(func(fd uintptr) { setErr = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 8<<20) })
	return errors.Join(err, setErr)
}
