package status

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/whack"
)

func failed(name string, reason whack.Reason, now time.Time) Connection {
	return Connection{
		Name: name, State: Negotiating, Wanted: true, Traffic: Blocked, Peers: "192.0.2.9", StateSince: now, UpChanged: now.Add(-200 * time.Second),
		LastError: Failure{Time: now, Reason: reason, Line: "pluto's line", Current: true},
	}
}

func TestTheTableHasTheTroubledFirst(t *testing.T) {
	now := time.Now()
	hours := now.Add(-50 * time.Hour)
	table := connectionsTable(troubledFirst([]Connection{
		{Name: "spare", State: Loaded, Traffic: Cleartext, UpChanged: hours},
		{Name: "münchen", State: Up, Up: true, Wanted: true, Traffic: Protected, Peers: ListOf("192.0.2.2", "192.0.2.3"), InBytes: 3 << 30, OutBytes: 1536, StateSince: hours, LastReceived: now},
		{Name: "roamers", State: Bridged, Up: true, AwaitsPeer: true, Traffic: Protected, StateSince: now.Add(-time.Hour)},
		{Name: "deaf", State: Bridged, Wanted: true, Traffic: Protected, OutBytes: 12, StateSince: now.Add(-time.Hour), SilentSince: now.Add(-time.Minute)},
		failed("paris", whack.Proposals, now),
	}, now), now, 10)
	const want = `CONNECTION  STATE          FOR  TRAFFIC    PEER                       IN      OUT  LAST IN  DETAIL
deaf        bridged      1h00m  protected  -                         0 B     12 B        -  sends, and has heard nothing for 1m00s
paris       negotiating  3m20s  blocked    192.0.2.9                 0 B      0 B        -  no common proposal
roamers     bridged      1h00m  protected  -                         0 B      0 B        -  until its peer connects again
münchen     up           2d02h  protected  192.0.2.2 and 1 more  3.0 GiB  1.5 KiB   0s ago
spare       loaded       2d02h  cleartext  -                         0 B      0 B        -
"pluto-supervisor status NAME" says what to do about a connection.
`
	if diff := cmp.Diff(want, table); diff != "" {
		t.Error(diff)
	}
}

func TestAThousandConnectionsAreSummedUp(t *testing.T) {
	var s Status
	for i := range 1000 {
		c := Connection{Name: fmt.Sprint("c", i), State: Up, Up: true}
		if i%10 == 9 {
			c = failed(c.Name, whack.NoAnswer, time.Now())
		}
		s.Connections = append(s.Connections, c)
	}
	s.Connections[998] = failed("odd", whack.Certificate, time.Now())
	var out strings.Builder
	if err := s.WriteShortTable(&out, 40); err != nil {
		t.Fatal(err)
	}
	for _, want := range []string{"899 up, 101 negotiating", `100 with "the peer doesn't answer": c9, c19, c29 and 97 more`, `1 with "certificate not accepted": odd`, "and 960 more"} {
		if !strings.Contains(out.String(), want) || strings.Count(out.String(), "\n") > 52 {
			t.Errorf("want %q in a screenful:\n%s", want, &out)
		}
	}
}

func TestEachReasonHasARemedyThatFitsTheHost(t *testing.T) {
	for _, reason := range whack.Reasons {
		var out strings.Builder
		s := Status{Unit: stockUnit, Connections: []Connection{failed("c", reason, time.Now())}}
		if err := s.WriteDetails(&out); err != nil || !strings.Contains(out.String(), "What to do:") || strings.Contains(out.String(), "pluto-supervisor reload") {
			t.Errorf("have %v, and\n%s", err, &out)
		}
	}
}

// Callers may compare connections, and use them as keys.
var _ map[Connection]bool

func TestANameCannotForgeARow(t *testing.T) {
	var table strings.Builder
	if err := (Status{Connections: []Connection{{Name: "a\nforged\tup\x1b[2J"}}}).WriteTable(&table); err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(table.String(), `"a\nforged\tup\x1b[2J"`) {
		t.Errorf("have\n%s", table.String())
	}
}
