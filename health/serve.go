package health

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
)

// MaxConnections is how many clients one listener serves at once. They must not use up the descriptors that the gate needs.
const MaxConnections = 64

// Serve answers on listener, for at most limit clients at once, until stop is called.
func Serve(listener net.Listener, handler http.Handler, limit int, log hclog.Logger) (stop func()) {
	clients := &crowd{limit: limit}
	server := &http.Server{
		Handler: handler, ConnState: clients.note, ReadTimeout: 5 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 5 * time.Second,
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, seatKey{}, seat{clients, conn})
		},
		MaxHeaderBytes: 16 << 10, ErrorLog: log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Warn}),
	}
	go func() { _ = server.Serve(listener) }() // it ends only with stop
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = cmp.Or(server.Shutdown(ctx), server.Close())
	}
}

// A crowd is a server's connections. When it is full, the oldest that awaits no order makes room for the next: the other routes
// answer from memory, so such a connection is one that stalls. If the newcomer had to wait instead, stallers could fail the liveness probe at will.
type crowd struct {
	limit int

	mu      sync.Mutex
	members []member // the oldest first
}

type member struct {
	conn  net.Conn
	since time.Time
	// awaitsOrder is set from when it has asked for a restart or a reload until it has been sent the answer.
	awaitsOrder bool
}

// A seat is one connection's place in its crowd. A request has it in its context.
type seat struct {
	crowd *crowd
	conn  net.Conn
}

type seatKey struct{}

// admitOrder lets a request wait for its answer for as long as that takes. If too many do so already, it refuses the request.
func admitOrder(w http.ResponseWriter, r *http.Request) (admitted bool) {
	if s, ok := r.Context().Value(seatKey{}).(seat); ok && !s.crowd.noteOrder(s.conn) {
		http.Error(w, "too many restarts and reloads are waiting already: try again", http.StatusServiceUnavailable)
		return false
	}
	_ = http.NewResponseController(w).SetWriteDeadline(time.Time{}) // fails only if the client has gone
	return true
}

// noteOrder leaves half of the places to the probes.
func (c *crowd) noteOrder(conn net.Conn) (admitted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	orders := 0
	for _, m := range c.members {
		if m.awaitsOrder {
			orders++
		}
	}
	at := c.find(conn)
	if at < 0 || orders >= max(1, c.limit/2) {
		return false
	}
	c.members[at].awaitsOrder = true
	return true
}

func (c *crowd) find(conn net.Conn) int {
	return slices.IndexFunc(c.members, func(m member) bool { return m.conn == conn })
}

// leastStay is time enough to be served, so that a burst of proper clients queues instead of driving each other out.
const leastStay = 100 * time.Millisecond

// note follows the connections. The server accepts no other until it has returned for a new one.
func (c *crowd) note(conn net.Conn, state http.ConnState) {
	if state == http.StateNew {
		for !c.tryAdd(conn) {
			time.Sleep(leastStay / 20)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch at := c.find(conn); {
	case at < 0:
	case state == http.StateIdle:
		c.members[at].awaitsOrder = false
	case state == http.StateClosed:
		c.members = slices.Delete(c.members, at, at+1)
	}
}

func (c *crowd) tryAdd(conn net.Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Where the limit is one, an order can have the only place. The newcomer then gets another.
	oldest := slices.IndexFunc(c.members, func(m member) bool { return !m.awaitsOrder })
	if len(c.members) >= c.limit && oldest >= 0 {
		if time.Since(c.members[oldest].since) < leastStay {
			return false
		}
		c.members[oldest].conn.Close()
		c.members = slices.Delete(c.members, oldest, oldest+1)
	}
	c.members = append(c.members, member{conn: conn, since: time.Now()})
	return true
}
