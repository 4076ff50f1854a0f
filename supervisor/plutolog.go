package supervisor

import (
	"bufio"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"pluto-supervisor/internal/whack"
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

// followLog reads until every process that has the pipe has ended, and then closes it.
func followLog(pipe io.ReadCloser, out hclog.Logger, established func(whack.Established)) *plutoLog {
	log := &plutoLog{done: make(chan struct{})}
	go func() {
		defer close(log.done)
		defer pipe.Close()
		reader := bufio.NewReaderSize(pipe, 8<<10)
		for continued := false; ; {
			data, more, err := reader.ReadLine()
			if err != nil {
				return
			}
			line := string(data)
			if e, ok := whack.ParseEstablished(line); ok && !continued {
				established(e)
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
