package test

import (
	"syscall"
	"testing"

	"pluto-supervisor/internal/nss/nsstest"
	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

func TestAFIFOAsTheKeyHoldsNothingUp(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		ca := nsstest.Issue(t, nsstest.Request{Name: "ca", CA: true})
		g.Write("/etc/tls/ca.crt", ca.Cert)
		g.Write("/etc/tls/tls.crt", ca.Cert)
		g.Run("mkfifo", "/etc/tls/tls.key")
		g.supervise("--cert-dir", "/etc/tls")
		g.awaitProblemWith(status.ProblemCertificate, "/etc/tls/tls.key is a FIFO")
		g.crash()
		if result := g.daemon.Stop(syscall.SIGTERM); result.Code != 0 {
			t.Errorf("the stop exits with %d", result.Code)
		}
	})
}

func TestAnIncludedFilePastALimitIsRefused(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.Write(configPath, section("c", "left=192.0.2.1", "right=192.0.2.2", "authby=secret", "auto=add"))
		g.daemon = g.Start("sh", "-c", "ulimit -v 2500000; exec pluto-supervisor run")
		g.await("ready")
		pid := g.pluto()
		for file, problem := range map[string]status.ProblemCode{"/etc/ipsec.d/x.conf": status.ProblemConfig, "/etc/ipsec.d/x.secrets": status.ProblemSecrets} {
			for command, reason := range map[string]string{"truncate -s 300M ": " is larger than the limit of 64 MiB", "mkfifo ": " is a FIFO", "ln -s /dev/zero ": " is a device"} {
				g.Shell(command + file)
				g.awaitProblemWith(problem, file+reason)
				for _, verb := range []string{"reload", "restart", "doctor"} {
					wantFailure(t, g.Try("pluto-supervisor", verb), file+reason)
				}
				g.Remove(file)
				g.awaitNoProblem()
			}
		}
		g.wantSamePluto(pid)
		g.wantKeys(1)

		g.daemon.Stop(syscall.SIGTERM)
		for _, file := range []string{"/etc/ipsec.d/x.conf", "/etc/ipsec.d/x.secrets"} {
			g.Run("mkfifo", file)
			g.launch()
			g.awaitLog(g.daemon, file+" is a FIFO")
			wantText(t, g.Shell("cd $(mktemp -d); pluto-supervisor report"), file+" is a FIFO")
			g.daemon.Stop(syscall.SIGTERM)
			g.Remove(file)
		}
	})
}

func TestWhatBarePlutoGetsPastIsNotRefused(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.Shell("cd /etc/ipsec.d; mkdir old.secrets; mkfifo .hidden.secrets .hidden.conf; ln -s /dev/null masked.secrets; ln -s /dev/null masked.conf")
		for _, args := range [][]string{{"--config", "/etc/ipsec.conf"}, {"--config", "/dev/null", "--secretsfile", "/dev/null"}} {
			g.supervise(append([]string{"--"}, args...)...)
			g.reload(edit{})
			g.crash()
			g.awaitNoProblem()
			g.daemon.Stop(syscall.SIGTERM)
		}
	})
}

func TestFIFOsInTheRunDirectoryHoldNothingUp(t *testing.T) {
	withoutESP(t)
	onVersion(t, lab.V5, func(t *testing.T, v lab.System) {
		g := alone(t, v)
		g.Shell("mkdir -p /run/pluto/state /run/pluto/child; cd /run/pluto; mkfifo supervisor.lock")
		wantFailure(t, g.Try("pluto-supervisor", "run"), "supervisor.lock is a FIFO")
		g.Shell("cd /run/pluto; rm supervisor.lock; mkfifo pluto.pid child/identity; cd state; mkfifo ledger snapshot recoveries log log.older")
		g.supervise()
		wantText(t, g.daemon.Output(), "ledger is a FIFO", "snapshot is a FIFO")
		g.crash()
		wantText(t, g.Shell("cd $(mktemp -d); pluto-supervisor report"), "log is a FIFO")
		if result := g.daemon.Stop(syscall.SIGTERM); result.Code != 0 {
			t.Errorf("the stop exits with %d", result.Code)
		}
	})
}
