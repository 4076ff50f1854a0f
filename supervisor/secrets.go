package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
)

// secretFiles are one pluto's secrets. Once that runs, they are for whoever has the gate's turn.
type secretFiles struct {
	tree *libreswan.Tree
	// firstStamp is theirs from just before pluto's start.
	firstStamp string
	// rootExisted is set once the main file has been seen. A gateway that has only certificates may never have one.
	rootExisted bool
}

// noteStart comes just before pluto's start.
func (s *secretFiles) noteStart() {
	s.firstStamp = s.tree.Stamp()
	s.rootExisted = !s.rootIsMissing()
}

func (s *secretFiles) rootIsMissing() bool {
	_, err := os.Stat(s.tree.Root)
	return errors.Is(err, fs.ErrNotExist)
}

// checkReadable fails if pluto would lose keys by reading its secrets now: it forgets all that it has before it reads.
func (s *secretFiles) checkReadable() error {
	s.tree.Stamp() // which finds the includes
	missing := s.rootIsMissing()
	if missing && s.rootExisted {
		return fmt.Errorf("%s is missing: put it back", s.tree.Root)
	}
	s.rootExisted = !missing
	if watch.BeingWritten(s.tree) {
		return fmt.Errorf("a process has %s, or a file that it includes, open for writing: let it finish", s.tree.Root)
	}
	return nil
}

// watchSecrets has pluto reread its secrets whenever they have changed and are whole.
func (l *life) watchSecrets(ctx context.Context) {
	follower := l.watcher.Follow(l.secrets.tree)
	defer follower.Close()
	for known := l.secrets.firstStamp; ; {
		stamp, ok := follower.Await(ctx, known)
		if !ok {
			return
		}
		_ = l.gate.Exclusive(ctx, func() error { // without success the change stays unknown, and comes round again
			// The wait for our turn may have been long.
			if l.secrets.tree.Stamp() != stamp || watch.BeingWritten(l.secrets.tree) {
				return nil
			}
			err := l.rereadSecrets(ctx)
			if err == nil {
				known = stamp
			}
			return err
		})
	}
}

func (l *life) rereadSecrets(ctx context.Context) error {
	if err := l.secrets.checkReadable(); err != nil {
		l.Log.Warn("pluto keeps the secrets that it has", "reason", err)
		return nil
	}
	l.Log.Info("the secrets have changed", "request", whack.RereadSecrets.String())
	_, err := l.client.Submit(ctx, l.client.Protocol.Request(whack.RereadSecrets, "", ""))
	if l.addresses.awaited.Load() {
		l.resurvey.send() // an address may have been held back until the secrets were whole
	}
	return err
}
