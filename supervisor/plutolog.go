package supervisor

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
	done chan struct{}

	mu    sync.Mutex
	lines []string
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
	log.lines = append(log.lines[max(0, len(log.lines)-keptLines+1):], line[:min(len(line), keptLineBytes)])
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

// lastWords is why pluto says that it could not start, here or at the end of its log file.
func (log *plutoLog) lastWords(logFile string) string {
	if info, err := os.Stat(logFile); err == nil && info.Mode().IsRegular() && len(log.tail()) == 0 {
		if file, err := os.Open(logFile); err == nil {
			defer file.Close()
			const end = 4 << 10
			text, _ := io.ReadAll(io.NewSectionReader(file, max(0, info.Size()-end), end))
			for line := range strings.Lines(string(text)) {
				log.keep(strings.TrimSpace(line))
			}
		}
	}
	lines := log.tail()
	if fatal := slices.IndexFunc(lines, func(line string) bool { return strings.Contains(line, "FATAL") }); fatal >= 0 {
		return lines[fatal]
	}
	return strings.Join(lines[max(0, len(lines)-3):], "; ")
}
