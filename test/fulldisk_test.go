package test

import (
	"strings"
	"syscall"
	"testing"

	"pluto-supervisor/internal/status"
	"pluto-supervisor/test/lab"
)

// These scenarios have clients change the intent while the state directory is full.

const fillerPath = "/run/pluto/state/filler"

func (g *gateway) mountSmallState() {
	g.t.Helper()
	g.Shell("mkdir -p /run/pluto/state; mount -t tmpfs -o size=1m tmpfs /run/pluto/state")
}

// fillState takes all the room that is free.
func (g *gateway) fillState() {
	g.t.Helper()
	wantFailure(g.t, g.Try("sh", "-c", "cat /dev/zero >>"+fillerPath), "No space left")
}

func TestRequestsOnAFullDiskOutlastTheSupervisor(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		p.a.Write(configPath, p.section("c", p.subnets(0, "auto=ondemand")...))
		p.a.mountSmallState()
		p.a.supervise()
		p.a.await("converged")
		// These take more than the room that the ledger's file has ahead of it, so it must be written anew as well.
		p.a.fillState()
		churn := cable{subnet: 1}
		add, remove := strings.Join(churn.args(p.a, p.b), " "), "--delete --name "+churn.name()
		p.a.Shell("for i in $(seq 120); do " + whackPath + " " + add + " || exit; " + whackPath + " " + remove + " || exit; done")
		p.a.fillState()
		p.a.whack("--delete", "--name", "c")
		p.a.daemon.Stop(syscall.SIGKILL)

		// The next supervisor finds no room either.
		p.a.fillState()
		p.a.supervise()
		p.a.fillState()
		added := cable{subnet: 2}
		added.add(p.a, p.b)
		p.a.whack("--route", "--name", added.name())
		p.a.daemon.Stop(syscall.SIGKILL)

		p.a.Remove(fillerPath)
		p.a.supervise()
		wantNoText(t, p.a.whack("--status"), `"c":`, churn.name())
		p.a.awaitState(added.name(), status.Routed)
		p.a.awaitKernel("nothing of c", func(k lab.Kernel) bool { return k.Matching(p.b.Subnet(0).String()).Empty() })
	})
}

func TestARequestThatCannotBeStoredFails(t *testing.T) {
	withoutESP(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const why = "not stored"
		p := newPair(t, v)
		p.a.Write(configPath, p.section("c", p.subnets(0, "auto=ondemand")...)+p.section("d", p.subnets(1)...))
		p.a.mountSmallState()
		p.a.fillState() // before any room is reserved
		p.a.supervise()
		added := cable{subnet: 2}
		wantFailure(t, p.a.tryWhack(added.args(p.a, p.b)...), why, "no space left")
		name := " --name " + added.name()
		for _, command := range []string{
			"--route" + name, "--initiate --asynchronous" + name, "--terminate" + name, "--unroute" + name, "--unlisten", "--listen", "--ddos-busy",
			"--delete --name c",
		} {
			wantFailure(t, p.a.tryWhack(strings.Fields(command)...), why)
		}
		wantFailure(t, p.a.Try(addconnPath, "--config", "/etc/ipsec.conf", "d")) // Libreswan 4's prints none of the answer
		// Pluto has carried them out all the same, as it would by itself.
		listed := p.a.whack("--status")
		wantText(t, listed, added.name())
		wantNoText(t, listed, `"c":`)
		p.a.awaitStatus("the problem", func(s status.Status) bool { return hasProblem(s, status.ProblemUnwritable) })
		wantFailure(t, p.a.Try("pluto-supervisor", "reload"), why)
		wantFailure(t, p.a.Try("pluto-supervisor", "restart"), why)

		p.a.Remove(fillerPath)
		p.a.whack("--delete", "--name", "c")
		p.a.daemon.Stop(syscall.SIGKILL)
		p.a.supervise()
		wantNoText(t, p.a.whack("--status"), `"c":`)

		p.a.daemon.Stop(syscall.SIGKILL)
		p.a.Shell("mount -o remount,ro /run/pluto/state")
		p.a.supervise()
		wantFailure(t, p.a.tryWhack("--shutdown"), why)
	})
}
