package whack

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/proc"
)

// Errors of a Client. After ErrUnsent pluto has certainly not seen the request; after ErrDied it may have.
var (
	ErrUnsent = errors.New("pluto is not accepting requests")
	ErrDied   = errors.New("pluto ended before it had answered")
)

// IsShortage reports whether a request failed for our own lack of descriptors, memory or processes, which says nothing about pluto.
func IsShortage(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return slices.Contains([]unix.Errno{unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.ENOBUFS, unix.EAGAIN}, errno)
}

// A Client talks to one pluto process. Every method returns when its context ends.
type Client struct {
	// Protocol may be nil. Our own requests then fork the installed whack.
	Protocol *Protocol
	Install  libreswan.Install
	Socket   string
	// Running, which may be nil, reports that pluto's process has not begun to exit. It saves a probe after each request.
	Running func() bool

	prompts atomic.Int32

	mu     sync.Mutex
	heard  time.Time
	recent []string
	pinned *os.File
}

// Pin keeps pluto's socket within our reach until unpin is called, even if its file is removed. Pluto would never make another.
func (c *Client) Pin() (unpin func(), err error) {
	file, err := os.OpenFile(c.Socket, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	if !proc.SameFile(proc.PathOf(file), c.Socket) {
		file.Close()
		return nil, errors.New("/proc belongs to another PID namespace")
	}
	c.setPinned(file)
	return func() {
		c.setPinned(nil)
		file.Close()
	}, nil
}

func (c *Client) setPinned(file *os.File) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pinned = file
}

// path leads to pluto's socket.
func (c *Client) path() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.pinned == nil {
		return c.Socket
	}
	return proc.PathOf(c.pinned)
}

// Lives reports whether pluto's process is known not to be on its way out.
func (c *Client) Lives() bool { return c.Running != nil && c.Running() }

// Heard is when pluto last said anything.
func (c *Client) Heard() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.heard
}

func (c *Client) hear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.heard = time.Now()
}

// Recent lists the last requests but probes, by time, operation and name.
func (c *Client) Recent() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.recent)
}

func (c *Client) note(r Request) {
	const kept = 16
	if r.Ops.Has(BriefStatus | ProcessStatus) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.recent = append(c.recent[max(0, len(c.recent)-kept+1):], fmt.Sprintf("%s %.200s", time.Now().Format("15:04:05.000"), r))
}

func (c *Client) send(ctx context.Context, r Request) (*Call, error) {
	socket, err := dial(ctx, c.Protocol.Network(), c.path(), r.Bytes)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnsent, err)
	}
	c.note(r)
	return &Call{client: c, socket: socket}, nil
}

// Do sends a request that pluto answers at once, and returns the reply.
// A pluto that dies ends a reply in the same way: where that matters, use Begin, or Probe afterwards.
func (c *Client) Do(ctx context.Context, r Request) (Reply, error) {
	if r.Bytes == nil {
		return c.fork(ctx, r)
	}
	call, err := c.send(ctx, r)
	if err != nil {
		return "", err
	}
	return call.reply(ctx)
}

func (call *Call) reply(ctx context.Context) (Reply, error) {
	var reply strings.Builder
	err := call.copyAll(ctx, &reply)
	return Reply(reply.String()), err
}

// DoAll is Do for many requests, in their order. It keeps the next ones in pluto's backlog, so that pluto never waits for us.
func (c *Client) DoAll(ctx context.Context, requests []Request, answered func(i int, reply Reply)) error {
	const ahead = 4
	var calls []*Call
	defer func() {
		for _, call := range calls {
			call.Close()
		}
	}()
	for i := range requests {
		for _, r := range requests[i+len(calls) : min(i+ahead, len(requests))] {
			call, err := c.send(ctx, r)
			if err != nil {
				return err
			}
			calls = append(calls, call)
		}
		reply, err := calls[0].reply(ctx)
		if calls = calls[1:]; err != nil {
			return err
		}
		answered(i, reply)
	}
	return nil
}

// fork is Do without a Protocol.
func (c *Client) fork(ctx context.Context, r Request) (Reply, error) {
	args := strings.Fields(commands[r.Ops])
	if at := slices.Index(args, sampleName); at >= 0 {
		args[at] = r.Name
	}
	out, err := c.Whack(ctx, args...)
	// Whack fails in the same way whether pluto refuses a request or is not there. Only a probe tells which.
	if failure, ok := errors.AsType[*proc.Failure](err); ok && r.Ops.Has(Changes) && c.Probe(ctx) == nil {
		return Line(CodeClientProblem, failure.Error()), nil
	}
	if err != nil {
		return "", fmt.Errorf("%w: %w", ErrUnsent, err)
	}
	c.hear()
	return Reply(out), nil
}

// Whack runs the installed whack against this pluto, for the rare request that calibration doesn't cover.
func (c *Client) Whack(ctx context.Context, args ...string) (string, error) {
	return c.Install.Reaper.Run(ctx, c.Install.Whack, append([]string{"--ctlsocket", c.path()}, args...)...)
}

// Ask is Do for one of our own requests.
func (c *Client) Ask(ctx context.Context, op Op, name string) (Reply, error) {
	return c.Do(ctx, c.Protocol.Request(op, name, ""))
}

// Probe succeeds if pluto's event loop runs. Pluto serves requests one by one, so it has then acted on all earlier ones.
func (c *Client) Probe(ctx context.Context) error {
	reply, err := c.Ask(ctx, BriefStatus, "")
	if err == nil && !strings.Contains(string(reply), "IKE SAs:") {
		err = ErrDied
	}
	return err
}

// List reads pluto's states, and with Status for op its connections too. It fails rather than return a part.
func (c *Client) List(ctx context.Context, op Op) (Listing, error) {
	reply, err := c.Ask(ctx, op, "")
	if err == nil {
		err = c.Probe(ctx)
	}
	return ParseListing(reply), err
}

// Submit sends a request of our own that pluto may go on answering for long, and returns the start of the reply.
func (c *Client) Submit(ctx context.Context, r Request) (Reply, error) {
	if r.Bytes == nil {
		return c.fork(ctx, r)
	}
	var reply strings.Builder
	call, err := c.Begin(ctx, r, &reply)
	if err != nil {
		return "", err
	}
	go func() {
		defer call.Close()
		_ = call.Finish(ctx, io.Discard) // if we hung up instead, pluto would log an error for each line
	}()
	return Reply(reply.String()), nil
}
