package libreswan

import (
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// A Capability is one of Linux's that pluto needs. It inherits ours.
type Capability struct {
	// Name is as Kubernetes and container runtimes spell it.
	Name string
	// Without says what happens if it is missing.
	Without string
	// Vital is set if no tunnel will work then.
	Vital bool

	bit int
}

// MissingCapabilities lists what this process lacks of what that pluto needs on this host.
func MissingCapabilities(release Release, setup Setup) (missing []Capability, err error) {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return nil, os.NewSyscallError("capget", err)
	}
	needed := []Capability{{"NET_ADMIN", "pluto can install no SA or policy", true, unix.CAP_NET_ADMIN}}
	if ikePortIsPrivileged() {
		needed = append(needed, Capability{"NET_BIND_SERVICE", "pluto can't listen on port 500", true, unix.CAP_NET_BIND_SERVICE})
	}
	if release.Audits && !setup.NoAuditLog && auditReachable() {
		audit := Capability{"AUDIT_WRITE", `pluto exits when it logs its first SA to the audit system, unless "config setup" has audit-log=no`, true, unix.CAP_AUDIT_WRITE}
		// The difference is libaudit's: the older one, which 4.x comes with, overlooks the kernel's refusal.
		if release.Version.before5() {
			audit.Without, audit.Vital = `pluto's audit records are lost, and with a newer libaudit it exits, unless "config setup" has audit-log=no`, false
		}
		needed = append(needed, audit)
	}
	for _, c := range needed {
		if sets[0].Effective&(1<<c.bit) == 0 {
			missing = append(missing, c)
		}
	}
	return missing, nil
}

// ikePortIsPrivileged is false in many containers, whose runtime opens all ports to everybody.
func ikePortIsPrivileged() bool {
	const ikePort = 500
	text, _ := os.ReadFile("/proc/sys/net/ipv4/ip_unprivileged_port_start")
	firstOpen, err := strconv.Atoi(strings.TrimSpace(string(text)))
	return err != nil || firstOpen > ikePort
}

// auditReachable is false if the kernel has no audit system, or a seccomp profile such as podman's hides it. Pluto then does without.
func auditReachable() bool {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_AUDIT)
	if err == nil {
		unix.Close(fd)
	}
	return err == nil
}

func (c Capability) String() string { return "missing " + c.Name + ": " + c.Without }
