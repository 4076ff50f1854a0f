package pluto

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/proc"
	"pluto-supervisor/internal/watch"
	"pluto-supervisor/internal/whack"
)

const (
	keptLines     = 20
	keptLineBytes = 300
)

// A plutoLog passes pluto's output on to the user, tells the listener of what matters in it, and remembers its end.
type plutoLog struct {
	listener LogListener
	// out goes by the user's log level. asked is for debugging that the user has turned on in pluto, and so wants to see.
	out, asked hclog.Logger
	// debugsFromStart is set if that was by pluto's config or arguments.
	debugsFromStart bool
	// done is closed when all has been read.
	done chan struct{}

	// mu covers the rest, since the pipe and the file have a goroutine each.
	mu         sync.Mutex
	roles      whack.Roles
	severities whack.Severities
	failures   whack.Failures
	lines      []string
	// fatal is kept apart, since the teardown that follows it can log thousands of lines.
	fatal string
}

func newPlutoLog(log hclog.Logger, listener LogListener, debugsFromStart bool) *plutoLog {
	asked := log.Named("pluto")
	if log.IsInfo() {
		asked.SetLevel(hclog.Debug)
	}
	return &plutoLog{listener: listener, out: log.Named("pluto"), asked: asked, debugsFromStart: debugsFromStart, done: make(chan struct{})}
}

// follow reads the pipe, and until pluto has ended its log file too, unless that is nil. The file's lines are logged already.
func (log *plutoLog) follow(pipe logPipe, file *watch.Tail, ended <-chan struct{}) {
	defer close(log.done)
	var reading sync.WaitGroup
	defer reading.Wait()
	reading.Go(func() { pipe.read(func(m message) { log.relay(log.take(m), m.text) }) })
	if file != nil {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		reading.Go(func() { readFile(ctx, file, func(m message) { log.take(m) }) })
		<-ended
	}
}

var levels = map[whack.Severity]hclog.Level{
	whack.Debugging: hclog.Debug, whack.Routine: hclog.Debug, whack.Notable: hclog.Info, whack.Warning: hclog.Warn, whack.Error: hclog.Error,
}

func (log *plutoLog) relay(severity whack.Severity, line string) {
	out := log.out
	// Debian's 5.2 writes some such lines unasked.
	if severity == whack.Debugging && (log.debugsFromStart || log.listener.Debugging()) {
		out = log.asked
	}
	out.Log(levels[severity], line)
}

// take learns all that a message tells, as far as it is known to be pluto's.
func (log *plutoLog) take(m message) whack.Severity {
	log.mu.Lock()
	defer log.mu.Unlock()
	severity := log.severities.Of(m.text)
	if severity == whack.Debugging || strings.TrimSpace(m.text) == "" {
		return severity
	}
	log.passOn(m)
	line := whack.WithoutSecrets(m.text)
	line = strings.Clone(line[:min(len(line), keptLineBytes)])
	log.lines = append(log.lines[max(0, len(log.lines)-keptLines+1):], line)
	if m.origin == doubtful {
		return severity
	}
	if severity != whack.Routine {
		if f, failed := log.failures.Read(line, time.Now()); failed {
			log.listener.Failed(f)
		}
	}
	if whack.IsFatal(line) {
		log.fatal = line
	}
	return severity
}

// passOn tells the listener of a message about a tunnel's SAs. The less else there is to bear it out, the better its origin must be known.
func (log *plutoLog) passOn(m message) {
	line := m.text
	if m.origin != doubtful {
		line = log.roles.Complete(line)
	}
	// This counts only for an SA that the kernel has, by an SPI that no stranger knows beforehand.
	if e, ok := whack.ParseEstablished(line); ok {
		log.listener.Established(e)
	}
	// This counts only once the kernel has new SAs for the connection. To end it too early costs no more than a wait.
	if name, news := whack.ParseInstalling(line); news && (name == "" || m.origin != doubtful) {
		log.listener.Installing(name)
	}
	if name, ok := whack.ParseAbandoned(line); ok && m.origin == certain {
		log.listener.GivenUp(name)
	}
}

// ending waits for a dead pluto's last lines, but not for a daemon that has inherited the pipe. It fills in what the log tells.
func (log *plutoLog) ending(exit proc.Exit) Ending {
	select {
	case <-log.done:
	case <-time.After(100 * time.Millisecond):
	}
	log.mu.Lock()
	defer log.mu.Unlock()
	e := Ending{Exit: exit, Log: slices.Clone(log.lines)}
	// After a fatal line pluto exits, aborts, or crashes in its teardown. An end by any other signal has another cause.
	if exit.Signal == 0 || exit.Signal == unix.SIGABRT || exit.Signal == unix.SIGSEGV {
		e.Fatal, e.LastWords = log.fatal, log.fatal
	}
	if e.Fatal == "" {
		e.LastWords = strings.Join(e.Log[max(0, len(e.Log)-3):], "; ")
	}
	return e
}
