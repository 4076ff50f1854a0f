package proc

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// mostFiles leaves pluto room for two sockets on each of 30,000 addresses. Some runtimes allow a billion descriptors,
// and with debugging on, pluto tries each one before it starts.
const mostFiles = 1 << 16

// SetFileLimit gives this process and all its later children one soft limit on descriptors, and returns it.
func SetFileLimit() (int, error) {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return 0, fmt.Errorf("reading the limit on descriptors: %w", err)
	}
	limit.Cur = min(limit.Max, mostFiles)
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return 0, fmt.Errorf("setting the limit on descriptors: %w", err)
	}
	return int(limit.Cur), nil
}

// ForbidCore keeps the child's memory out of any core dump. It can fail only for a child that has already ended.
func (c *Child) ForbidCore() {
	// The kernel ignores a limit of zero when it pipes dumps to a program such as systemd-coredump. A limit of one byte stops those too.
	var limit unix.Rlimit
	_ = unix.Prlimit(c.Pid, unix.RLIMIT_CORE, nil, &limit)
	limit.Cur = min(1, limit.Max)
	_ = unix.Prlimit(c.Pid, unix.RLIMIT_CORE, &limit, nil)
	// Where the hard limit is zero, or dumps go to a socket, one is made all the same. It then has no memory in it.
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/coredump_filter", c.Pid), []byte("0"), 0)
}
