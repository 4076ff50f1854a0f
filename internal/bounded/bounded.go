// Package bounded reads files without hanging on a pipe or running out of memory, and states the limit for each kind of file.
package bounded

import (
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// A Limit is the most that is read of one kind of file.
type Limit struct {
	Bytes  int64
	remedy string
}

// The limits. Each is far above what 10,000 connections need.
var (
	// Included is for a config or a secrets file together with all that it includes. So are MostFiles and MostLines.
	Included    = Limit{64 * mib, "shorten it, or narrow the include line that takes it in"}
	Certificate = Limit{4 * mib, "put only the key or the certificates in it, in PEM"}
	// State is for the ledger and the snapshot.
	State    = Limit{512 * mib, "remove it, and report a bug if no other program wrote it"}
	Evidence = Limit{16 * mib, "remove it"}
	// Note is for a file of a few lines, such as a pid file.
	Note = Limit{64 * kib, "remove it"}
	// Program is for whack, whose bytes tell one build from another.
	Program = Limit{256 * mib, "install Libreswan again"}
)

const (
	// MostFiles and MostLines are needed because each file and each line takes more memory than its text.
	MostFiles = 100_000
	MostLines = 2_000_000
	// LogEnd is how much of the end of a log goes into a report.
	LogEnd = 4 * mib
)

// A Refusal says that a file is past its limit, or of a kind that can't be read safely.
type Refusal struct{ Path, Reason, Remedy string }

func (r *Refusal) Error() string { return fmt.Sprintf("%s %s: %s", r.Path, r.Reason, r.Remedy) }

// Read returns all of a regular file. The null device counts as an empty one.
func (l Limit) Read(path string) ([]byte, error) {
	file, err := Open(path, os.O_RDONLY, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	tooLarge := &Refusal{path, "is larger than the limit of " + l.String(), l.remedy}
	if info.Size() > l.Bytes {
		return nil, tooLarge
	}
	// The size is only a hint: a file may grow, and those of /proc claim to be empty.
	text := bytes.NewBuffer(make([]byte, 0, info.Size()+bytes.MinRead))
	if _, err := text.ReadFrom(io.LimitReader(file, l.Bytes+1)); err != nil {
		return nil, err
	}
	if int64(text.Len()) > l.Bytes {
		return nil, tooLarge
	}
	return text.Bytes(), nil
}

func (l Limit) String() string {
	if l.Bytes < mib {
		return fmt.Sprint(l.Bytes/kib, " KiB")
	}
	return fmt.Sprint(l.Bytes/mib, " MiB")
}

// Open is os.OpenFile for a regular file or the null device. It refuses anything else at once.
func Open(path string, flag int, mode fs.FileMode) (*os.File, error) {
	// Merely opening a device can set it going, and opening a pipe wakes whoever waits at its other end.
	if info, err := os.Stat(path); err == nil {
		if err := checkKind(path, info); err != nil {
			return nil, err
		}
	}
	// The file may have been replaced since.
	file, err := os.OpenFile(path, flag|unix.O_NONBLOCK|unix.O_NOCTTY, mode)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err == nil {
		err = checkKind(path, info)
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

func checkKind(path string, info fs.FileInfo) error {
	var kind string
	switch mode := info.Mode(); {
	case mode.IsRegular() || isNullDevice(info):
		return nil
	case mode.IsDir():
		kind = "a directory"
	case mode&fs.ModeNamedPipe != 0:
		kind = "a FIFO"
	case mode&fs.ModeSocket != 0:
		kind = "a socket"
	default:
		kind = "a device"
	}
	return &Refusal{path, "is " + kind + ", and only regular files are read", "remove it, or put a regular file in its place"}
}

// isNullDevice goes by the device's number, since a container masks a file by mounting some other node of it there.
func isNullDevice(info fs.FileInfo) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && info.Mode()&fs.ModeCharDevice != 0 && stat.Rdev == unix.Mkdev(1, 3)
}
