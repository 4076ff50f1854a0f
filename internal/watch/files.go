package watch

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Stamp changes when any of the files does, also when a symlink above it is swapped, as Kubernetes does for a Secret.
func Stamp(paths []string) string {
	sum := sha256.New()
	for _, path := range paths {
		var st unix.Stat_t
		err := unix.Stat(path, &st)
		fmt.Fprintln(sum, path, err, st.Dev, st.Ino, st.Size, st.Mtim, st.Ctim)
	}
	return string(sum.Sum(nil))
}

// Join makes one set of several.
type Join []Files

// Stamp is that of all the sets.
func (j Join) Stamp() (stamp string) {
	for _, files := range j {
		stamp += files.Stamp()
	}
	return stamp
}

// Paths are those of all the sets.
func (j Join) Paths() (paths []string) {
	for _, files := range j {
		paths = append(paths, files.Paths()...)
	}
	return paths
}

// BeingWritten reports whether some process has one of the files open for writing, so that it may be only half there.
func BeingWritten(files Files) bool { return slices.ContainsFunc(files.Paths(), hasWriter) }

// hasWriter asks for a read lease, which the kernel refuses for just that reason. The lease ends with our descriptor.
// Where there are no leases, as on some network file systems, we can't tell, and go by the quiet time alone.
func hasWriter(path string) bool {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return false
	}
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	_, err = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK)
	if err == nil {
		// A child that is being forked just now has a copy of the descriptor, which would keep the lease.
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_UNLCK)
	}
	return errors.Is(err, unix.EAGAIN)
}

// pathsToWatch finds the directories in which a change can alter what the paths lead to.
func pathsToWatch(paths []string) map[string]bool {
	watched := map[string]bool{}
	for _, path := range paths {
		if abs, err := filepath.Abs(path); err == nil {
			addDirectories(watched, abs)
		}
	}
	return watched
}

// addDirectories follows a path as the kernel does. It adds the directory of each symlink on the way, and the last one that exists,
// which for a pattern is where its matches will appear.
func addDirectories(watched map[string]bool, path string) {
	const mostSymlinks = 40
	dir, rest := "/", strings.Split(path, "/")
	for symlinks := 0; len(rest) > 0 && symlinks < mostSymlinks; {
		next := filepath.Join(dir, rest[0])
		rest = rest[1:]
		if target, err := os.Readlink(next); err == nil {
			symlinks++
			watched[dir] = true
			rest = append(strings.Split(target, "/"), rest...)
			if filepath.IsAbs(target) {
				dir = "/"
			}
			continue
		}
		if info, err := os.Stat(next); err != nil || !info.IsDir() {
			break
		}
		dir = next
	}
	watched[dir] = true
}
