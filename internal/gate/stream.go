package gate

// A stream passes a long reply on while pluto is still giving it, so that a client which keeps reading gets a reply of any length.
type stream struct {
	stop, stopped chan struct{}
}

// A streamingSink fills the exchange's spool, and starts its stream once that has more than is held back.
type streamingSink struct{ x *exchange }

func (s streamingSink) Write(p []byte) (int, error) {
	n, err := s.x.spool.Write(p)
	if s.x.stream == nil && s.x.spool.size() > wholeReply {
		s.x.startStream()
	}
	return n, err
}

func (x *exchange) startStream() {
	x.stream = &stream{stop: make(chan struct{}), stopped: make(chan struct{})}
	go func() {
		defer close(x.stream.stopped)
		for x.spool.flush(x.client, false) == nil { // the last flush meets the same error
			select {
			case <-x.spool.more:
			case <-x.stream.stop:
				return
			}
		}
	}()
}

// endStream returns once nothing else writes to the client. That may wait for the client, so it must not come during its turn.
func (x *exchange) endStream() {
	if x.stream != nil {
		close(x.stream.stop)
		<-x.stream.stopped
	}
}
