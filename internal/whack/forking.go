package whack

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"pluto-supervisor/internal/proc"
)

// Forking talks to a pluto whose protocol is a Relay. Clients' bytes are relayed as they are, and each request of our own forks whack.
type Forking struct {
	// Relay has the socket.
	Relay *Client
}

// Begin implements Pluto.
func (f Forking) Begin(ctx context.Context, r Request, sink io.Writer) (Exchange, error) {
	return f.Relay.Begin(ctx, r, sink)
}

// Submit implements Pluto.
func (f Forking) Submit(ctx context.Context, r Request) (Reply, error) {
	args := strings.Fields(commands[r.Ops])
	if f.Relay.Protocol.Lacks(r.Ops) {
		args = strings.Fields(commands[Status]) // which has all that the shorter listings have
	}
	if at := slices.Index(args, sampleName); at >= 0 {
		args[at] = r.Name
	}
	out, err := f.Whack(ctx, args...)
	// Whack fails in the same way whether pluto refuses a request or is not there. Only a probe tells which.
	if failure, ok := errors.AsType[*proc.Failure](err); ok && r.Ops.Has(Changes) && f.Probe(ctx) == nil {
		return Line(CodeClientProblem, failure.Error()), nil
	}
	if err != nil {
		return "", fmt.Errorf("%w: %w", ErrUnsent, err)
	}
	f.Relay.hear()
	return Reply(out), nil
}

// DoAll implements Pluto.
func (f Forking) DoAll(ctx context.Context, requests []Request, answered func(i int, reply Reply)) error {
	for i, r := range requests {
		reply, err := f.Submit(ctx, r)
		if err != nil {
			return err
		}
		answered(i, reply)
	}
	return nil
}

// Whack implements Pluto.
func (f Forking) Whack(ctx context.Context, args ...string) (string, error) {
	return f.Relay.Whack(ctx, args...)
}

// List implements Pluto.
func (f Forking) List(ctx context.Context, op Op) (Listing, error) {
	ask := func(ctx context.Context, op Op) (Reply, error) { return f.Submit(ctx, Request{Ops: op}) }
	listing, err := ReadListing(ctx, op, ask)
	if err == nil {
		err = f.Probe(ctx)
	}
	return listing, err
}

// Probe implements Pluto.
func (f Forking) Probe(ctx context.Context) error {
	reply, err := f.Submit(ctx, Request{Ops: BriefStatus})
	// Openswan counts no SAs. Every status of its has the options for debugging.
	if err == nil && f.Relay.Protocol.Lacks(BriefStatus) && strings.Contains(string(reply), "000 debug") {
		return nil
	}
	return checkProbe(reply, err)
}

// Lives implements Pluto.
func (f Forking) Lives() bool { return f.Relay.Lives() }
