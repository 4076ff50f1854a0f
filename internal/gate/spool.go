package gate

import (
	"bytes"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"pluto-supervisor/internal/whack"
)

// A spool takes pluto's reply as fast as it comes, and holds it for the client.
type spool struct {
	total *atomic.Int64 // of all spools, beyond each one's smallReply
	more  chan struct{}

	mu      sync.Mutex
	data    []byte
	held    int // data, and what flush is writing
	closed  bool
	failure error
}

func newSpool(total *atomic.Int64) *spool {
	return &spool{total: total, more: make(chan struct{}, 1)}
}

// hold changes the count of held bytes, and returns that of all spools.
func (s *spool) hold(n int) int64 {
	change := max(0, s.held+n-smallReply) - max(0, s.held-smallReply)
	s.held += n
	return s.total.Add(int64(change))
}

// Write never blocks or fails. Past a limit it drops what it has, and flush says so.
func (s *spool) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || s.failure != nil {
		return len(p), nil
	}
	s.data = append(s.data, p...)
	if total := s.hold(len(p)); s.held > MaxReply {
		s.failure = fmt.Errorf("the reply is longer than %d MiB", MaxReply>>20)
	} else if total > MaxBuffered && s.held > smallReply {
		s.failure = fmt.Errorf("clients have left %d MiB of replies unread: end those that have stopped reading", MaxBuffered>>20)
	}
	if s.failure != nil {
		s.drop()
	}
	select {
	case s.more <- struct{}{}:
	default:
	}
	return len(p), nil
}

func (s *spool) drop() {
	s.hold(-len(s.data))
	s.data = nil
}

func (s *spool) reply() whack.Reply {
	s.mu.Lock()
	defer s.mu.Unlock()
	return whack.Reply(s.data)
}

// flush writes the whole lines that have come, so that an error line can always follow them; or with all set, everything.
func (s *spool) flush(w io.Writer, all bool) error {
	s.mu.Lock()
	out, err := s.data, s.failure
	if !all {
		out = out[:bytes.LastIndexByte(out, '\n')+1]
	}
	s.data = bytes.Clone(s.data[len(out):])
	s.mu.Unlock()
	const packet = 4000 // on a packet socket, whack reads no more at once
	for rest := out; err == nil && len(rest) > 0; {
		n := len(rest)
		if end := bytes.LastIndexByte(rest[:min(n, packet)], '\n'); end >= 0 {
			n = end + 1
		}
		_, err = w.Write(rest[:n])
		rest = rest[n:]
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hold(-len(out))
	return err
}

// close frees the spool. It discards what comes later.
func (s *spool) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.drop()
}
