package gate

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/whack"
)

// restrictMode sets the mode that bind will give the socket's file, so that it is never open to others.
func restrictMode(_, _ string, raw syscall.RawConn) error {
	var chmodErr error
	err := raw.Control(func(fd uintptr) { chmodErr = unix.Fchmod(int(fd), 0o700) })
	return errors.Join(err, chmodErr)
}

// A Client waits for the answer to its request, which is written to it.
type Client interface {
	io.Writer
	// Caller says who it is.
	Caller() Caller
	// Typed has what it sends after its request.
	Typed() <-chan []byte
	// Gone is closed soon after it has hung up. HungUp tells at once.
	Gone() <-chan struct{}
	HungUp() bool
	// Hurry limits the time in which it may take the rest of its answer.
	Hurry()
}

// A socketClient is one connection to the gate.
type socketClient struct {
	conn  *net.UnixConn
	raw   syscall.RawConn
	gone  chan struct{}
	typed chan []byte

	mu     sync.Mutex
	unread int // bytes that we have peeked at and left in the socket
}

func (c *socketClient) Write(p []byte) (int, error) { return c.conn.Write(p) }
func (c *socketClient) Typed() <-chan []byte        { return c.typed }
func (c *socketClient) Gone() <-chan struct{}       { return c.gone }

func (c *socketClient) Hurry() {
	_ = c.conn.SetWriteDeadline(time.Now().Add(sendLimit)) // a closed socket fails the write too
}

var peekBuffers = sync.Pool{New: func() any { return new([whack.MaxRequest]byte) }}

// peek copies what the client has sent, leaving it unread.
func peek(fd uintptr) ([]byte, error) {
	buf, _ := peekBuffers.Get().(*[whack.MaxRequest]byte)
	defer peekBuffers.Put(buf)
	n, _, err := unix.Recvfrom(int(fd), buf[:], unix.MSG_PEEK|unix.MSG_DONTWAIT)
	if err != nil {
		return nil, err
	}
	defer clear(buf[:n])
	return bytes.Clone(buf[:n]), nil
}

func polls(fd uintptr, event int16) bool {
	poll := []unix.PollFd{{Fd: int32(fd), Events: event}}
	for {
		if _, err := unix.Poll(poll, 0); !errors.Is(err, unix.EINTR) {
			return poll[0].Revents&event != 0
		}
	}
}

// awaitRequest waits until parse finds a whole request, or a wrong one. It gives io.EOF if the client has left.
func (c *socketClient) awaitRequest(limit time.Duration, parse func([]byte) (whack.Request, error)) (whack.Request, error) {
	var request whack.Request
	var parseErr error
	_ = c.conn.SetReadDeadline(time.Now().Add(limit))
	defer c.conn.SetReadDeadline(time.Time{}) //nolint:errcheck // a closed socket needs no deadline
	err := c.raw.Read(func(fd uintptr) bool {
		ended := polls(fd, unix.POLLRDHUP)
		data, _ := peek(fd)
		c.unread = len(data)
		request, parseErr = parse(data)
		switch {
		case len(data) == whack.MaxRequest:
			parseErr = fmt.Errorf("the request is longer than %d bytes", whack.MaxRequest-1)
		case ended && len(data) == 0:
			parseErr = io.EOF
		}
		return ended || !errors.Is(parseErr, whack.ErrIncomplete)
	})
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return request, fmt.Errorf("no whole request came within %v", limit)
	}
	return request, errors.Join(err, parseErr)
}

// watch follows the client after its request, until the connection closes.
func (c *socketClient) watch() {
	_ = c.raw.Read(func(fd uintptr) bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		// Reading what we had seen brings the new bytes to the front, and they stay unread in its place.
		for c.unread > 0 {
			if queued, err := unix.IoctlGetInt(int(fd), unix.SIOCINQ); err != nil || queued <= c.unread {
				break
			}
			c.consume(fd)
			data, _ := peek(fd)
			c.unread = len(data)
			select {
			case c.typed <- data:
			default: // nobody is prompting this much
			}
		}
		return polls(fd, unix.POLLHUP)
	})
	close(c.gone)
}

func (c *socketClient) consume(fd uintptr) {
	buf := make([]byte, c.unread)
	_, _, _ = unix.Recvfrom(int(fd), buf, unix.MSG_DONTWAIT)
	clear(buf)
	c.unread = 0
}

// succeed lets the client see a clean end of its answer, once the connection closes.
func (c *socketClient) succeed() {
	_ = c.raw.Control(func(fd uintptr) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.consume(fd)
	})
}

// fail tells the client why its connection is about to be reset.
func (c *socketClient) fail(why error) {
	c.Hurry()
	_, _ = io.WriteString(c.conn, string(whack.Line(whack.CodeClientProblem, "pluto-supervisor: "+why.Error())))
	if c.conn.LocalAddr().Network() == "unixpacket" {
		c.awaitReading()
	}
}

// awaitReading gives the client a moment to read what we have sent. On a packet socket, a reset overtakes whatever is unread.
func (c *socketClient) awaitReading() {
	const patience, pause = 250 * time.Millisecond, time.Millisecond
	for began := time.Now(); time.Since(began) < patience; time.Sleep(pause) {
		unread := 0
		_ = c.raw.Control(func(fd uintptr) { unread, _ = unix.IoctlGetInt(int(fd), unix.SIOCOUTQ) }) // a closed socket has nothing
		if unread == 0 {
			return
		}
	}
}

func (c *socketClient) HungUp() (gone bool) {
	err := c.raw.Control(func(fd uintptr) { gone = polls(fd, unix.POLLHUP) })
	return gone || err != nil
}

func (c *socketClient) Caller() (from Caller) {
	_ = c.raw.Control(func(fd uintptr) {
		if cred, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil && cred.Pid > 0 {
			from = Caller{Pid: int(cred.Pid), Args: proc.Args(int(cred.Pid))}
		}
	})
	// The pid is the client's only while the client is there.
	if c.HungUp() {
		from.Args = nil
	}
	return from
}
