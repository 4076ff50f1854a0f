// Package gate serves the control socket that clients know as pluto's.
//
// Invariants:
//   - Requests reach pluto one at a time, and the Session hears of them in the same order.
//   - A client hears of success only once what its request has changed is stored.
//   - Pluto never waits for a client: it gets whole requests, and its replies are buffered.
//   - The last of a client's bytes stay unread until its answer is whole. Closing a socket with unread data resets
//     it, so whatever goes wrong, the death of this process included, the client fails and sees no silent end.
package gate

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/whack"
)

// A Caller is the process that sent a request. Args is nil and Pid zero if it is in another PID namespace.
type Caller struct {
	Pid  int
	Args []string
}

// An Owner is what the gate needs whether or not there is a pluto.
type Owner interface {
	// Offline carries out a request while there is no pluto, if it can, and says what to answer. It is called for one request at a time.
	Offline(r whack.Request) (reply whack.Reply, done bool)
	// Stored fails if a change that has been carried out would be lost with this process.
	Stored() error
	// Shutdown stops the supervisor, and returns pluto's last words once that is done.
	Shutdown(r whack.Request) whack.Reply
	// Observe reports a finished request.
	Observe(op whack.Op, took time.Duration, failed bool)
}

// A Session is a pluto that is ready, and keeps track of what it is told. Prepare and Commit are called for one request at a time.
type Session interface {
	Pluto() whack.Pluto
	Protocol() *whack.Protocol
	// Vet may refuse a request that parsed as r, err.
	Vet(ctx context.Context, r whack.Request, err error) (whack.Request, error)
	// Prepare comes before a request that changes something, and may answer it in pluto's place.
	Prepare(ctx context.Context, r whack.Request) (whack.Reply, error)
	// Commit comes after pluto has acted on such a request, and before the client hears of it.
	Commit(ctx context.Context, r whack.Request, from Caller, reply whack.Reply)
}

// Config is what a Gate needs.
type Config struct {
	Owner Owner
	Log   hclog.Logger
	// RequestTimeout is how long an accepted asynchronous request may hold its client.
	RequestTimeout time.Duration
	// QueueTimeout is how long a request may wait for a recovery that makes no progress.
	QueueTimeout time.Duration
	// Descriptors is how many the gate may use. With fewer than its full limits need, it lowers those.
	Descriptors int
}

// A Gate starts out queueing.
type Gate struct {
	Config
	places   places
	spools   spools
	protocol atomic.Pointer[whack.Protocol]
	inUse    sync.RWMutex // read-held while a request is between pluto and the Session

	mu         sync.Mutex
	listener   *net.UnixListener
	last       chan struct{} // closed when the last in line has had its turn
	mode       *mode
	progress   time.Time
	unanswered map[*Unanswered]bool
}

// A mode is one period of the gate's life: open if it has a session, refusing if it has a refusal, else queueing.
type mode struct {
	session Session
	refusal error
	ctx     context.Context //nolint:containedctx // it ends with the mode
	end     context.CancelFunc
}

// Unanswered is an asynchronous request that pluto accepted and has not finished answering.
type Unanswered struct {
	Request whack.Request
	Since   time.Time
}

// New makes a gate.
func New(config Config) *Gate {
	g := &Gate{Config: config, places: newPlaces(config.Descriptors), last: make(chan struct{}), unanswered: map[*Unanswered]bool{}}
	close(g.last)
	g.Queue()
	return g
}

// Listen makes sure that the gate listens at path, with protocol's type of socket, and returns the socket.
// It takes on inherited, which may be nil, if that fits.
func (g *Gate) Listen(path string, protocol *whack.Protocol, inherited net.Listener) (*net.UnixListener, error) {
	g.protocol.Store(protocol)
	g.mu.Lock()
	defer g.mu.Unlock()
	fits := func(l net.Listener) bool {
		_, err := os.Lstat(path)
		return err == nil && l.Addr().Network() == protocol.Network() && l.Addr().String() == path
	}
	if g.listener != nil {
		if fits(g.listener) {
			return g.listener, nil
		}
		g.listener.Close()
	}
	listener, ok := inherited.(*net.UnixListener)
	if !ok || !fits(listener) {
		var err error
		if listener, err = ListenPrivate(protocol.Network(), path); err != nil {
			return nil, err
		}
	}
	listener.SetUnlinkOnClose(false)
	g.listener = listener
	go g.accept(listener)
	return listener, nil
}

func (g *Gate) accept(listener *net.UnixListener) {
	for {
		place := g.places.next()
		conn, err := listener.AcceptUnix()
		if err != nil {
			place.leave()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			g.Log.Warn("can't accept a client; trying again", "error", err)
			time.Sleep(time.Second)
			continue
		}
		place.admit()
		go func() {
			defer place.leave()
			g.serve(conn, place)
		}()
	}
}

func (g *Gate) enter(next mode) {
	next.ctx, next.end = context.WithCancel(context.Background())
	g.mu.Lock()
	last := g.mode
	g.mode = &next
	g.mu.Unlock()
	if last != nil {
		last.end()
	}
	g.inUse.Lock()
	defer g.inUse.Unlock()
}

func (g *Gate) current() *mode {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.mode
}

// Open lets requests through to a session's pluto.
func (g *Gate) Open(session Session) {
	g.Progress()
	g.enter(mode{session: session})
}

// Queue makes requests wait. When it returns, no earlier request will be committed any more.
func (g *Gate) Queue() { g.enter(mode{}) }

// Refuse fails requests at once, but for those that the Owner can carry out offline.
func (g *Gate) Refuse(why error) { g.enter(mode{refusal: why}) }

// Progress tells waiting requests that the recovery is getting somewhere.
func (g *Gate) Progress() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.progress = time.Now()
}

// lineUp takes the next place in the line for pluto. It is the caller's turn from the closing of turn until it calls leave.
func (g *Gate) lineUp() (turn <-chan struct{}, leave func()) {
	done := make(chan struct{})
	g.mu.Lock()
	defer g.mu.Unlock()
	turn, g.last = g.last, done
	return turn, func() {
		select {
		case <-turn:
			close(done)
		default:
			go func() {
				<-turn
				close(done)
			}()
		}
	}
}

// Exclusive runs f while no client's request is with pluto.
func (g *Gate) Exclusive(ctx context.Context, f func() error) error {
	turn, leave := g.lineUp()
	defer leave()
	select {
	case <-turn:
		return f()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// Unanswered lists the requests whose clients were released.
func (g *Gate) Unanswered() []Unanswered {
	g.mu.Lock()
	defer g.mu.Unlock()
	var all []Unanswered
	for u := range g.unanswered {
		all = append(all, *u)
	}
	return all
}

// Close stops listening, and gives the clients a moment to take their answers.
func (g *Gate) Close() {
	g.mu.Lock()
	if g.listener != nil {
		g.listener.Close()
	}
	g.mu.Unlock()
	for deadline := time.Now().Add(time.Second); !g.places.empty() && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
}

// ListenPrivate replaces whatever is at path with a socket that only our own user can reach.
func ListenPrivate(network, path string) (*net.UnixListener, error) {
	if err := os.RemoveAll(path); err != nil {
		return nil, err
	}
	config := net.ListenConfig{Control: restrictMode}
	listener, err := config.Listen(context.Background(), network, path)
	if err != nil {
		return nil, fmt.Errorf("making a control socket: %w", err)
	}
	unixListener, _ := listener.(*net.UnixListener)
	unixListener.SetUnlinkOnClose(false)
	return unixListener, nil
}
