package pluto

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"
)

const (
	keptLines     = 20
	keptLineBytes = 300
)

// A plutoLog passes pluto's output on to the user, and remembers its end.
type plutoLog struct {
	done     chan struct{}
	readFile sync.Once

	mu    sync.Mutex
	lines []string
	// fatal is kept apart, since the teardown that follows it can log thousands of lines.
	fatal string
}

func isFatal(line string) bool {
	return strings.Contains(line, "FATAL") || strings.Contains(line, "ASSERTION FAILED") || strings.Contains(line, "ABORT:")
}

// logPipe makes a pipe that stays out of Go's poller, which would wake for each line.
func logPipe() (reader, writer *os.File, err error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, fmt.Errorf("making a pipe for pluto's log: %w", err)
	}
	_, _ = unix.FcntlInt(uintptr(ends[0]), unix.F_SETPIPE_SZ, 256<<10) // with less, a busy pluto waits for us more often
	return os.NewFile(uintptr(ends[0]), "log"), os.NewFile(uintptr(ends[1]), "log"), nil
}

// A batchReader lets lines gather while pluto is talkative, which spares both sides a wake-up for each.
type batchReader struct {
	pipe    *os.File
	emptied time.Time
}

func (r *batchReader) Read(p []byte) (int, error) {
	const gather = 10 * time.Millisecond
	if left := gather - time.Since(r.emptied); left > 0 {
		// Pluto's end cuts this short.
		timeout := unix.NsecToTimespec(left.Nanoseconds())
		_, _ = unix.Ppoll([]unix.PollFd{{Fd: int32(r.pipe.Fd()), Events: unix.POLLHUP}}, &timeout, nil)
	}
	n, err := r.pipe.Read(p)
	if n < len(p) {
		r.emptied = time.Now()
	}
	return n, err
}

// followLog reads until every process that has the pipe has ended, and then closes it.
func followLog(pipe *os.File, out hclog.Logger, heed func(line string)) *plutoLog {
	log := &plutoLog{done: make(chan struct{})}
	go func() {
		defer close(log.done)
		defer pipe.Close()
		reader := bufio.NewReaderSize(&batchReader{pipe: pipe}, 8<<10)
		for continued := false; ; {
			data, more, err := reader.ReadLine()
			if err != nil {
				return
			}
			line := string(data)
			if !continued {
				heed(line)
			}
			if out.Info(line); !continued {
				log.keep(line)
			}
			continued = more
		}
	}()
	return log
}

// keep leaves out debugging lines, which can hold keys.
func (log *plutoLog) keep(line string) {
	if strings.HasPrefix(line, "|") || strings.Contains(line, ": | ") || strings.TrimSpace(line) == "" {
		return
	}
	log.mu.Lock()
	defer log.mu.Unlock()
	line = line[:min(len(line), keptLineBytes)]
	log.lines = append(log.lines[max(0, len(log.lines)-keptLines+1):], line)
	if isFatal(line) {
		log.fatal = line
	}
}

// drain waits for a dead pluto's last lines, but not for a daemon that has inherited the pipe.
func (log *plutoLog) drain() {
	select {
	case <-log.done:
	case <-time.After(100 * time.Millisecond):
	}
}

func (log *plutoLog) tail() []string {
	log.mu.Lock()
	defer log.mu.Unlock()
	return slices.Clone(log.lines)
}

// fatalLine is the line in which an ended pluto gave the reason, here or in its log file, or nothing.
func (log *plutoLog) fatalLine(logFile string) string {
	log.readFile.Do(func() { log.keepEndOf(logFile) })
	log.mu.Lock()
	defer log.mu.Unlock()
	return log.fatal
}

// lastWords is why pluto says that it could not start.
func (log *plutoLog) lastWords(logFile string) string {
	if fatal := log.fatalLine(logFile); fatal != "" {
		return fatal
	}
	lines := log.tail()
	return strings.Join(lines[max(0, len(lines)-3):], "; ")
}

// keepEndOf takes in the end of what the last pluto wrote to its log file, if it had one.
func (log *plutoLog) keepEndOf(logFile string) {
	const end = 256 << 10
	info, err := os.Stat(logFile)
	failedBeforeOpeningIt := len(log.tail()) > 0
	if err != nil || !info.Mode().IsRegular() || failedBeforeOpeningIt {
		return
	}
	file, err := os.Open(logFile)
	if err != nil {
		return
	}
	defer file.Close()
	data, _ := io.ReadAll(io.NewSectionReader(file, max(0, info.Size()-end), end))
	text := string(data)
	for line := range strings.Lines(text[max(0, strings.LastIndex(text, "Starting Pluto")):]) {
		log.keep(strings.Clone(strings.TrimSpace(line)))
	}
}
