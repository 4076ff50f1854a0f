package pluto

import (
	"context"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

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
func (log *plutoLog) follow(pipe *os.File, file *watch.Tail, ended <-chan struct{}) {
	defer close(log.done)
	var reading sync.WaitGroup
	defer reading.Wait()
	reading.Go(func() {
		var severity whack.Severity
		readPipe(pipe, func(part string, continued bool) {
			if !continued {
				part = whack.WithoutTimestamp(part)
				severity = log.take(part)
			}
			log.relay(severity, part)
		})
	})
	if file != nil {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		reading.Go(func() { readFile(ctx, file, func(line string) { log.take(whack.WithoutTimestamp(line)) }) })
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

// take learns all that a line tells.
func (log *plutoLog) take(line string) whack.Severity {
	log.mu.Lock()
	defer log.mu.Unlock()
	severity := log.severities.Of(line)
	if severity == whack.Debugging || strings.TrimSpace(line) == "" {
		return severity
	}
	log.passOn(log.roles.Complete(line))
	line = whack.WithoutSecrets(line)
	line = strings.Clone(line[:min(len(line), keptLineBytes)])
	if severity != whack.Routine {
		if f, failed := log.failures.Read(line, time.Now()); failed {
			log.listener.Failed(f)
		}
	}
	log.lines = append(log.lines[max(0, len(log.lines)-keptLines+1):], line)
	if whack.IsFatal(line) {
		log.fatal = line
	}
	return severity
}

// passOn tells the listener of a line about a tunnel's SAs.
func (log *plutoLog) passOn(line string) {
	if e, ok := whack.ParseEstablished(line); ok {
		log.listener.Established(e)
	} else if name, ok := whack.ParseAbandoned(line); ok {
		log.listener.GivenUp(name)
	}
	if name, news := whack.ParseInstalling(line); news {
		log.listener.Installing(name)
	}
}

// ending waits for a dead pluto's last lines, but not for a daemon that has inherited the pipe. It fills in what the log tells.
func (log *plutoLog) ending() Ending {
	select {
	case <-log.done:
	case <-time.After(100 * time.Millisecond):
	}
	log.mu.Lock()
	defer log.mu.Unlock()
	e := Ending{Fatal: log.fatal, LastWords: log.fatal, Log: slices.Clone(log.lines)}
	if e.Fatal == "" {
		e.LastWords = strings.Join(e.Log[max(0, len(e.Log)-3):], "; ")
	}
	return e
}
