package evidence

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"pluto-supervisor/internal/rundir"
	"pluto-supervisor/internal/status"
)

func TestTheLogIsBoundedAndKeepsItsEnd(t *testing.T) {
	dir := rundir.Dir(t.TempDir())
	if err := os.Mkdir(dir.State(), 0o700); err != nil {
		t.Fatal(err)
	}
	s := In(dir)
	for round := range 20 {
		for i := range 1000 * round {
			fmt.Fprintln(s, "a line of the log, with the number", i)
		}
		fmt.Fprintln(s, `ERROR "/etc/ipsec.secrets" line 3: bad key hunter2`)
		if err := s.Save([]status.Recovery{{Detail: fmt.Sprint(round)}}); err != nil {
			t.Fatal(err)
		}
	}
	log, err := In(dir).Log()
	if err != nil || len(log) > 6*logLimit || !strings.HasPrefix(log, "a line") || !strings.Contains(log, "18999\nERROR") || strings.Contains(log, "hunter2") {
		t.Errorf("have %v, and %d bytes that begin with %.50q", err, len(log), log)
	}
	if stored, err := In(dir).Recoveries(); err != nil || len(stored) != 1 || stored[0].Detail != "19" {
		t.Errorf("have %v, %v", stored, err)
	}
}

func TestFormat1OfTheRecoveriesIsRead(t *testing.T) {
	stored, err := (&Store{dir: "testdata/v1"}).Recoveries()
	if err != nil || len(stored) != 1 || stored[0].Cause != status.CauseCrash || len(stored[0].Evidence.Requests) != 1 {
		t.Errorf("have %+v, %v", stored, err)
	}
}
