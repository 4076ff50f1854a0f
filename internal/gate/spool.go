package gate

import (
	"bytes"
	"fmt"
	"io"
	"slices"
	"sync"

	"pluto-supervisor/internal/whack"
)

// spools are all clients' unread replies. Their lock covers each spool.
type spools struct {
	mu sync.Mutex
	// total is what they hold beyond each one's smallReply, and long has those that hold that much, the oldest first.
	total int
	long  []*spool
}

// A spool takes pluto's reply as fast as it comes, and holds it for the client.
type spool struct {
	all  *spools
	more chan struct{}

	data    []byte
	closed  bool
	failure error
}

func (all *spools) add() *spool { return &spool{all: all, more: make(chan struct{}, 1)} }

// hold replaces the spool's data, and keeps the count of all spools in step.
func (s *spool) hold(data []byte) {
	before, after := max(0, len(s.data)-smallReply), max(0, len(data)-smallReply)
	s.all.total += after - before
	s.data = data
	switch {
	case before == 0 && after > 0:
		s.all.long = append(s.all.long, s)
	case before > 0 && after == 0:
		s.all.long = slices.DeleteFunc(s.all.long, func(other *spool) bool { return other == s })
	}
}

// Write never blocks or fails. Past a limit, the reply that has lain unread for longest is dropped, and its flush says so.
func (s *spool) Write(p []byte) (int, error) {
	s.all.mu.Lock()
	defer s.all.mu.Unlock()
	if s.closed || s.failure != nil {
		return len(p), nil
	}
	s.hold(append(s.data, p...))
	if len(s.data) > MaxReply {
		s.fail(fmt.Errorf("more than %d MiB of the reply were left unread: read it as it comes, or send it to a file", MaxReply>>20))
	}
	for s.all.total > MaxBuffered {
		s.all.long[0].fail(fmt.Errorf("clients have left %d MiB of replies unread, and this one for longest: read it as it comes", MaxBuffered>>20))
	}
	s.announce()
	return len(p), nil
}

func (s *spool) fail(why error) {
	s.failure = why
	s.hold(nil)
	s.announce()
}

func (s *spool) announce() {
	select {
	case s.more <- struct{}{}:
	default:
	}
}

func (s *spool) reply() whack.Reply {
	s.all.mu.Lock()
	defer s.all.mu.Unlock()
	return whack.Reply(s.data)
}

func (s *spool) size() int {
	s.all.mu.Lock()
	defer s.all.mu.Unlock()
	return len(s.data)
}

// flush writes the whole lines that have come, so that an error line can always follow them; or with all set, everything.
func (s *spool) flush(w io.Writer, all bool) error {
	for buf := []byte(nil); ; {
		var err error
		if buf, err = s.takePacket(buf[:0], all); len(buf) == 0 {
			return err
		}
		if _, err := w.Write(buf); err != nil {
			return err
		}
	}
}

// takePacket moves the next lines to buf. That is a copy, so a client that stops reading keeps no dropped reply alive.
func (s *spool) takePacket(buf []byte, all bool) ([]byte, error) {
	const packet = 4000 // on a packet socket, whack reads no more at once
	s.all.mu.Lock()
	defer s.all.mu.Unlock()
	n := bytes.LastIndexByte(s.data[:min(len(s.data), packet)], '\n') + 1
	if n == 0 {
		n = bytes.IndexByte(s.data, '\n') + 1
	}
	if n == 0 && all {
		n = len(s.data)
	}
	buf = append(buf, s.data[:n]...)
	if n == len(s.data) {
		s.hold(nil)
	} else {
		s.hold(s.data[n:])
	}
	return buf, s.failure
}

// close frees the spool. It discards what comes later.
func (s *spool) close() {
	s.all.mu.Lock()
	defer s.all.mu.Unlock()
	s.closed = true
	s.hold(nil)
}
