package main

import (
	"bufio"
	"bytes"
	"io"
	"log/syslog"
	"os"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
)

type logFlags struct {
	LogFormat string `enum:"text,json" default:"text" help:"The log's format: text or json."`
	LogLevel  string `enum:"debug,info,warn,error" default:"info" help:"The least that is logged: debug, info, warn or error. Pluto's lines are info."`

	syslog bool
}

// logger writes to standard error, or to syslog if that is asked for and there. flush waits a moment for what is left.
func (f logFlags) logger() (log hclog.Logger, flush func()) {
	out := &queuedWriter{lines: make(chan []byte, 4096)}
	options := hclog.LoggerOptions{Output: out, Level: hclog.LevelFromString(f.LogLevel), JSONFormat: f.LogFormat == "json"}
	log = hclog.New(&options)
	stream := bufio.NewWriterSize(os.Stderr, pipeAtom)
	options.Output = wholeLines{stream}
	if f.syslog {
		if writer, err := syslog.New(syslog.LOG_AUTHPRIV|syslog.LOG_NOTICE, "pluto"); err == nil {
			options.Output = writer
		}
	}
	go out.drain(options.Output, hclog.New(&options), func() {
		_ = stream.Flush() // there is nowhere to report that
		stream.Reset(os.Stderr)
	})
	return log, out.flush
}

// pipeAtom is the longest write that a pipe keeps apart from other processes'.
const pipeAtom = 4096

// wholeLines joins lines into fewer writes, and never splits one.
type wholeLines struct{ *bufio.Writer }

func (w wholeLines) Write(line []byte) (int, error) {
	if len(line) > w.Available() {
		if err := w.Flush(); err != nil {
			return 0, err
		}
	}
	return w.Writer.Write(line)
}

// A queuedWriter drops lines rather than wait for a reader that has stalled, which would stall pluto and its recovery too.
type queuedWriter struct {
	lines            chan []byte
	pending, dropped atomic.Int64
}

func (w *queuedWriter) Write(line []byte) (int, error) {
	w.pending.Add(1)
	select {
	case w.lines <- bytes.Clone(line):
	default:
		w.pending.Add(-1)
		w.dropped.Add(1)
	}
	return len(line), nil
}

func (w *queuedWriter) drain(out io.Writer, direct hclog.Logger, caughtUp func()) {
	for line := range w.lines {
		_, _ = out.Write(line) // there is nowhere to report that
		if len(w.lines) == 0 {
			if w.dropped.Load() > 0 {
				direct.Warn("the log's reader fell behind", "lines_dropped", w.dropped.Swap(0))
			}
			caughtUp()
		}
		w.pending.Add(-1)
	}
}

func (w *queuedWriter) flush() {
	for deadline := time.Now().Add(time.Second); w.pending.Load() > 0 && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
}
