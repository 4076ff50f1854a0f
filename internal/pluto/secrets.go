package pluto

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
)

// Pluto forgets all the keys that it has before it reads its secrets. So it is not told to while they look like an accident.

var errOpenForWriting = errors.New("open for writing: let it finish")

// A secretsReading is what the files were like when pluto read them.
type secretsReading struct {
	tree     *libreswan.Tree
	stamp    string
	contents map[string]libreswan.Content
	// A gateway that has only certificates may never have a main file.
	hasRoot bool
	// lost says which keys pluto did not get.
	lost error
}

func readingOf(tree *libreswan.Tree) secretsReading {
	_, err := os.Stat(tree.Root)
	return secretsReading{tree: tree, stamp: tree.Stamp(), contents: tree.Contents(), hasRoot: !errors.Is(err, fs.ErrNotExist)}
}

// emptiedSince fails if a file that had keys or includes has nothing at all now.
func (r secretsReading) emptiedSince(before secretsReading) error {
	for _, file := range slices.Sorted(maps.Keys(r.contents)) {
		if r.contents[file] == libreswan.Blank && before.contents[file] == libreswan.Filled {
			return fmt.Errorf(`%s is empty, as after a write that was cut short: write it again; to remove its keys, put a comment in it or run "ipsec whack --rereadsecrets"`, file)
		}
	}
	return nil
}

// accidentSince fails if a file has been emptied, or the main one has gone.
func (r secretsReading) accidentSince(before secretsReading) error {
	if before.hasRoot && !r.hasRoot {
		return fmt.Errorf("%s is missing: put it back", r.tree.Root)
	}
	return r.emptiedSince(before)
}

// lastSecrets has the last reading, from one pluto to the next. Any goroutine may call it.
type lastSecrets struct {
	mu      sync.Mutex
	reading secretsReading
}

func (l *lastSecrets) get() secretsReading {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.reading
}

func (l *lastSecrets) set(reading secretsReading) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.reading = reading
}

// checkForRestart fails if the next pluto would not start on the running one's secrets, or would lack the keys of an emptied file.
func (l *lastSecrets) checkForRestart(ctx context.Context) error {
	last := l.get()
	if last.tree == nil {
		return nil
	}
	awaitWhole(ctx, last.tree)
	return errors.Join(last.tree.Check(), readingOf(last.tree).emptiedSince(last))
}

// secretFiles are a real pluto's Secrets.
type secretFiles struct {
	log      hclog.Logger
	problem  func(status.ProblemCode, error)
	pluto    whack.Pluto
	protocol *whack.Protocol
	tree     *libreswan.Tree
	follower *watch.Follower
	last     *lastSecrets
	// known is the stamp of the last change that has been dealt with, and changed that of the last which AwaitChange has seen.
	known, changed string
}

// newSecretFiles comes just before pluto's start.
func newSecretFiles(config Config, tree *libreswan.Tree, pluto whack.Pluto, protocol *whack.Protocol) *secretFiles {
	before, now := config.lastSecrets.get(), readingOf(tree)
	now.lost = errors.Join(garbledSecrets(tree)...)
	if now.stamp == before.stamp {
		now.lost = before.lost
	} else if err := now.emptiedSince(before); err != nil {
		now.lost = fmt.Errorf("the last pluto has ended, and this one lacks some of its keys, because %w", err)
	}
	config.lastSecrets.set(now)
	config.Problem(status.ProblemSecrets, now.lost)
	return &secretFiles{
		log: config.Log, problem: config.Problem, pluto: pluto, protocol: protocol,
		tree: tree, follower: config.Watcher.Follow(tree), last: config.lastSecrets, known: now.stamp,
	}
}

func (s *secretFiles) Check() error {
	before, now := s.last.get(), readingOf(s.tree)
	if watch.BeingWritten(s.tree) { // which will pass, and so is no problem
		return fmt.Errorf("a process has %s, or a file that it includes, %w", s.tree.Root, errOpenForWriting)
	}
	if err := errors.Join(s.tree.Check(), now.accidentSince(before)); err != nil {
		s.problem(status.ProblemSecrets, fmt.Errorf("pluto keeps the secrets that it has, because %w", err))
		return err
	}
	// The caller may now have pluto listen, and so read the files.
	before.contents, before.hasRoot = now.contents, now.hasRoot
	s.last.set(before)
	s.problem(status.ProblemSecrets, before.lost)
	return nil
}

func (s *secretFiles) NoteReply(reply whack.Reply) (skipped []error) {
	if !hasReadSecrets(reply) {
		return nil
	}
	checked, now := s.last.get(), readingOf(s.tree)
	// An accident since the check must not pass for what pluto was meant to have, or the next check would find nothing wrong.
	if now.accidentSince(checked) != nil {
		now = checked
	}
	return s.noteReading(now, reply)
}

func (s *secretFiles) NoteClientsReply(reply whack.Reply) {
	if hasReadSecrets(reply) {
		s.noteReading(readingOf(s.tree), reply)
	}
}

func (s *secretFiles) noteReading(now secretsReading, reply whack.Reply) (skipped []error) {
	skipped = append(garbledSecrets(s.tree), skippedSecrets(reply)...)
	now.lost = errors.Join(skipped...)
	s.last.set(now)
	s.problem(status.ProblemSecrets, now.lost)
	return skipped
}

func (s *secretFiles) AwaitChange(ctx context.Context) (changed bool) {
	s.changed, changed = s.follower.Await(ctx, s.known)
	return changed
}

// Reread leaves the change unknown unless it succeeds, so that it comes round again.
func (s *secretFiles) Reread(ctx context.Context) error {
	refusal := s.Check()
	// The wait for the gate's turn may have been long.
	if s.tree.Stamp() != s.changed || errors.Is(refusal, errOpenForWriting) {
		return nil
	}
	if refusal == nil {
		s.log.Info("the secrets have changed", "request", whack.RereadSecrets.String())
		reply, err := s.pluto.Submit(ctx, s.protocol.Request(whack.RereadSecrets, "", ""))
		if err != nil {
			return err
		}
		s.NoteReply(reply)
	}
	s.known = s.changed
	return nil
}
