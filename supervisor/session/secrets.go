package session

import (
	"context"
	"io"
	"strings"

	"pluto-supervisor/internal/pluto"
	"pluto-supervisor/internal/whack"
)

func (s *Session) followSecrets(ctx context.Context) {
	secrets := s.start.Process.Secrets()
	for secrets.AwaitChange(ctx) {
		err := s.config.Exclusive(ctx, func() error { return secrets.Reread(ctx) })
		if err != nil && ctx.Err() == nil {
			s.config.Log.Warn("pluto may not have reread its secrets; trying again", "error", err)
		}
		if s.config.Inbox.watchingHost.Load() {
			s.config.Inbox.poll.Send() // an address may have been held back until the secrets were whole
		}
	}
}

// clientsPluto is pluto as the gate gets it. A client that has pluto read its secrets means them as they are, even if it has emptied them.
// So from then on they are no accident to guard against.
type clientsPluto struct {
	whack.Pluto
	secrets pluto.Secrets
}

// Begin goes by the reply, since calibration doesn't know every request that reads the secrets, and on the basic tier knows none.
func (p clientsPluto) Begin(ctx context.Context, r whack.Request, sink io.Writer) (whack.Exchange, error) {
	mayRead := r.Name == "" && (r.Ops == 0 || r.Ops.Has(whack.RereadSecrets|whack.Listen))
	if !mayRead {
		return p.Pluto.Begin(ctx, r, sink)
	}
	var reply strings.Builder
	exchange, err := p.Pluto.Begin(ctx, r, io.MultiWriter(sink, &reply))
	if err == nil {
		p.secrets.NoteClientsReply(whack.Reply(reply.String()))
	}
	return exchange, err
}
