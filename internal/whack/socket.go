package whack

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A socket is one connection to pluto.
//
// Pluto sends each line by itself, and waking a reader for each costs it more than the line did. So while a reply
// flows, the socket stays out of Go's poller and is read in batches. Only one that has to wait goes to the poller.
type socket struct {
	fd int
	// file has taken over fd, once it is set.
	file   *os.File
	detach func() bool
}

const (
	// lull is how long a reply may pause before we take pluto to be slow, or to have moved on to other work.
	lull = 20 * time.Millisecond
	// batch is less than pluto needs to fill its socket's buffer.
	batch = 300 * time.Microsecond
)

// dial connects and sends data in one write, since pluto reads once and waits for that with its whole event loop.
func dial(ctx context.Context, network, path string, data []byte) (*socket, error) {
	kind := unix.SOCK_STREAM
	if network == "unixpacket" {
		kind = unix.SOCK_SEQPACKET
	}
	fd, err := unix.Socket(unix.AF_UNIX, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	for err = ctx.Err(); err == nil; err = ctx.Err() {
		if err = unix.Connect(fd, &unix.SockaddrUnix{Name: path}); !errors.Is(err, unix.EAGAIN) { // pluto's backlog is five
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	if err == nil {
		err = unix.Send(fd, data, unix.MSG_NOSIGNAL) // a new socket's buffer has room for any request
	}
	if err != nil {
		unix.Close(fd)
		return nil, &os.PathError{Op: "connect", Path: path, Err: err}
	}
	return &socket{fd: fd}, nil
}

var buffers = sync.Pool{New: func() any { return new([16 << 10]byte) }}

// drain copies what has arrived. It returns io.EOF at the reply's end.
func drain(fd int, sink io.Writer) (copied bool, err error) {
	buf, _ := buffers.Get().(*[16 << 10]byte)
	defer buffers.Put(buf)
	for {
		switch n, err := unix.Read(fd, buf[:]); {
		case n > 0:
			_, _ = sink.Write(buf[:n])
			copied = true
		case err == nil:
			return copied, io.EOF
		case errors.Is(err, unix.EAGAIN):
			return copied, nil
		case !errors.Is(err, unix.EINTR):
			return copied, err
		}
	}
}

// A patience is how long we wait for the parts of a reply.
type patience struct {
	// end is until when the first read waits for the whole reply. As a time, it lets requests that are sent together share one wait.
	end time.Time
	// firstWord and nextWord are the longest pauses before and within the reply.
	firstWord, nextWord time.Duration
}

// copyFlowing copies the reply until it ends, which gives io.EOF, or pauses, which gives nil.
func (s *socket) copyFlowing(ctx context.Context, sink io.Writer, patience patience) error {
	await := func(event int16, limit time.Duration) (int, error) {
		timeout := unix.NsecToTimespec(limit.Nanoseconds())
		return unix.Ppoll([]unix.PollFd{{Fd: int32(s.fd), Events: event}}, &timeout, nil)
	}
	pause := patience.firstWord
	for ctx.Err() == nil {
		_, _ = await(unix.POLLRDHUP, max(batch, time.Until(patience.end))) // whatever it says, the read tells
		copied, err := drain(s.fd, sink)
		if err != nil {
			return err
		}
		if copied {
			pause = patience.nextWord
		} else if n, err := await(unix.POLLIN, pause); n == 0 && err == nil {
			s.file = os.NewFile(uintptr(s.fd), "pluto")
			s.detach = context.AfterFunc(ctx, func() { s.file.Close() })
			return nil
		}
	}
	return context.Cause(ctx)
}

// copyPaused copies the rest of a reply that has paused, until its end or the file's deadline.
// With only what is there set, it doesn't wait.
func (s *socket) copyPaused(sink io.Writer, onlyWhatIsThere bool) error {
	raw, err := s.file.SyscallConn()
	if err != nil {
		return err
	}
	var drainErr error
	err = raw.Read(func(fd uintptr) bool {
		_, drainErr = drain(int(fd), sink)
		return drainErr != nil || onlyWhatIsThere
	})
	return errors.Join(err, drainErr)
}

func (s *socket) close() {
	if s.file == nil {
		unix.Close(s.fd)
		s.fd = -1
		return
	}
	s.detach()
	s.file.Close()
}
