package pluto

import (
	"os"
	"strings"
	"testing"
)

func TestTheFatalLineOutlastsTheTeardown(t *testing.T) {
	const fatal = `"c" #1: FATAL ERROR: audit log failed`
	teardown := strings.Repeat(`"c": deleting connection`+"\n", 1000)
	var piped plutoLog
	for line := range strings.Lines(fatal + "\n" + teardown) {
		piped.keep(strings.TrimSpace(line))
	}
	if have := piped.fatalLine(""); have != fatal {
		t.Errorf("from the pipe, have %q", have)
	}
	file := t.TempDir() + "/log"
	for text, want := range map[string]string{fatal + "\n" + teardown: fatal, fatal + "\nStarting Pluto\n" + teardown: ""} {
		if err := os.WriteFile(file, []byte("Starting Pluto\n"+text), 0o600); err != nil {
			t.Fatal(err)
		}
		if have := new(plutoLog).fatalLine(file); have != want {
			t.Errorf("from a file, have %q; want %q", have, want)
		}
	}
}
