package chronicle

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"pluto-supervisor/internal/status"
)

func all(t *testing.T, c *Chronicle) []status.Event {
	t.Helper()
	events, err := c.Events(func(status.Event) bool { return true })
	if err != nil {
		t.Fatal(err)
	}
	return events
}

func TestFormat1Opens(t *testing.T) {
	c := New("testdata")
	if err := c.Load(); err != nil || c.Standings()["lyon"].Failures != 3 {
		t.Errorf("have %v, %v", c.Standings(), err)
	}
	if events := all(t, c); len(events) != 2 || events[1].Reason != "authentication" {
		t.Errorf("have %v", events)
	}
}

func TestTheOldestEventsMakeRoom(t *testing.T) {
	const events = 100_000
	dir := t.TempDir()
	c := New(dir)
	for i := range events {
		if c.Add(status.Event{Time: time.Now(), Connection: fmt.Sprint(i), Kind: status.EventUp}); i%1000 == 999 {
			if err := c.Save(false); err != nil {
				t.Fatal(err)
			}
		}
	}
	left := all(t, New(dir))
	if len(left) < mostUnsaved || len(left) > events*3/4 || left[len(left)-1].Connection != fmt.Sprint(events-1) {
		t.Errorf("have %d events", len(left))
	}
}

func TestEventsWaitForTheDiskAndOutlastATornLine(t *testing.T) {
	dir := t.TempDir()
	c, path := New(dir), filepath.Join(dir, "history")
	if err := os.Mkdir(path, 0o700); err != nil {
		t.Fatal(err)
	}
	if c.Add(status.Event{Kind: status.EventDown, Detail: "two\nlines"}); c.Save(false) == nil {
		t.Error("a directory was written to")
	}
	if err := os.Remove(path); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(path, []byte(header+`{"time":"20`), 0o600); err != nil || c.Save(false) != nil {
		t.Fatal(err)
	}
	if events := all(t, New(dir)); len(events) != 1 || events[0].Detail != "two\nlines" {
		t.Errorf("have %v", events)
	}
}
