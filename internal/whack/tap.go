package whack

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"strings"
)

// A Tap stands between pluto and the addconn that pluto forks to load its config, which would otherwise bypass us.
//
// Addconn connects anew for each request, to the path that pluto has bound. So pluto's socket gets a second name,
// and the tap takes the first. A tap that comes late misses some requests, which reach pluto as they always did.
type Tap struct {
	client   *Client
	bound    string
	listener net.Listener
}

// Tap takes over the path that pluto has bound, and needs the client's own Socket to be another name for it.
// Of each request, pluto gets what filter returns, or nothing for nil.
func (c *Client) Tap(ctx context.Context, bound string, filter func(Request) []byte) (*Tap, error) {
	t := &Tap{client: c, bound: bound}
	if err := t.alias(bound, c.Socket); err != nil {
		return nil, err
	}
	var err error
	if t.listener, err = net.Listen(c.Protocol.Network(), t.scratch()); err != nil {
		return nil, err
	}
	if err := os.Rename(t.scratch(), bound); err != nil {
		return nil, errors.Join(err, t.listener.Close())
	}
	go func() {
		for {
			conn, err := t.listener.Accept()
			if err != nil {
				return
			}
			t.relay(ctx, conn, filter)
		}
	}()
	return t, nil
}

// scratch is no longer than the client's path, and so fits a socket address.
func (t *Tap) scratch() string { return strings.TrimSuffix(t.client.Socket, "ctl") + "tmp" }

// alias makes name another name of the socket at path, in one step.
func (t *Tap) alias(path, name string) error {
	if err := os.Link(path, t.scratch()); err != nil {
		return err
	}
	return os.Rename(t.scratch(), name)
}

func (t *Tap) relay(ctx context.Context, conn net.Conn, filter func(Request) []byte) {
	defer conn.Close()
	buf := make([]byte, MaxRequest)
	n, err := conn.Read(buf) // a request is one write, and pluto too reads only once
	if err != nil {
		return
	}
	r, err := t.client.Protocol.Parse(buf[:n])
	if err == nil {
		if r.Bytes = filter(r); r.Bytes == nil {
			return
		}
	}
	call, err := t.client.send(ctx, r, false)
	if err != nil {
		return // addconn ends with its pluto
	}
	// Addconn would only print the reply to an add, which pluto has logged already. Without it, addconn prepares the next meanwhile.
	if r.Ops.Has(Add) {
		conn.Close()
		_ = call.copyAll(ctx, io.Discard)
		return
	}
	reply, _ := call.reply(ctx)
	for line := range strings.Lines(string(reply)) {
		_, _ = io.WriteString(conn, line)
	}
}

// Close gives pluto its path back.
func (t *Tap) Close() error {
	return errors.Join(t.alias(t.client.Socket, t.bound), t.listener.Close())
}
