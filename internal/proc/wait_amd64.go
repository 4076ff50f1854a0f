package proc

import "golang.org/x/sys/unix"

// olderTimeouts are for the calls that later architectures have replaced by ppoll, pselect6 and epoll_pwait.
var olderTimeouts = map[int]timeout{unix.SYS_POLL: millisecondsAt(2), unix.SYS_SELECT: pointerAt(4), unix.SYS_EPOLL_WAIT: millisecondsAt(3)}
