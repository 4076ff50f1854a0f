package health

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// selinux is for a host that has a policy loaded. Systemd starts a program in the domain that its file's label calls for,
// and pluto stays in whichever domain the supervisor has.
func (d *Doctor) selinux() {
	if _, err := os.Stat("/sys/fs/selinux/enforce"); err != nil {
		return
	}
	const wanted = "ipsec_exec_t"
	program, err := os.Executable()
	label := make([]byte, 256)
	n, labelErr := unix.Getxattr(program, "security.selinux", label)
	if err = errors.Join(err, labelErr); err == nil && !strings.Contains(string(label[:n]), ":"+wanted+":") {
		err = fmt.Errorf("%s has the label %s, so as a service pluto would run unconfined, and confined clients could not reach it",
			program, strings.TrimRight(string(label[:n]), "\x00"))
	}
	d.note("selinux", "as a service, pluto runs in ipsec_t", Warn, err,
		fmt.Sprintf(`install pluto-supervisor.cil with "semodule -i", and run "restorecon %s"; in a container there is no need`, program))
}
