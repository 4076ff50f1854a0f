package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"log/syslog"
	"os"
	"sync/atomic"
	"time"

	"github.com/coreos/go-systemd/v22/journal"
	"github.com/hashicorp/go-hclog"
)

type logFlags struct {
	LogFormat string `enum:"text,json" default:"text" help:"The log's format: text or json."`
	LogLevel  string `enum:"debug,info,warn,error" default:"info" help:"The least that is logged: debug, info, warn or error. Debug adds pluto's self-tests and tables."`

	syslog bool
}

// logger writes to standard error, or to syslog if that is asked for and there. flush waits a moment for what is left.
func (f logFlags) logger() (log hclog.InterceptLogger, flush func()) {
	stream := bufio.NewWriterSize(os.Stderr, pipeAtom)
	toJournal, _ := journal.StderrIsJournalStream() // with an error, it is not
	out, timed := output(wholeLines{stream}, toJournal), !toJournal
	if f.syslog {
		if writer, err := syslog.New(syslog.LOG_AUTHPRIV|syslog.LOG_NOTICE, "pluto"); err == nil {
			out, timed = syslogOutput(writer), false
		}
	}
	queue := &queuedWriter{lines: make(chan record, 4096)}
	asJSON := f.LogFormat == "json"
	log = hclog.NewInterceptLogger(&hclog.LoggerOptions{
		Output: queue, Level: hclog.LevelFromString(f.LogLevel), JSONFormat: asJSON, DisableTime: !timed && !asJSON, IndependentLevels: true,
	})
	go queue.drain(out, log, func() {
		_ = stream.Flush() // there is nowhere to report that
		stream.Reset(os.Stderr)
	})
	return log, queue.flush
}

// A record is one entry of the log, which may have several lines.
type record struct {
	level hclog.Level
	text  []byte
}

var priorities = map[hclog.Level]journal.Priority{
	hclog.Debug: journal.PriDebug, hclog.Info: journal.PriInfo, hclog.Warn: journal.PriWarning, hclog.Error: journal.PriErr,
}

// output tells the journal each line's level, by the prefix that systemd reads and takes off. There is nowhere to report its errors.
func output(stream io.Writer, toJournal bool) func(record) {
	if !toJournal {
		return func(r record) { _, _ = stream.Write(r.text) }
	}
	return func(r record) {
		for line := range bytes.Lines(r.text) {
			_, _ = fmt.Fprintf(stream, "<%d>%s", priorities[r.level], line)
		}
	}
}

func syslogOutput(w *syslog.Writer) func(record) {
	byLevel := map[hclog.Level]func(string) error{hclog.Debug: w.Debug, hclog.Info: w.Notice, hclog.Warn: w.Warning, hclog.Error: w.Err}
	return func(r record) { _ = byLevel[r.level](string(r.text)) }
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
	lines            chan record
	pending, dropped atomic.Int64
}

func (w *queuedWriter) Write(text []byte) (int, error) { return w.LevelWrite(hclog.Info, text) }

// LevelWrite is what hclog calls.
func (w *queuedWriter) LevelWrite(level hclog.Level, text []byte) (int, error) {
	w.pending.Add(1)
	select {
	case w.lines <- record{level, bytes.Clone(text)}:
	default:
		w.pending.Add(-1)
		w.dropped.Add(1)
	}
	return len(text), nil
}

func (w *queuedWriter) drain(out func(record), log hclog.Logger, caughtUp func()) {
	for r := range w.lines {
		out(r)
		if len(w.lines) == 0 {
			if w.dropped.Load() > 0 {
				log.Warn("the log's reader fell behind", "lines_dropped", w.dropped.Swap(0))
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
