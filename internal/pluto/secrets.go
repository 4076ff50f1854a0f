package pluto

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
)

// secretFiles are a real pluto's Secrets.
type secretFiles struct {
	log      hclog.Logger
	pluto    whack.Pluto
	protocol *whack.Protocol
	tree     *libreswan.Tree
	follower *watch.Follower
	// known is the stamp of what pluto has, and changed that of the last change which AwaitChange has seen.
	known, changed string
	// rootExisted is set once the main file has been seen. A gateway that has only certificates may never have one.
	rootExisted bool
}

// newSecretFiles comes just before pluto's start.
func newSecretFiles(config Config, tree *libreswan.Tree, pluto whack.Pluto, protocol *whack.Protocol) *secretFiles {
	s := &secretFiles{log: config.Log, pluto: pluto, protocol: protocol, tree: tree, follower: config.Watcher.Follow(tree), known: tree.Stamp()}
	s.rootExisted = !s.rootIsMissing()
	return s
}

func (s *secretFiles) rootIsMissing() bool {
	_, err := os.Stat(s.tree.Root)
	return errors.Is(err, fs.ErrNotExist)
}

// Check is needed because pluto forgets all the keys that it has before it reads.
func (s *secretFiles) Check() error {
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

func (s *secretFiles) AwaitChange(ctx context.Context) (changed bool) {
	s.changed, changed = s.follower.Await(ctx, s.known)
	return changed
}

// Reread leaves the change unknown unless it succeeds, so that it comes round again.
func (s *secretFiles) Reread(ctx context.Context) (whack.Reply, error) {
	// The wait for the gate's turn may have been long.
	if s.tree.Stamp() != s.changed || watch.BeingWritten(s.tree) {
		return "", nil
	}
	if err := s.Check(); err != nil {
		s.log.Warn("pluto keeps the secrets that it has", "reason", err)
		s.known = s.changed
		return "", nil
	}
	s.log.Info("the secrets have changed", "request", whack.RereadSecrets.String())
	reply, err := s.pluto.Submit(ctx, s.protocol.Request(whack.RereadSecrets, "", ""))
	if err == nil {
		s.known = s.changed
	}
	return reply, err
}
