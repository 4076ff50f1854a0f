package session

import (
	"context"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/supervisor/converge"
)

// An initiatedPluto notes the names of its requests, and is asked nothing else.
type initiatedPluto struct {
	whack.Pluto
	names []string
}

func (p *initiatedPluto) DoAll(_ context.Context, requests []whack.Request, answered func(int, whack.Reply)) error {
	for i, r := range requests {
		p.names = append(p.names, r.Name)
		answered(i, "")
	}
	return nil
}

func TestATemplatesPeerThatHasCalledSinceThePollIsNotCalled(t *testing.T) {
	loaded := whack.NewLoaded([]whack.Connection{
		{Name: "absent", Parsed: true}, {Name: "caller", Parsed: true}, {Name: "site", Parsed: true, Remote: whack.End{Host: onePeer}},
	})
	for _, rank := range []converge.Rank{converge.Idle, converge.Stopped} {
		synctest.Test(t, func(t *testing.T) {
			added, pluto := make(chan netip.Addr, 1), &initiatedPluto{}
			s := &Session{
				config: Config{Log: hclog.NewNullLogger()}, pluto: pluto, protocol: &whack.Protocol{}, planner: converge.New(converge.Options{}),
				pacer: pacer{added: added}, facts: converge.Facts{Loaded: loaded},
			}
			initiate := func(name string, peer netip.Addr) converge.Action {
				return converge.Action{Op: status.ActionInitiate, Name: name, Addr: peer, Turn: converge.Turn{Rank: rank}}
			}
			want := func(names ...string) {
				t.Helper()
				pluto.names = nil
				plan := []converge.Action{initiate("absent", otherPeer), initiate("caller", onePeer), initiate("site", onePeer)}
				s.initiateUntil(t.Context(), plan, time.Now().Add(time.Minute))
				if !slices.Equal(pluto.names, names) {
					t.Errorf("rank %v: initiated %v, want %v", rank, pluto.names, names)
				}
			}

			s.pacer.beforePoll()
			added <- onePeer
			want("absent", "site")

			// The poll has seen this SA, so it is another's behind the same address.
			added <- onePeer
			s.pacer.beforePoll()
			want("absent", "caller", "site")
		})
	}
}
