package pluto

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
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
	// A pipe in packet mode has room for only 256 writes, so it waits for less.
	gather, gatherWrites = 10 * time.Millisecond, 2 * time.Millisecond
)

// A logPipe is our end of pluto's standard error. It stays out of Go's poller, which would wake for each line.
type logPipe struct {
	fd int
	// framed is set if each read gives one of pluto's writes.
	framed bool
}

// newLogPipe frames the pipe unless pluto has a log file. That may be this very pipe, which pluto would open anew and write line by line.
func newLogPipe(logFile string) (reader logPipe, writer *os.File, err error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return logPipe{}, nil, fmt.Errorf("making a pipe for pluto's log: %w", err)
	}
	reader = logPipe{fd: ends[0]}
	if logFile == "" {
		_, err := unix.FcntlInt(uintptr(ends[1]), unix.F_SETFL, unix.O_DIRECT)
		reader.framed = err == nil
	}
	_, _ = unix.FcntlInt(uintptr(reader.fd), unix.F_SETPIPE_SZ, 1<<20) // with less, a busy pluto waits for us more often
	_ = unix.SetNonblock(reader.fd, true)                              // otherwise nothing gathers
	return reader, os.NewFile(uintptr(ends[1]), "log"), nil
}

func (p logPipe) close() { unix.Close(p.fd) }

// read goes on until every process that has the pipe has ended, and then closes it.
func (p logPipe) read(take func(message)) {
	defer p.close()
	if p.framed {
		p.readWrites(take)
	} else {
		p.readLines(take)
	}
}

func (p logPipe) readWrites(take func(message)) {
	var framer writeFramer
	for buf := make([]byte, longestLine); ; {
		n, err := p.Read(buf)
		if err != nil {
			break
		}
		if m, whole := framer.add(buf[:n]); whole {
			take(m)
		}
	}
	if len(framer.pending) > 0 {
		take(framer.flush())
	}
}

// readLines gives a long line in parts.
func (p logPipe) readLines(take func(message)) {
	var framer lineFramer
	for reader := bufio.NewReaderSize(p, longestLine); ; {
		line, _, err := reader.ReadLine()
		if err != nil {
			return
		}
		take(framer.add(string(line), time.Now()))
	}
}

// Read implements io.Reader. Once the pipe is empty, it lets more gather.
func (p logPipe) Read(buf []byte) (int, error) {
	for {
		switch n, err := unix.Read(p.fd, buf); {
		case n > 0:
			return n, nil
		case err == nil:
			return 0, io.EOF
		case !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR):
			return 0, err
		}
		pause := unix.NsecToTimespec(gatherWrites.Nanoseconds())
		// Pluto's end cuts both waits short. Whatever they say, the next read tells.
		_, _ = unix.Ppoll([]unix.PollFd{{Fd: int32(p.fd), Events: unix.POLLHUP}}, &pause, nil)
		_, _ = unix.Ppoll([]unix.PollFd{{Fd: int32(p.fd), Events: unix.POLLIN}}, nil, nil)
	}
}

// canBeTailed is false for names such as /dev/stderr, which mean one file to pluto and another to us.
func canBeTailed(logFile string) bool {
	isDescriptor := strings.HasPrefix(logFile, "/dev/std") || strings.HasPrefix(logFile, "/dev/fd/") || strings.HasPrefix(logFile, "/proc/")
	return logFile != "" && !isDescriptor
}

// readFile reads until ctx has ended and nothing is left, and then closes the tail. Of a long line it gives only the start.
func readFile(ctx context.Context, tail *watch.Tail, take func(message)) {
	defer tail.Close()
	var framer lineFramer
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
				take(framer.add(string(line), time.Now()))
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
