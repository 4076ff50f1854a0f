// Package veto keeps Libreswan 5's pluto from flushing XFRM, which it does at every start and stop.
//
// The flush is two write(2) calls, of 16 and 20 bytes. A seccomp filter reports writes of those sizes, and the
// listener turns the two into NLMSG_NOOP, which the kernel acknowledges like the real thing. It is no security
// boundary: pluto is trusted, and could get round it.
package veto

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"pluto-supervisor/internal/xfrm"
)

const flushPolicySize, flushSASize = 16, 20

// A Listener answers for the processes under one filter.
type Listener struct {
	fd int
}

// Install puts the filter on the calling thread, and so on all that it forks.
// The caller has locked the thread and never unlocks it, and calls Serve or Close.
func Install() (*Listener, error) {
	arch, ok := map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}[runtime.GOARCH]
	if !ok {
		return nil, fmt.Errorf("no seccomp filter for %s", runtime.GOARCH)
	}
	const (
		load    = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS
		equal   = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		greater = unix.BPF_JMP | unix.BPF_JGT | unix.BPF_K
		finish  = unix.BPF_RET | unix.BPF_K
		// Offsets in struct seccomp_data, of the low halves on a little-endian machine.
		atCall, atArch, atDescriptor, atSize = 0, 4, 16, 32
	)
	filter := []unix.SockFilter{
		{Code: load, K: atArch}, {Code: equal, K: arch, Jf: 8},
		{Code: load, K: atCall}, {Code: equal, K: unix.SYS_WRITE, Jf: 6},
		{Code: load, K: atDescriptor}, {Code: greater, K: 2, Jf: 4},
		{Code: load, K: atSize}, {Code: equal, K: flushPolicySize, Jt: 1}, {Code: equal, K: flushSASize, Jf: 1},
		{Code: finish, K: unix.SECCOMP_RET_USER_NOTIF},
		{Code: finish, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	install := func() (uintptr, unix.Errno) {
		// SPEC_ALLOW: older kernels would otherwise slow every filtered process with speculation barriers.
		fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER,
			unix.SECCOMP_FILTER_FLAG_NEW_LISTENER|unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW, uintptr(unsafe.Pointer(&program)))
		return fd, errno
	}
	fd, errno := install()
	// no_new_privs would stop SELinux's transition to pluto's domain, so it is only for want of CAP_SYS_ADMIN.
	if errno == unix.EACCES {
		if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
			return nil, fmt.Errorf("setting no_new_privs: %w", err)
		}
		fd, errno = install()
	}
	if errno != 0 {
		return nil, fmt.Errorf("the kernel refuses a seccomp listener: %w", errno)
	}
	return &Listener{fd: int(fd)}, nil
}

// Check reports why the veto can't work here, by trying it on a thread of our own.
func Check() error {
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return err
	}
	defer unix.Close(pipe[0])
	defer unix.Close(pipe[1])
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		listener, err := Install()
		if err == nil {
			go listener.Serve(0, nil)
			if _, err = unix.Write(pipe[1], make([]byte, flushPolicySize)); err != nil {
				err = fmt.Errorf("the kernel can't let a reported call go on, which needs Linux 5.5: %w", err)
			}
		}
		result <- err
	}()
	return <-result
}

// struct seccomp_notif and seccomp_notif_resp.
type (
	notification struct {
		id         uint64
		pid, _     uint32
		_, _       uint32
		_          uint64
		_, address uint64
		size       uint64
		_          [3]uint64
	}
	response struct {
		id    uint64
		_     int64
		errno int32
		flags uint32
	}
)

// Close gives up a listener that will not be served.
func (l *Listener) Close() { unix.Close(l.fd) }

// Serve answers until no process is left under the filter, which for an updown script's daemon is long after pluto.
// It calls vetoed for each flush that it stops in the main thread of the process pluto. All else passes.
func (l *Listener) Serve(pluto int, vetoed func()) {
	defer l.Close()
	for {
		poll := []unix.PollFd{{Fd: int32(l.fd), Events: unix.POLLIN}}
		if _, err := unix.Poll(poll, -1); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil || poll[0].Revents&unix.POLLHUP != 0 {
			return
		}
		var n notification
		if l.ioctl(unix.SECCOMP_IOCTL_NOTIF_RECV, unsafe.Pointer(&n)) != 0 {
			continue // the caller was interrupted, or has died
		}
		r := response{id: n.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
		if int(n.pid) == pluto {
			flush, err := l.defuse(n)
			if err != nil {
				// Without a look at the message, fail the write: pluto logs an error and goes on.
				r = response{id: n.id, errno: -int32(unix.EPERM)}
			}
			if flush || err != nil {
				vetoed()
			}
		}
		if l.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&r)) == unix.EINVAL {
			return // a kernel without FLAG_CONTINUE; closing fails the call
		}
	}
}

func (l *Listener) ioctl(request uintptr, arg unsafe.Pointer) unix.Errno {
	for {
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(l.fd), request, uintptr(arg)); errno != unix.EINTR {
			return errno
		}
	}
}

// defuse rewrites the message in the caller's memory, if it is a flush.
func (l *Listener) defuse(n notification) (bool, error) {
	memory, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", n.pid), os.O_RDWR, 0)
	if err != nil {
		return false, err
	}
	defer memory.Close()
	// The pid could have passed to another process before the file was open.
	if errno := l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&n.id)); errno == unix.ENOENT {
		return false, nil
	}
	header := make([]byte, unix.SizeofNlMsghdr)
	if _, err := memory.ReadAt(header, int64(n.address)); err != nil {
		return false, err
	}
	size, kind := binary.NativeEndian.Uint32(header), binary.NativeEndian.Uint16(header[4:])
	if uint64(size) != n.size || kind != xfrm.MsgFlushSA && kind != xfrm.MsgFlushPolicy {
		return false, nil
	}
	_, err = memory.WriteAt(binary.NativeEndian.AppendUint16(nil, unix.NLMSG_NOOP), int64(n.address)+4)
	return true, err
}
