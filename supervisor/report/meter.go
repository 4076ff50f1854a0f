package report

import (
	"time"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/state/bridge"
)

// silentAfter is longer than any pause in the answers to a stream, and shorter than a peer's patience.
const silentAfter = 10 * time.Second

// A meter follows what a connection's SAs carry, across rekeys and restarts. Its times are those of the readings that showed a packet.
type meter struct {
	in, out        uint64
	received, sent time.Time
	// unanswered is when it first sent after it last received, or zero.
	unanswered time.Time
}

// read adds what the SAs have carried since the last readings, and enters the new ones. There are no last ones at the supervisor's start.
func (m *meter) read(usage []bridge.Usage, last, next map[bridge.Usage]uint64, now time.Time) {
	var in, out uint64
	for _, u := range usage {
		sa := bridge.Usage{SPI: u.SPI, Inbound: u.Inbound}
		before := max(last[sa], next[sa])
		next[sa] = max(before, u.Bytes)
		if u.Inbound {
			in += next[sa] - before
		} else {
			out += next[sa] - before
		}
	}
	m.in, m.out = m.in+in, m.out+out
	if last == nil {
		return // all of that may have been long ago
	}
	if out > 0 {
		m.sent = now
	}
	if in > 0 {
		m.received, m.unanswered = now, time.Time{}
	} else if out > 0 && m.unanswered.IsZero() {
		m.unanswered = now
	}
}

// show leaves silence on pluto's own SAs to pluto's liveness checks. A bridge has none.
func (m *meter) show(line *status.Connection) {
	line.InBytes, line.OutBytes, line.LastReceived = m.in, m.out, m.received
	if line.State != status.Bridged {
		m.unanswered = time.Time{}
	}
	if !m.unanswered.IsZero() && m.sent.Sub(m.unanswered) >= silentAfter {
		line.SilentSince = m.unanswered
	}
}
