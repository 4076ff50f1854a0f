package gate

import (
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"pluto-supervisor/internal/whack"
)

var errHungUp = errors.New("the client hung up")

// An exchange is one client's request on its way.
type exchange struct {
	client  Client
	place   *place
	request whack.Request
	from    Caller
	arrived time.Time
	spool   *spool
	stream  *stream
	// Once pluto has the request: when it got it, the call, and the mode in which that was.
	sent time.Time
	call whack.Exchange
	mode *mode
}

// serve deals with one connection to the gate.
func (g *Gate) serve(conn *net.UnixConn, place *place) {
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return
	}
	c := &socketClient{conn: conn, raw: raw, gone: make(chan struct{}), typed: make(chan []byte, 4)}
	limit := sendLimit
	if !place.admitted {
		limit = g.places.refusalWait()
	}
	request, err := c.awaitRequest(limit, g.parse)
	// A shutdown needs no turn with pluto, and is the operator's way out of a crowd.
	if isShutdown := err == nil && request.Ops.Has(whack.Shutdown); !place.admitted && !isShutdown {
		c.fail(fmt.Errorf("%d clients are connected, which is the limit: try again", cap(g.places.admitted)))
		return
	}
	if errors.Is(err, io.EOF) {
		return
	}
	arrived := time.Now()
	if err == nil {
		go c.watch()
		err = g.answer(c, place, request)
	}
	g.Owner.Observe(request.Ops.Main(), time.Since(arrived), err != nil)
	switch {
	case err == nil:
		c.succeed()
	case c.HungUp():
		g.Log.Debug("a client left without its answer", "request", request.String())
	default:
		g.Log.Warn("a request failed", "request", request.String(), "error", err)
		c.fail(err)
	}
}

func (g *Gate) parse(data []byte) (whack.Request, error) {
	request, err := g.protocol.Load().Parse(data)
	if m := g.current(); m.session != nil {
		return m.session.Vet(m.ctx, request, err)
	}
	return request, err
}

// Answer serves a whole request of a client that has come by another way than the gate's socket.
func (g *Gate) Answer(client Client, request whack.Request) error {
	place := g.places.next()
	defer place.leave()
	return g.answer(client, place, request)
}

func (g *Gate) answer(client Client, place *place, request whack.Request) error {
	x := &exchange{client: client, place: place, request: request, arrived: time.Now(), spool: g.spools.add()}
	defer func() { x.spool.close() }()
	x.place.moveToWaiting() // without a place there, it is served all the same as long as that takes no waiting
	if x.request.Ops.Has(whack.Shutdown) {
		_, err := io.WriteString(client, string(g.Owner.Shutdown(x.request)))
		return err
	}
	if x.request.Ops.Has(whack.Add | whack.Key | whack.Debug | whack.Set) {
		x.from = client.Caller()
	}
	err := g.dispatch(x)
	if !x.place.moveToWaiting() {
		client.Hurry()
	}
	x.endStream()
	if err == nil && x.call != nil {
		err = g.follow(x)
	}
	if err == nil {
		err = x.spool.flush(client, true)
	}
	// This comes last, so that a full disk keeps nothing from pluto, and none of pluto's answer from the client.
	if err == nil && x.request.Ops.Has(whack.Changes) {
		err = g.Owner.Stored()
	}
	return err
}

// dispatch waits for the request's turn and for a pluto, and has the request carried out.
func (g *Gate) dispatch(x *exchange) error {
	// A request that was with two plutos when they died may be what kills them.
	const attempts = 2
	turn, leave := g.lineUp()
	defer leave()
	queued, tries := false, 0
	for spent := (*mode)(nil); ; {
		m := g.current()
		usable := m != spent && (m.session != nil || m.refusal != nil)
		if queued = queued || !usable; queued && x.client.HungUp() {
			return errHungUp
		}
		if turn != nil || !usable {
			got, err := g.wait(x, m, turn, usable)
			if err != nil {
				return err
			}
			if got {
				turn = nil
			}
			continue
		}
		err := g.persist(x, m)
		switch {
		case errors.Is(err, whack.ErrDied):
			// If nothing was relayed, then nothing was recorded either, and the next pluto is built from the ledger: it has not seen this.
			if tries++; tries == attempts || x.request.Ops.Main() == 0 || x.stream != nil {
				return err
			}
		case !errors.Is(err, whack.ErrUnsent):
			return err
		}
		if m.ctx.Err() == nil && m.session.Pluto().Lives() {
			return fmt.Errorf("pluto is running, but the request failed: %w: try again", err)
		}
		spent = m
		x.spool.close()
		x.spool = g.spools.add()
	}
}

// persist is attempt, which it repeats for a moment if pluto did not get the request. After a failure it returns only once
// a pluto that was dying has had time to end, so that the caller can tell whether there will be a next one to wait for.
func (g *Gate) persist(x *exchange, m *mode) error {
	const patience, pause = time.Second, 20 * time.Millisecond
	err := g.attempt(x, m)
	for began := time.Now(); time.Since(began) < patience && (errors.Is(err, whack.ErrUnsent) || errors.Is(err, whack.ErrDied)); {
		select {
		case <-m.ctx.Done():
			return err
		case <-time.After(pause):
		}
		if errors.Is(err, whack.ErrUnsent) {
			err = g.attempt(x, m)
		}
	}
	return err
}

// wait returns when it has got the turn, or when there is reason to look at the gate again.
func (g *Gate) wait(x *exchange, m *mode, turn <-chan struct{}, usable bool) (bool, error) {
	var expired <-chan time.Time
	var gone <-chan struct{}
	if !usable {
		g.mu.Lock()
		left := g.QueueTimeout - min(time.Since(g.progress), time.Since(x.arrived))
		g.mu.Unlock()
		if left <= 0 {
			return false, fmt.Errorf("pluto's recovery has made no progress for %v: see pluto-supervisor status", g.QueueTimeout)
		}
		expired, gone = time.After(left), x.client.Gone()
	}
	select {
	case <-turn:
		return true, nil
	case <-m.ctx.Done():
	case <-expired:
	case <-gone:
	}
	return false, nil
}

func (g *Gate) attempt(x *exchange, m *mode) error {
	g.inUse.RLock()
	defer g.inUse.RUnlock()
	if m.ctx.Err() != nil {
		return whack.ErrUnsent
	}
	if m.refusal != nil {
		if reply, done := g.Owner.Offline(x.request); done {
			_, _ = x.spool.Write([]byte(reply))
			return nil
		}
		return errors.New(m.refusal.Error()) // as text: what it wraps is not this request's fate
	}
	// The request may have waited through an upgrade.
	if protocol := m.session.Protocol(); !protocol.Understands(x.request) {
		if x.request.Ops != whack.Status || !protocol.Calibrated() {
			return fmt.Errorf("%w, which has started since: send it again", whack.ErrForeign)
		}
		x.request = protocol.Request(whack.Status, "", "")
	}
	changes := x.request.Ops.Has(whack.Changes)
	if changes {
		reply, err := m.session.Prepare(m.ctx, x.request)
		if reply != "" || err != nil {
			_, _ = x.spool.Write([]byte(reply))
			return err
		}
	}
	var sink io.Writer = x.spool
	if !changes { // of those, the client must hear nothing before the Session has
		sink = streamingSink{x}
	}
	sent := time.Now()
	call, err := m.session.Pluto().Begin(m.ctx, x.request, sink)
	if err != nil {
		g.Progress() // the wait for the next pluto starts now
		return err
	}
	if changes {
		m.session.Commit(m.ctx, x.request, x.from, x.spool.reply())
	}
	if call.Ended() {
		call.Close()
	} else {
		x.sent, x.call, x.mode = sent, call, m
	}
	return nil
}

// follow relays a reply that goes on after pluto has acted on the request, and the answers to its prompts.
func (g *Gate) follow(x *exchange) error {
	if !x.place.waiting {
		return g.leaveToPluto(x)
	}
	finished := make(chan error, 1)
	go func() {
		defer x.call.Close()
		finished <- x.call.Finish(x.mode.ctx, x.spool)
	}()
	var release <-chan time.Time
	if x.request.Ops.Has(whack.Async) {
		release = time.After(g.RequestTimeout - time.Since(x.sent))
	}
	for {
		if err := x.spool.flush(x.client, false); err != nil {
			x.call.Close()
			return err
		}
		select {
		case <-x.spool.more:
		case typed := <-x.client.Typed():
			_ = x.call.Answer(typed) // a pluto that is gone shows in finished
			clear(typed)
		case <-x.client.Gone():
			x.call.Close()
			return errHungUp
		case err := <-finished:
			// The ledger has an asynchronous initiate by now, and the next pluto will be told.
			// And a plain relay can't tell a shutdown from a crash.
			if err != nil && !x.request.Ops.Has(whack.Async) && x.mode.session.Protocol().Calibrated() {
				return errors.Join(x.spool.flush(x.client, false), whack.ErrDied)
			}
			return nil
		case <-release:
			g.track(&Unanswered{Request: x.request, Since: x.sent}, finished, x.place.handOver())
			return nil
		}
	}
}

// leaveToPluto ends an exchange that has no place to wait in. Pluto has acted on its request, and carries on with that.
func (g *Gate) leaveToPluto(x *exchange) error {
	x.call.Close()
	if x.request.Ops.Has(whack.Async) {
		return nil
	}
	full := fmt.Errorf("pluto is at work on the request, but %d clients are waiting for it already, which is the limit: follow it in the status", cap(g.places.waiting))
	return errors.Join(x.spool.flush(x.client, false), full)
}

// track remembers a request until pluto has finished with it. 4.6 to 4.15 may never finish with an initiate.
func (g *Gate) track(u *Unanswered, finished <-chan error, place *place) {
	g.Log.Warn("pluto accepted an asynchronous request and is still at it; releasing the client", "request", u.Request.String())
	g.mu.Lock()
	g.unanswered[u] = true
	g.mu.Unlock()
	go func() {
		defer place.leave()
		if err := <-finished; err != nil {
			g.Log.Debug("a request has ended with its pluto", "request", u.Request.String())
		}
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.unanswered, u)
	}()
}
