//go:build lockdown

package test

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// Lockdown can't be undone, so this has a guest to itself.
func TestLockdownBlanksKeys(t *testing.T) {
	lab.Must(t, syscall.Mount("security", "/sys/kernel/security", "securityfs", 0, ""))
	lab.Must(t, os.WriteFile("/sys/kernel/security/lockdown", []byte("confidentiality"), 0))
	p := newPair(t, lab.V5).start()
	flow := p.connect(cable{})
	if keys := p.a.Kernel().Keys(); strings.Trim(strings.Join(keys, ""), "0") != "" {
		t.Fatal("the kernel shows its keys")
	}
	p.survivesCrash(flow)

	p.a.daemon.Stop(syscall.SIGTERM)
	p.a.supervise("--preserve", "restore")
	p.a.awaitStatus("the problem", func(s status.Status) bool { return hasProblem(s, status.ProblemRestore) && s.Converged.OK })
	wantText(t, p.a.Run("pluto-supervisor", "status"), "blanks SA keys")
	flow.Measure()
	sealed(t, flow)
}
