package report

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/chronicle"
	"pluto-supervisor/state/guard"
	"pluto-supervisor/state/intent"
	"pluto-supervisor/supervisor/converge"
)

func TestAHandoverShowsAsBridgedUntilAPollHasSeenIt(t *testing.T) {
	cases := []struct {
		name    string
		traffic status.Traffic
		// seeming is the state by the old poll once the bridge has gone, and shown what the status makes of that.
		seeming, shown, polled status.ConnectionState
	}{
		{"handed over", status.Protected, status.Loaded, status.Bridged, status.Up},
		{"handed over, and lost again", status.Protected, status.Negotiating, status.Bridged, status.Routed},
		{"the bridge has run out", status.Blocked, status.Routed, status.Routed, status.Routed},
		{"fenced", status.Protected, status.Fenced, status.Fenced, status.Fenced},
	}
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			var p past
			at := func(second int) time.Time { return time.Unix(int64(second), 0) }
			note := func(seeming status.ConnectionState, polledAt, now int) status.ConnectionState {
				line := status.Connection{State: seeming, Traffic: c.traffic}
				p.noteState(&line, converge.Facts{Loaded: &whack.Loaded{}, Time: at(polledAt)}, at(now))
				return line.State
			}
			note(status.Bridged, 1, 2)
			for now := 3; now <= 4; now++ {
				if have := note(c.seeming, 1, now); have != c.shown {
					t.Errorf("before the poll: have %s, want %s", have, c.shown)
				}
			}
			if have := note(c.polled, 5, 6); have != c.polled {
				t.Errorf("after the poll: have %s, want %s", have, c.polled)
			}
		})
	}
}

func TestAHandoverBeforeTheFirstPollIsNoOutage(t *testing.T) {
	at := func(second int) time.Time { return time.Unix(int64(second), 0) }
	for traffic, want := range map[status.Traffic]status.ConnectionState{status.Protected: status.Bridged, status.Blocked: status.Loaded} {
		var p past
		p.noteState(&status.Connection{State: status.Bridged, Traffic: status.Protected}, converge.Facts{}, at(1))
		for now := 2; now <= 3; now++ {
			line := status.Connection{State: status.Loaded, Traffic: traffic}
			p.noteState(&line, converge.Facts{}, at(now))
			if line.State != want || line.Up != (want == status.Bridged) {
				t.Errorf("with its traffic %s: have %s, up: %v", traffic, line.State, line.Up)
			}
		}
	}
}

func TestABridgeThatOnlySendsIsHandedOverLikeAnyOther(t *testing.T) {
	var p past
	var out strings.Builder
	s := story{log: hclog.New(&hclog.LoggerOptions{Output: &out, DisableTime: true}), history: chronicle.New(t.TempDir())}
	at := func(second int) time.Time { return time.Unix(int64(second), 0) }
	for _, step := range []struct {
		now, polledAt  int
		seeming, shown status.ConnectionState
		silentSince    time.Time
		up             bool
	}{
		{now: 2, polledAt: 1, seeming: status.Bridged, shown: status.Bridged, up: true},
		{now: 20, polledAt: 19, seeming: status.Bridged, shown: status.Bridged, silentSince: at(3)},
		{now: 21, polledAt: 19, seeming: status.Loaded, shown: status.Bridged},
		{now: 22, polledAt: 19, seeming: status.Loaded, shown: status.Bridged},
		{now: 24, polledAt: 23, seeming: status.Up, shown: status.Up, up: true},
	} {
		line := status.Connection{Name: "c", Wanted: true, State: step.seeming, Traffic: status.Protected, SilentSince: step.silentSince}
		p.noteState(&line, converge.Facts{Loaded: &whack.Loaded{}, Time: at(step.polledAt)}, at(step.now))
		if line.State != step.shown || line.Up != step.up {
			t.Errorf("at %d s: have %s, up: %v; want %s, up: %v", step.now, line.State, line.Up, step.shown, step.up)
		}
		s.follow(&p.told, line)
		s.tell(status.Status{}, at(step.now))
	}
	if told := out.String(); !strings.Contains(told, handedOver.one) || strings.Contains(told, "tunnel down") {
		t.Errorf("have\n%s", told)
	}
}

func TestARefusalOfTheSubnetsOutlastsTheRetryBeforeItIsPublished(t *testing.T) {
	r := Reporter{heard: heard{nudge: wait.NewNudge()}}
	r.NoteFailure(whack.Failure{Name: "c", Reason: whack.Selectors})
	r.NoteFailure(whack.Failure{Name: "c", Reason: whack.Proposals, Line: `"c" #3: CREATE_CHILD_SA failed with error notification NO_PROPOSAL_CHOSEN`})
	if f, _ := r.heard.take("c", converge.Facts{}); f.Reason != whack.Selectors {
		t.Errorf("have %+v", f)
	}
}

func TestAFailureBesideAWorkingTunnelIsNoReasonForItsBridge(t *testing.T) {
	at := func(second int) time.Time { return time.Unix(int64(second), 0) }
	p := past{established: at(1), failure: status.Failure{Reason: whack.NoAnswer, Time: at(2)}, left: at(3)}
	if p.lastError(status.Bridged).Current || !p.lastError(status.Routed).Current {
		t.Errorf("bridged, it has %+v; ended, %+v", p.lastError(status.Bridged), p.lastError(status.Routed))
	}
	if p.failure.Time = at(4); !p.lastError(status.Bridged).Current {
		t.Error("a failure of the handover doesn't show")
	}
}

func TestAResumedConnectionBeginsWithoutAFailure(t *testing.T) {
	p := past{failure: status.Failure{Reason: whack.Authentication, Time: time.Now()}}
	for _, state := range []status.ConnectionState{status.Loaded, status.Suspended, status.Loaded} {
		p.noteState(&status.Connection{State: state}, converge.Facts{}, time.Now())
	}
	if f := p.lastError(status.Loaded); f.Current {
		t.Errorf("have %+v", f)
	}
}

func TestAFailureIsSharedOnlyBetweenTheSameIdentities(t *testing.T) {
	var connections []*connection
	var lines []status.Connection
	for _, id := range []string{"@lyon", "@lyon", "@paris"} {
		connections = append(connections, &connection{conn: whack.Connection{PeerID: id}})
		lines = append(lines, status.Connection{Peers: "192.0.2.2", Wanted: true})
	}
	lines[0].LastError = status.Failure{Reason: whack.Authentication, Current: true}
	if blameSharedPeers(connections, lines); lines[1].Reason() != whack.Authentication || lines[2].Reason() != "" {
		t.Errorf("have %+v", lines)
	}
}

// Otherwise a refusal of the subnets that came before the first poll would not count for them.
func TestTheFirstPollRedefinesNothing(t *testing.T) {
	end := func(host string) whack.End { return whack.End{Host: netip.MustParseAddr(host)} }
	listed := whack.Connection{Name: "c", Parsed: true, Local: end("192.0.2.1"), Remote: end("192.0.2.2")}
	entry := intent.Entry{Name: "c", Traffic: guard.TrafficOf(listed)}
	var p past
	p.noteEnds(&connection{entry: entry}, indexRules(nil), &status.Connection{})
	before := p.defined.keys
	p.noteEnds(&connection{entry: entry, conn: listed}, indexRules(nil), &status.Connection{})
	if len(before) == 0 || !p.redefined.IsZero() {
		t.Errorf("from %v to %v, it counts as redefined at %v", before, p.defined.keys, p.redefined)
	}
}
