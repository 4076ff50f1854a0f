package whack

import (
	"context"
	"io"
)

// Pluto is one running pluto, as its control socket shows it. Every method returns when its context ends.
// A Client implements it for a calibrated build, and a Forking for any other.
type Pluto interface {
	// Begin sends a client's request, and returns once pluto has acted on it and was alive afterwards.
	// All that pluto has said by then is in sink, which must neither block nor fail.
	Begin(ctx context.Context, r Request, sink io.Writer) (Exchange, error)
	// Submit is Begin for a request of our own. It returns the start of the reply, and discards the rest.
	Submit(ctx context.Context, r Request) (Reply, error)
	// DoAll sends requests that pluto answers at once, in their order. A pluto that dies ends a reply like any other, so a Probe must follow.
	// Of an initiate it gives the start of the reply, as Submit does.
	DoAll(ctx context.Context, requests []Request, answered func(i int, reply Reply)) error
	// Whack runs the installed whack, for the rare request that calibration doesn't cover.
	Whack(ctx context.Context, args ...string) (string, error)
	// List reads pluto's states, and with Status for op its connections too. It fails rather than return a part.
	List(ctx context.Context, op Op) (Listing, error)
	// Probe succeeds if pluto's event loop runs. Pluto serves requests one by one, so it has then acted on all earlier ones.
	Probe(ctx context.Context) error
	// Lives reports whether pluto's process is known not to be on its way out.
	Lives() bool
}

// An Exchange is a request that pluto has acted on, and whose reply may be still coming.
type Exchange interface {
	// Ended reports whether Begin has already seen the whole reply.
	Ended() bool
	// Finish copies the rest of the reply to sink, and fails unless pluto outlived its end.
	Finish(ctx context.Context, sink io.Writer) error
	// Answer passes on what the user typed at one of pluto's prompts.
	Answer(typed []byte) error
	// Close hangs up. Pluto carries on with the request.
	Close()
}
