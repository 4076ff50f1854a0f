package whack

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A Call is a request whose reply may be still coming.
type Call struct {
	client *Client
	conn   *net.UnixConn
	detach func() bool
	ended  bool
}

// lull is how long a reply may pause before we ask whether pluto has moved on to other work.
const lull = 20 * time.Millisecond

// Begin sends a request, and returns once pluto has acted on it and was alive afterwards.
// All that pluto has said by then is in sink, which must neither block nor fail.
func (c *Client) Begin(ctx context.Context, r Request, sink io.Writer) (*Call, error) {
	call, err := c.send(ctx, r)
	if err != nil {
		return nil, err
	}
	_ = call.conn.SetReadDeadline(time.Now().Add(lull))
	err = call.copyTo(sink)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = call.copyUntilProbed(ctx, sink)
	}
	if err == nil && call.ended {
		err = call.confirm(ctx)
	}
	if err != nil {
		call.Close()
		return nil, err
	}
	return call, nil
}

// copyUntilProbed keeps reading while a probe waits its turn: pluto blocks on a reply that nobody reads.
func (call *Call) copyUntilProbed(ctx context.Context, sink io.Writer) error {
	_ = call.conn.SetReadDeadline(time.Time{})
	probed := make(chan error, 1)
	go func() {
		err := call.confirm(ctx)
		_ = call.conn.SetReadDeadline(time.Now())
		probed <- err
	}()
	err := call.copyTo(sink)
	if probeErr := <-probed; probeErr != nil {
		return probeErr
	}
	_ = call.conn.SetReadDeadline(time.Time{})
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	for err = nil; err == nil && !call.ended && call.readable(); {
		err = call.copyOnce(sink)
	}
	return err
}

func (call *Call) readable() (ready bool) {
	if raw, err := call.conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_, _, err := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
			ready = !errors.Is(err, unix.EAGAIN)
		})
	}
	return ready
}

func (call *Call) confirm(ctx context.Context) error {
	// Without a Protocol the request may have been a shutdown.
	if call.client.Protocol != nil && call.client.Probe(ctx) != nil {
		return ErrDied
	}
	return nil
}

// Ended reports whether Begin has already seen the whole reply.
func (call *Call) Ended() bool { return call.ended }

// Finish copies the rest of the reply to sink, and fails unless pluto outlived its end.
func (call *Call) Finish(ctx context.Context, sink io.Writer) error {
	if call.ended {
		return nil
	}
	if err := call.copyTo(sink); err != nil {
		return err
	}
	return call.confirm(ctx)
}

// Answer passes on what the user typed at one of pluto's prompts.
func (call *Call) Answer(typed []byte) error {
	_, err := call.conn.Write(typed)
	return err
}

// Close hangs up. Pluto carries on with the request.
func (call *Call) Close() {
	call.detach()
	call.conn.Close()
}

func (call *Call) copyTo(sink io.Writer) error {
	for !call.ended {
		if err := call.copyOnce(sink); err != nil {
			return err
		}
	}
	return nil
}

var buffers = sync.Pool{New: func() any { return new([16 << 10]byte) }}

func (call *Call) copyOnce(sink io.Writer) error {
	buf, _ := buffers.Get().(*[16 << 10]byte)
	defer buffers.Put(buf)
	n, err := call.conn.Read(buf[:])
	if n > 0 {
		call.client.hear()
		_, _ = sink.Write(buf[:n])
	}
	switch {
	case errors.Is(err, io.EOF):
		call.ended = true
		return nil
	case err == nil, errors.Is(err, os.ErrDeadlineExceeded):
		return err
	}
	return fmt.Errorf("%w: %w", ErrDied, err)
}
