package report

import (
	"cmp"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/chronicle"
)

// This file tells in the log what becomes of the connections.

const (
	// Up to fewAtOnce connections get a line each for the same event, and up to fewInAWhile within aWhile. More are summed up.
	fewAtOnce, fewInAWhile = 5, 10
	aWhile                 = 10 * time.Second
	namedInASum            = 5
)

// An event is something that happens to a connection, in the words for one and for several.
type event struct {
	kind         status.EventKind
	level        hclog.Level
	one, several string
}

var (
	bridged    = event{status.EventBridged, hclog.Info, "tunnel bridged: its traffic goes on over the old SAs", "tunnels bridged: their traffic goes on over the old SAs"}
	handedOver = event{status.EventHandedOver, hclog.Info, "tunnel handed over to new SAs", "tunnels handed over to new SAs"}
	cameUp     = event{status.EventUp, hclog.Info, "tunnel up", "tunnels up"}
	ended      = event{status.EventDown, hclog.Info, "tunnel down", "tunnels down"}
	lost       = event{status.EventDown, hclog.Warn, "tunnel down, and meant to be up", "tunnels down, and meant to be up"}
	failing    = event{status.EventFailed, hclog.Warn, "tunnel fails to come up", "tunnels fail to come up"}
	silent     = event{status.EventSilent, hclog.Warn, "bridged tunnel sends and hears nothing", "bridged tunnels send and hear nothing"}
)

// told is what the log has last said of a connection.
type told struct {
	// state is Up, Bridged, or empty for down.
	state  status.ConnectionState
	silent bool
	reason whack.Reason
}

// A topic is an event with its cause. The connections of one topic can be summed up.
type topic struct {
	event
	why string
}

// A story gathers events, and logs them.
type story struct {
	log     hclog.Logger
	history *chronicle.Chronicle
	// owesConverged is set once something has happened after which it is news that all is well.
	owesConverged bool

	// untold has the connections of each of the topics, which are in the order of their coming.
	topics []topic
	untold map[topic][]status.Connection
	// lines counts those that have been logged since the present while began.
	lines int
	began time.Time
}

func (s *story) add(e event, why string, c status.Connection) {
	entered := status.Event{Time: time.Now(), Connection: c.Name, Kind: e.kind, Detail: why}
	if reason := c.Reason(); reason != "" && why == string(reason) {
		entered.Reason, entered.Detail = why, cmp.Or(c.LastError.Line, status.InWords(reason))
	}
	s.history.Add(entered)
	t := topic{e, why}
	if s.untold == nil {
		s.untold = map[topic][]status.Connection{}
	}
	if s.untold[t] == nil {
		s.topics = append(s.topics, t)
	}
	s.untold[t] = append(s.untold[t], c)
	s.owesConverged = s.owesConverged || e == bridged || e.level == hclog.Warn && c.Wanted
}

// follow compares a connection with what has been told of it.
func (s *story) follow(last *told, c status.Connection) {
	now := told{state: c.State, silent: !c.SilentSince.IsZero(), reason: c.Reason()}
	if c.State != status.Up && c.State != status.Bridged {
		if c.Up {
			return // the next poll tells
		}
		now.state = ""
	}
	before := *last
	*last = now
	switch {
	case now.state == before.state:
	case now.state == status.Bridged:
		s.add(bridged, "", c)
	case now.state == status.Up && before.state == status.Bridged:
		s.add(handedOver, "", c)
	case now.state == status.Up:
		s.add(cameUp, "", c)
	case c.Wanted:
		s.add(lost, whyDown(before, c), c)
		return
	default:
		s.add(ended, whyDown(before, c), c)
		return
	}
	if now.silent && !before.silent {
		s.add(silent, "", c)
	}
	if now.reason != before.reason && now.reason != "" && !c.AwaitsPeer {
		s.add(failing, string(now.reason), c)
	}
}

func whyDown(before told, c status.Connection) string {
	switch {
	case c.Reason() != "" && !c.Template: // a template's may be that of any caller
		return string(c.Reason())
	case c.State == status.Stuck, c.State == status.Fenced, c.State == status.Suspended:
		return string(c.State)
	case before.state == status.Bridged:
		return "its old SAs have ended before there were new ones"
	case c.Wanted:
		return "pluto, the peer or an edit has ended it"
	}
	return "a client, pluto or the peer has ended it"
}

// ended is for a connection that is no more.
func (s *story) ended(last told, name string) {
	if last.state != "" {
		s.add(ended, "its connection is deleted", status.Connection{Name: status.Text(name)})
	}
}

// tell logs what is due.
func (s *story) tell(status status.Status, now time.Time) {
	converged := s.owesConverged && status.Converged.OK
	due := converged || now.Sub(s.began) >= aWhile
	if now.Sub(s.began) >= aWhile {
		s.lines = 0
	}
	if s.lines == 0 && len(s.topics) > 0 {
		s.began = now
	}
	s.topics = slices.DeleteFunc(s.topics, func(t topic) bool {
		connections := s.untold[t]
		if s.lines >= fewInAWhile && !due {
			return false
		}
		if len(connections) <= fewAtOnce && s.lines < fewInAWhile {
			for _, c := range connections {
				s.tellOne(t, c)
			}
		} else {
			s.tellSeveral(t, connections)
		}
		s.lines += len(connections)
		delete(s.untold, t)
		return true
	})
	if converged {
		s.owesConverged = false
		s.log.Info("converged: all that should be up is up", "connections", len(status.Connections), "up", countUp(status.Connections))
	}
}

func (s *story) tellOne(t topic, c status.Connection) {
	fields := []any{"connection", c.Name}
	if peers := c.Peers.Items(); len(peers) == 1 {
		fields = append(fields, "peer", peers[0])
	}
	if t.why != "" {
		fields = append(fields, "reason", t.why)
	}
	if t.level == hclog.Warn {
		fields = append(fields, "traffic", string(c.Traffic))
	}
	s.log.Log(t.level, t.one, fields...)
}

func (s *story) tellSeveral(t topic, connections []status.Connection) {
	var names []string
	for _, c := range connections[:min(len(connections), namedInASum)] {
		names = append(names, c.Name)
	}
	fields := []any{"count", len(connections), "among_them", names}
	if t.why != "" {
		fields = append(fields, "reason", t.why)
	}
	s.log.Log(t.level, t.several, fields...)
}

func countUp(connections []status.Connection) (up int) {
	for _, c := range connections {
		if c.State == status.Up {
			up++
		}
	}
	return up
}
