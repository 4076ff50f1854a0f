package watch

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"
)

func TestATailStaysWithItsWriter(t *testing.T) {
	for name, flag := range map[string]int{"appending": os.O_APPEND, "overwriting": os.O_TRUNC} {
		t.Run(name, func(t *testing.T) {
			must := func(err error) {
				t.Helper()
				if err != nil {
					t.Fatal(err)
				}
			}
			watcher, err := New(func() time.Duration { return time.Hour })
			must(err)
			defer watcher.Close()
			path := t.TempDir() + "/log"
			must(os.WriteFile(path, []byte("old\n"), 0o600))
			tail := watcher.Tail(path)
			defer tail.Close()
			writer, err := os.OpenFile(path, os.O_WRONLY|flag, 0)
			must(err)
			defer writer.Close()

			writeAndWant := func(line string) {
				t.Helper()
				ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
				defer cancel()
				go func() { _, _ = writer.WriteString(line) }()
				have := ""
				for buf := make([]byte, 8192); have != line; tail.Await(ctx) {
					n, _ := tail.ReadNew(buf)
					if have += strings.TrimLeft(string(buf[:n]), "\x00"); have == line {
						return
					}
					if ctx.Err() != nil {
						t.Fatalf("have %q; want %q", have, line)
					}
				}
			}
			writeAndWant("longer than the old line\n")
			must(os.Truncate(path, 0))
			writeAndWant("after a copy and a truncation, and longer still\n")
			must(os.Rename(path, t.TempDir()+"/log.1"))
			must(os.WriteFile(path, []byte("another file\n"), 0o600))
			writeAndWant("after a move\n")
			writeAndWant("and later\n")
		})
	}
}
