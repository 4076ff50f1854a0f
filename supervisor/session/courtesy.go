package session

import (
	"context"
	"sync/atomic"
	"time"

	"pluto-supervisor/internal/wait"
)

const (
	// burstPause is the longest pause within a client's burst of requests.
	burstPause = 200 * time.Millisecond
	// clientsShare is how many times as long as we the clients may have the gate, while both have work.
	clientsShare = 10
)

// A courtesy keeps our own work from holding up a client that sends one change after another. The gate serves in order of arrival,
// so such a client would get one request through for each turn of ours, and our turns grow with the number of connections.
type courtesy struct {
	// changed is when a client last changed something.
	changed atomic.Pointer[time.Time]
}

func (c *courtesy) noteChange() { c.changed.Store(new(time.Now())) }

func (c *courtesy) inBurstAt(t time.Time) bool {
	changed := c.changed.Load()
	return changed != nil && t.Sub(*changed) < burstPause
}

// giveWay follows a turn of ours. If that has interrupted a burst, it returns when the burst is over or has had its share.
func (c *courtesy) giveWay(ctx context.Context, turnBegan time.Time) {
	limit := time.Now().Add(clientsShare * time.Since(turnBegan))
	for at := turnBegan; c.inBurstAt(at) && time.Now().Before(limit); at = time.Now() {
		if !wait.Sleep(ctx, min(burstPause, time.Until(limit))) {
			return
		}
	}
}
