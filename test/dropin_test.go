package test

import (
	"testing"

	"pluto-supervisor/test/lab"
)

// The package's files are laid out as rpm has them when it runs the script of an upgrade: the former drop-in is still there.
func TestTheAdministratorsDropInsWinAfterAnUpgrade(t *testing.T) {
	longOnly(t)
	eachVersion(t, func(t *testing.T, v lab.System) {
		const packaged, postinstall = "/usr/lib/systemd/system/ipsec.service.d/", lab.Files + "/packaging/scripts/postinstall"
		g := alone(t, v)
		g.installDropIn()
		g.Shell("mkdir -p " + packaged + "; mv " + dropInDir + "*pluto-supervisor.conf " + packaged + "pluto-supervisor.conf")
		g.Write(dropInDir+"override.conf", "[Service]\nExecStartPre=/bin/touch /run/before\nExecStopPost=/bin/touch /run/after\nWatchdogSec=300\n")
		names := []string{"00-local", "10-limits", "local"}
		for _, name := range names {
			g.Write(dropInDir+name+".conf", "[Service]\nExecStartPre=/bin/touch /run/"+name+"\n")
		}
		g.Boot()
		g.Run("systemctl", "start", "ipsec")
		g.await("ready")

		g.Shell("cp " + lab.Files + "/packaging/systemd/*.conf " + packaged + "; sh " + postinstall)
		for _, name := range append(names, "before", "after") {
			if !g.Exists("/run/" + name) {
				t.Errorf("the command that makes /run/%s has not run", name)
			}
		}
		wantText(t, g.unit("WatchdogUSec"), "5min")
		g.await("ready")

		// A restart with this one would put a stock pluto in the supervisor's place.
		pid := g.unit("MainPID")
		g.Write(dropInDir+"override.conf", "[Service]\nExecStart=\nExecStart="+plutoPath+" --config /etc/ipsec.conf --nofork\n")
		wantText(t, g.Run("sh", postinstall), "it is not restarted")
		if now := g.unit("MainPID"); now != pid {
			t.Errorf("the supervisor %s has been replaced by %s", pid, now)
		}
		wantText(t, g.Try("pluto-supervisor", "doctor").Output, "take them out of", dropInDir+"override.conf")

		g.Shell("rm " + dropInDir + "*; ln -s /dev/null " + dropInDir + "pluto-supervisor.conf; sh " + postinstall)
		wantNoText(t, g.unit("ExecStart"), "pluto-supervisor")
	})
}
