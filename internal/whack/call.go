package whack

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"
)

// A Call is a Client's Exchange.
type Call struct {
	client *Client
	socket *socket
	// patience is for the start of the reply.
	patience patience
	// spoke is set once the reply has begun.
	spoke, ended bool
	// mayPrompt is not set for a listing, in which the words of a prompt are a stranger's.
	mayPrompt bool
	// prompted is set while the last that pluto said is a prompt, and onPrompt, which may be nil, is called when it has said one.
	prompted bool
	onPrompt func()
	prompt   prompt
}

// Begin implements Pluto.
func (c *Client) Begin(ctx context.Context, r Request, sink io.Writer) (Exchange, error) {
	call, err := c.send(ctx, r, true)
	if err == nil {
		err = call.awaitAction(ctx, r, sink, false)
	}
	if err != nil {
		return nil, err
	}
	return call, nil
}

// awaitAction copies the reply until pluto is known to have acted on the request, and to have been alive afterwards.
// With anyReplyWillDo, a reply that has begun or ended is proof enough. After an error the call is closed.
func (call *Call) awaitAction(ctx context.Context, r Request, sink io.Writer, anyReplyWillDo bool) error {
	err := call.note(call.socket.copyFlowing(ctx, call.hearing(sink), call.patience))
	switch {
	case err != nil:
	case anyReplyWillDo && (call.spoke || call.ended) && !call.prompted:
	case call.ended:
		err = call.client.outlived(ctx, r)
	case call.prompted: // which proves as much as a probe would, and no probe gets past it
		call.prompt.open(call.client, call.socket.file)
	default:
		err = call.copyUntilProbed(ctx, sink)
	}
	if err != nil {
		call.Close()
	}
	return err
}

// outlived fails if it may have been pluto's own end that has just ended its reply to r.
func (c *Client) outlived(ctx context.Context, r Request) error {
	// These end when pluto returns from them, or else with the process. Others can be let go by a pluto on its way out.
	const immediate = Add | Replace | Delete | Key | Route | Unroute | Listen | Status | ShowStates | TrafficStatus | BriefStatus | ConnectionStatus
	if r.Ops != 0 && r.Ops&^immediate == 0 && c.Lives() {
		return nil
	}
	return c.confirm(ctx)
}

// confirm fails unless pluto is still there. It has acted on a request by now, so a probe that we can't send is no reason to give up.
func (c *Client) confirm(ctx context.Context) error {
	if !c.Protocol.Calibrated() {
		return nil // the request may have been a shutdown
	}
	err := c.Probe(ctx)
	for IsShortage(err) {
		time.Sleep(lull)
		err = cmp.Or(ctx.Err(), c.Probe(ctx))
	}
	if err != nil {
		return ErrDied
	}
	return nil
}

// copyUntilProbed keeps reading while a probe waits its turn: pluto blocks on a reply that nobody reads.
func (call *Call) copyUntilProbed(ctx context.Context, sink io.Writer) error {
	file := call.socket.file
	probeCtx, stopProbe := context.WithCancel(ctx)
	defer stopProbe()
	call.onPrompt = stopProbe
	probed := make(chan error, 1)
	go func() {
		err := call.client.confirm(probeCtx)
		_ = file.SetReadDeadline(time.Now())
		probed <- err
	}()
	err := call.note(call.socket.copyPaused(call.hearing(sink), false))
	if probeErr := <-probed; probeErr != nil && !call.prompted {
		return probeErr
	}
	_ = file.SetReadDeadline(time.Time{})
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = call.note(call.socket.copyPaused(call.hearing(sink), true))
	}
	if err == nil && call.ended {
		err = call.client.confirm(ctx)
	}
	return err
}

// Ended implements Exchange.
func (call *Call) Ended() bool { return call.ended }

// Finish implements Exchange.
func (call *Call) Finish(ctx context.Context, sink io.Writer) error {
	if call.ended {
		return nil
	}
	if err := call.copyRest(sink); err != nil {
		return err
	}
	return call.client.confirm(ctx)
}

// copyRest copies what follows a pause in the reply, to its end.
func (call *Call) copyRest(sink io.Writer) error {
	if call.ended {
		return nil
	}
	return call.note(call.socket.copyPaused(call.hearing(sink), false))
}

// Answer implements Exchange.
func (call *Call) Answer(typed []byte) error {
	call.prompt.close(call.client)
	_, err := call.socket.file.Write(typed)
	return err
}

// Close implements Exchange.
func (call *Call) Close() {
	call.prompt.close(call.client)
	call.socket.close()
}

// copyAll copies the whole reply, however long it takes, and hangs up.
func (call *Call) copyAll(ctx context.Context, sink io.Writer) error {
	defer call.Close()
	if err := call.note(call.socket.copyFlowing(ctx, call.hearing(sink), call.patience)); err != nil {
		return err
	}
	return call.copyRest(sink)
}

// note takes in why the copying has stopped.
func (call *Call) note(err error) error {
	if call.ended = errors.Is(err, io.EOF); call.ended {
		return nil
	}
	if err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrDied, err)
}

func (call *Call) hearing(sink io.Writer) io.Writer { return listener{call, sink} }

// A listener tells the client whenever pluto speaks, and notes its prompts.
type listener struct {
	call *Call
	sink io.Writer
}

func (l listener) Write(p []byte) (int, error) {
	call := l.call
	call.client.hear()
	call.spoke = true
	call.prompted = call.mayPrompt && endsInPrompt(p)
	// Until the reply pauses there is no file, and Begin sees to the prompt.
	if call.prompted && call.socket.file != nil {
		call.prompt.open(call.client, call.socket.file)
		if call.onPrompt != nil {
			call.onPrompt()
		}
	}
	return l.sink.Write(p)
}
