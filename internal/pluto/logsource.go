package pluto

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/wait"
	"pluto-supervisor/internal/watch"
)

// This file gets the lines of pluto's log: from its standard error, and from its log file if it has one.

const (
	longestLine = 8 << 10
	// gather is how long lines may gather while pluto is talkative, which spares both sides a wake-up for each.
	gather = 10 * time.Millisecond
)

// logPipe makes a pipe that stays out of Go's poller, which would wake for each line.
func logPipe() (reader, writer *os.File, err error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, fmt.Errorf("making a pipe for pluto's log: %w", err)
	}
	_, _ = unix.FcntlInt(uintptr(ends[0]), unix.F_SETPIPE_SZ, 256<<10) // with less, a busy pluto waits for us more often
	return os.NewFile(uintptr(ends[0]), "log"), os.NewFile(uintptr(ends[1]), "log"), nil
}

// A batchReader lets lines gather.
type batchReader struct {
	pipe    *os.File
	emptied time.Time
}

func (r *batchReader) Read(p []byte) (int, error) {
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

// readPipe reads until every process that has the pipe has ended, and then closes it. A long line comes in parts.
func readPipe(pipe *os.File, take func(part string, continued bool)) {
	defer pipe.Close()
	reader := bufio.NewReaderSize(&batchReader{pipe: pipe}, longestLine)
	for continued := false; ; {
		data, more, err := reader.ReadLine()
		if err != nil {
			return
		}
		take(string(data), continued)
		continued = more
	}
}

// canBeTailed is false for names such as /dev/stderr, which mean one file to pluto and another to us.
func canBeTailed(logFile string) bool {
	isDescriptor := strings.HasPrefix(logFile, "/dev/std") || strings.HasPrefix(logFile, "/dev/fd/") || strings.HasPrefix(logFile, "/proc/")
	return logFile != "" && !isDescriptor
}

// readFile reads until ctx has ended and nothing is left, and then closes the tail. Of a long line it gives only the start.
func readFile(ctx context.Context, tail *watch.Tail, take func(line string)) {
	defer tail.Close()
	var line []byte
	for buf := make([]byte, longestLine); ; {
		ended := ctx.Err() != nil
		n, anew := tail.ReadNew(buf)
		if anew {
			line = line[:0]
		}
		for part := range bytes.Lines(buf[:n]) {
			part, whole := bytes.CutSuffix(bytes.TrimLeft(part, "\x00"), []byte("\n"))
			line = append(line, part[:min(len(part), longestLine-len(line))]...)
			if whole {
				take(string(line))
				line = line[:0]
			}
		}
		switch {
		case n == len(buf):
		case ended:
			return
		default:
			wait.Sleep(ctx, gather)
			tail.Await(ctx)
		}
	}
}
