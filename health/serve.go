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
		MaxHeaderBytes: 16 << 10, ErrorLog: log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Warn}),
	}
	go func() { _ = server.Serve(listener) }() // it ends only with stop
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = cmp.Or(server.Shutdown(ctx), server.Close())
	}
}

// A crowd is a server's connections. When it is full, the oldest makes room for the next: the routes answer from memory,
// so an old connection is one that stalls. If the newcomer had to wait instead, stallers could fail the liveness probe at will.
type crowd struct {
	limit int

	mu      sync.Mutex
	members []member // the oldest first
}

type member struct {
	conn  net.Conn
	since time.Time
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
	if state == http.StateClosed {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.members = slices.DeleteFunc(c.members, func(m member) bool { return m.conn == conn })
	}
}

func (c *crowd) tryAdd(conn net.Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.members) >= c.limit {
		if time.Since(c.members[0].since) < leastStay {
			return false
		}
		c.members[0].conn.Close()
		c.members = slices.Delete(c.members, 0, 1)
	}
	c.members = append(c.members, member{conn, time.Now()})
	return true
}
