package proc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	runLimit    = 2 * time.Minute
	outputLimit = 64 << 20
)

// A Failure is a helper program that ran and did not succeed.
type Failure struct {
	Program string
	Exit    Exit
	Output  string
}

func (f *Failure) Error() string {
	return strings.TrimSuffix(fmt.Sprintf("%s %v: %s", f.Program, f.Exit, strings.TrimSpace(f.Output)), ": ")
}

// Run runs a helper program to its end, or kills it when ctx ends or after two minutes, and returns all that it printed.
func (r *Reaper) Run(ctx context.Context, path string, args ...string) (string, error) {
	return r.run(ctx, nil, path, args)
}

// Output is Run for a program whose standard output is data. Its warnings show only in a Failure.
func (r *Reaper) Output(ctx context.Context, path string, args ...string) (string, error) {
	warnings, err := MemoryFile()
	if err != nil {
		return "", err
	}
	defer warnings.Close()
	text, err := r.run(ctx, warnings, path, args)
	if failure, ok := errors.AsType[*Failure](err); ok {
		said, _ := io.ReadAll(io.NewSectionReader(warnings, 0, outputLimit)) // the failure stands without them
		failure.Output += string(said)
	}
	return text, err
}

// run sends the program's standard error to stderr, or if that is nil, along with its standard output.
func (r *Reaper) run(ctx context.Context, stderr *os.File, path string, args []string) (string, error) {
	// Unlike a pipe, a file needs no reader, and no grandchild can keep us waiting for its end.
	out, err := MemoryFile()
	if err != nil {
		return "", err
	}
	defer out.Close()
	child, err := r.Start(Spec{Path: path, Args: append([]string{path}, args...), Env: Environ(), Files: []*os.File{out, cmp.Or(stderr, out)}})
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(ctx, runLimit)
	defer cancel()
	defer context.AfterFunc(ctx, child.Kill)()
	exit := child.Wait()
	text, err := io.ReadAll(io.NewSectionReader(out, 0, outputLimit+1))
	if len(text) > outputLimit {
		return "", fmt.Errorf("%s printed more than the limit of %d MiB", filepath.Base(path), outputLimit>>20)
	}
	// whack catches signals and can then exit 0, so the clock has the last word.
	if ctx.Err() != nil {
		return string(text), fmt.Errorf("%s did not finish: %w", filepath.Base(path), context.Cause(ctx))
	}
	if err == nil && exit != (Exit{}) {
		err = &Failure{Program: filepath.Base(path), Exit: exit, Output: string(text)}
	}
	return string(text), err
}

// MemoryFile makes a file that is on no file system.
func MemoryFile() (*os.File, error) {
	fd, err := unix.MemfdCreate("buffer", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("making a file in memory: %w", err)
	}
	return os.NewFile(uintptr(fd), "buffer"), nil
}

// PathOf is a path by which we and our children reach an open file, whether or not it has a name.
func PathOf(file *os.File) string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), file.Fd()) }

// WithholdFiles keeps the descriptors that we inherited from our children.
func WithholdFiles() error {
	entries, err := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		if fd, _ := strconv.Atoi(entry.Name()); fd > 2 {
			unix.CloseOnExec(fd)
		}
	}
	return err
}

var systemPath = []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}

// Environ is our environment without what systemd meant for us alone: with it, pluto would speak for our unit.
// It always has a PATH, which updown scripts need.
func Environ() []string {
	env := slices.DeleteFunc(os.Environ(), func(entry string) bool {
		return strings.HasPrefix(entry, "NOTIFY_SOCKET=") || strings.HasPrefix(entry, "WATCHDOG_") || strings.HasPrefix(entry, "LISTEN_")
	})
	if _, ok := os.LookupEnv("PATH"); !ok {
		env = append(env, "PATH="+strings.Join(systemPath, ":"))
	}
	return env
}

// Find returns the path of a program on PATH or in the system's directories.
func Find(name string) (string, error) {
	for _, dir := range append(filepath.SplitList(os.Getenv("PATH")), systemPath...) {
		if path := filepath.Join(dir, name); filepath.IsAbs(dir) && unix.Access(path, unix.X_OK) == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not installed", name)
}
