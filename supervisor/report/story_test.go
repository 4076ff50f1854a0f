package report

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/internal/whack"
	"pluto-supervisor/state/bridge"
	"pluto-supervisor/state/chronicle"
	"pluto-supervisor/supervisor/converge"
)

func TestAThousandHandoversTakeFewLines(t *testing.T) {
	var out strings.Builder
	s := story{log: hclog.New(&hclog.LoggerOptions{Output: &out, DisableTime: true}), history: chronicle.New(t.TempDir())}
	tolds, now := make([]told, 1000), time.Now()
	become := func(i int, state status.ConnectionState) {
		s.follow(&tolds[i], status.Connection{Name: fmt.Sprint("c", i), State: state, Up: true})
	}
	for i := range tolds {
		become(i, status.Bridged)
	}
	for i := range tolds {
		s.tell(status.Status{}, now.Add(time.Duration(i)*60*time.Millisecond))
		become(i, status.Up)
	}
	s.tell(status.Status{Converged: status.Verdict{OK: true}}, now.Add(time.Minute))

	lines, handedOver := strings.Split(strings.TrimSpace(out.String()), "\n"), 0
	for _, line := range lines {
		count := 1
		if _, rest, summed := strings.Cut(line, "count="); summed {
			_, _ = fmt.Sscan(rest, &count) // the sum shows a failure
		}
		if strings.Contains(line, "handed over") {
			handedOver += count
		}
	}
	if len(lines) > 10 || handedOver != 1000 || !strings.Contains(lines[0], "count=1000") || !strings.Contains(lines[len(lines)-1], "converged") {
		t.Errorf("%d handovers are told in\n%s", handedOver, &out)
	}
}

func TestABridgeThatHasGoneIsNoOutageUntilAPollSaysSo(t *testing.T) {
	now := time.Now()
	at := func(second int) time.Time { return now.Add(time.Duration(second) * time.Second) }
	for then, want := range map[status.ConnectionState]bool{status.Up: true, status.Routed: false} {
		var p past
		note := func(current status.ConnectionState, polled, second int) status.Connection {
			line := status.Connection{State: current}
			p.noteState(&line, converge.Facts{Loaded: whack.NewLoaded(nil), Time: at(polled)}, at(second))
			return line
		}
		note(status.Bridged, 0, 1)
		if line := note(status.Negotiating, 0, 2); !line.Up {
			t.Errorf("by an old poll, have %+v", line)
		}
		if line := note(then, 3, 4); line.Up != want || line.UpChanged.Equal(at(1)) != want {
			t.Errorf("have %+v", line)
		}
	}
}

func TestSilenceNeedsMoreThanALastPacket(t *testing.T) {
	var m meter
	now, last := time.Now(), map[bridge.Usage]uint64{}
	silent := func(second int, in, out uint64) bool {
		next, line := map[bridge.Usage]uint64{}, status.Connection{State: status.Bridged}
		m.read([]bridge.Usage{{SPI: 1, Inbound: true, Bytes: in}, {SPI: 2, Bytes: out}}, last, next, now.Add(time.Duration(second)*time.Second))
		last = next
		m.show(&line)
		return !line.SilentSince.IsZero()
	}
	have := []bool{silent(0, 1, 1), silent(2, 1, 2), silent(60, 1, 2), silent(62, 2, 3), silent(64, 2, 4), silent(74, 2, 5), silent(76, 3, 6)}
	if fmt.Sprint(have) != "[false false false false false true false]" {
		t.Errorf("have %v", have)
	}
}
