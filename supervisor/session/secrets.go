package session

import (
	"context"
	"errors"
	"fmt"

	"pluto-supervisor/health"
	"pluto-supervisor/internal/whack"
)

func (s *Session) followSecrets(ctx context.Context) {
	secrets := s.start.Process.Secrets()
	for secrets.AwaitChange(ctx) {
		err := s.config.Exclusive(ctx, func() error {
			reply, err := secrets.Reread(ctx)
			if reply != "" {
				s.config.Report.Problem(health.ProblemSecrets, errors.Join(badSecrets(reply)...))
			}
			return err
		})
		if err != nil && ctx.Err() == nil {
			s.config.Log.Warn("pluto may not have reread its secrets; trying again", "error", err)
		}
		if s.config.Inbox.watchingHost.Load() {
			s.config.Inbox.survey.Send() // an address may have been held back until the secrets were whole
		}
	}
}

// reloadSecrets fails if pluto can't be reached.
func (s *Session) reloadSecrets(ctx context.Context) (refusals []health.Refusal, err error) {
	if err := s.start.Process.Secrets().Check(); err != nil {
		return Refused(fmt.Errorf("pluto keeps the secrets that it has, because %w", err)).Refused, nil
	}
	reply, err := s.submit(ctx, whack.RereadSecrets, "")
	if err != nil {
		return nil, err
	}
	bad := badSecrets(reply)
	s.config.Report.Problem(health.ProblemSecrets, errors.Join(bad...))
	for _, err := range bad {
		refusals = append(refusals, Refused(err).Refused...)
	}
	return refusals, nil
}

func badSecrets(reply whack.Reply) (bad []error) {
	for _, place := range reply.BadSecrets() {
		bad = append(bad, fmt.Errorf(`%s: pluto can't read this secret: "ipsec whack --rereadsecrets" says why`, place))
	}
	return bad
}
