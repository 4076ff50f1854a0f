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

// A Client talks to one pluto process over its socket.
type Client struct {
	Protocol *Protocol
	Install  libreswan.Install
	Socket   string
	// Running, which may be nil, reports that pluto's process has not begun to exit. It saves a probe after each request.
	Running func() bool

	prompts atomic.Int32

	mu    sync.Mutex
	heard time.Time
	// ofClients and ofOurs are the last requests.
	ofClients, ofOurs []sent
	pinned            *os.File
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

// Lives implements Pluto.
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

// A sent is a request that pluto has got.
type sent struct {
	time time.Time
	text string
}

// Recent lists, by time, operation and name, the clients' last requests, and our own last few that changed something.
func (c *Client) Recent() (lines []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	all := slices.Concat(c.ofClients, c.ofOurs)
	slices.SortStableFunc(all, func(a, b sent) int { return a.time.Compare(b.time) })
	for _, s := range all {
		lines = append(lines, s.time.Format("15:04:05.000 ")+s.text)
	}
	return lines
}

func (c *Client) note(r Request, byClient bool) {
	const keptOfClients, keptOfOurs = 16, 4
	c.mu.Lock()
	defer c.mu.Unlock()
	if byClient {
		c.ofClients = append(c.ofClients[max(0, len(c.ofClients)-keptOfClients+1):], sent{time.Now(), fmt.Sprintf("%.200s", r)})
	} else if r.Ops.Has(Changes) {
		c.ofOurs = append(c.ofOurs[max(0, len(c.ofOurs)-keptOfOurs+1):], sent{time.Now(), fmt.Sprintf("%.200s (by the supervisor)", r)})
	}
}

func (c *Client) send(ctx context.Context, r Request, byClient bool) (*Call, error) {
	socket, err := dial(ctx, c.Protocol.Network(), c.path(), r.Bytes)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnsent, err)
	}
	c.note(r, byClient)
	return &Call{client: c, socket: socket, mayPrompt: !r.Ops.Has(listsStrangers), patience: patienceFor(r, byClient)}, nil
}

func patienceFor(r Request, byClient bool) patience {
	// The replies to these are a few lines, which are read together.
	soon := time.Now().Add(lull)
	switch {
	case !byClient && r.Ops == Initiate:
		return patience{end: soon, firstWord: time.Second} // Libreswan 4 may never end this one
	case !byClient && r.Ops.Has(Add|Route|Initiate):
		return patience{end: soon, firstWord: lull, nextWord: lull}
	}
	return patience{firstWord: lull, nextWord: lull}
}

// Do sends a request that pluto answers at once, and returns the reply.
// A pluto that dies ends a reply in the same way: where that matters, use Begin, or Probe afterwards.
func (c *Client) Do(ctx context.Context, r Request) (Reply, error) {
	call, err := c.send(ctx, r, false)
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

// DoAll implements Pluto. It keeps the next requests in pluto's backlog, so that pluto never waits for us.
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
			call, err := c.send(ctx, r, false)
			if err != nil {
				return err
			}
			calls = append(calls, call)
		}
		read := calls[0].reply
		if r := requests[i]; r.Ops == Initiate {
			read = func(ctx context.Context) (Reply, error) { return calls[0].startOfReply(ctx, r) }
		}
		reply, err := read(ctx)
		if calls = calls[1:]; err != nil {
			return err
		}
		answered(i, reply)
	}
	return nil
}

// Whack implements Pluto.
func (c *Client) Whack(ctx context.Context, args ...string) (string, error) {
	return c.Install.Reaper.Run(ctx, c.Install.Whack, append(c.Install.SocketArgs(c.path()), args...)...)
}

func (c *Client) ask(ctx context.Context, op Op) (Reply, error) {
	return c.Do(ctx, c.Protocol.Request(op, "", ""))
}

// Probe implements Pluto.
func (c *Client) Probe(ctx context.Context) error {
	return checkProbe(c.ask(ctx, BriefStatus))
}

func checkProbe(reply Reply, err error) error {
	if err == nil && !strings.Contains(string(reply), "IKE SAs:") {
		err = ErrDied
	}
	return err
}

// List implements Pluto.
func (c *Client) List(ctx context.Context, op Op) (Listing, error) {
	listing, err := ReadListing(ctx, op, c.ask)
	if err == nil {
		err = c.Probe(ctx)
	}
	return listing, err
}

// Submit implements Pluto.
func (c *Client) Submit(ctx context.Context, r Request) (Reply, error) {
	call, err := c.send(ctx, r, false)
	if err != nil {
		return "", err
	}
	return call.startOfReply(ctx, r)
}

// startOfReply returns once pluto has acted on a request of our own, and discards what it says later.
func (call *Call) startOfReply(ctx context.Context, r Request) (Reply, error) {
	var reply strings.Builder
	// An initiate of ours changes no intent, so it doesn't matter whether pluto outlives it. Any reply shows that pluto has got to it.
	// A probe for each would double the requests of a recovery.
	if err := call.awaitAction(ctx, r, &reply, r.Ops == Initiate); err != nil {
		return "", err
	}
	if call.ended {
		call.Close()
		return Reply(reply.String()), nil
	}
	go func() {
		defer call.Close()
		_ = call.copyRest(io.Discard) // if we hung up instead, pluto would log an error for each line
	}()
	return Reply(reply.String()), nil
}
