package supervisor

import (
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/xfrm"
	"pluto-supervisor/state/natt"
)

// This file has what --keepalives turns on: the two ways of keeping a peer from giving up on a bridge. Both need NET_RAW.

// keepalives is nil unless they are wanted.
func keepalives(wanted bool, pause time.Duration, log hclog.Logger) *natt.Keepalives {
	if !wanted {
		return nil
	}
	return &natt.Keepalives{Pause: pause, StandsIn: pause == natt.HoldsPause, Send: xfrm.SendKeepalive, Denied: func(err error) {
		log.Warn("can't keep idle tunnels alive, so a peer with liveness checks may give up on them: add the capability NET_RAW, or give --no-keepalives", "error", err)
	}}
}

// questions is nil unless keepalives are wanted.
func questions(wanted bool, log hclog.Logger) *natt.Questions {
	if !wanted {
		return nil
	}
	return &natt.Questions{Open: func() natt.Tap {
		tap, err := xfrm.OpenQuestionTap()
		if err != nil {
			log.Info("can't hear which peers are waiting for an answer, so their tunnels won't go first", "error", err)
			return nil
		}
		return tap
	}}
}
