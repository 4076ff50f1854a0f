package test

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"

	"pluto-supervisor/test/lab"
)

// report runs the verb, and returns the archive's files by their names within its directory.
func (g *gateway) report() map[string]string {
	g.t.Helper()
	const path = "/run/report.tar.gz"
	g.Run("pluto-supervisor", "report", "--output", path)
	defer g.Remove(path)
	unzipped, err := gzip.NewReader(strings.NewReader(g.Read(path)))
	lab.Must(g.t, err)
	files := map[string]string{}
	for archive := tar.NewReader(unzipped); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		lab.Must(g.t, err)
		text, err := io.ReadAll(archive)
		lab.Must(g.t, err)
		_, name, _ := strings.Cut(header.Name, "/")
		files[name] = string(text)
	}
}

func TestAReportHasAllButTheSecrets(t *testing.T) {
	onVersion(t, lab.V4, func(t *testing.T, v lab.System) {
		const preShared, password, mistyped = "a key for the lab, and long enough for any PRF", "the user's password", "AMistypedSecret"
		p := newPair(t, v)
		p.configure("start", p.subnets(0)...)
		// Every way to a secret that a user might open by accident.
		p.a.Write(configPath, p.a.Read(configPath)+"# the key is "+preShared+"\n")
		p.a.Write("/etc/ipsec.d/more.secrets", `@user : XAUTH "`+password+`"`+"\n@x @y : PSK "+mistyped+"\n")
		p.a.setup("plutodebug=base,private,crypt")
		flags := []string{"--log-level", "debug", "--probe-timeout", "1h"}
		if v == lab.V4 {
			p.start(append(flags, "--", "--logfile", "/run/pluto.log")...)
		} else {
			p.start(flags...)
		}
		keys := p.a.settled().Keys()
		p.a.awaitIdle() // a recovery doesn't wait for the rest of so long a log to be read
		p.a.Favour(false)
		p.a.strike(syscall.SIGSEGV)
		p.a.awaitRest()
		kernel := p.a.Kernel()
		keys = append(keys, kernel.Keys()...)
		if !holdsKey(p.a.Run("ip", "xfrm", "state"), keys[len(keys)-1]) {
			t.Fatal("the search can't find a key")
		}

		check := func(files map[string]string) map[string]string {
			t.Helper()
			for name, text := range files {
				wantNoText(t, text, preShared, password, mistyped)
				for _, key := range keys {
					if holdsKey(text, key) {
						t.Errorf("%s has an SA's key", name)
					}
				}
			}
			wantText(t, files["versions.txt"], "Libreswan "+v.Name, "Linux version")
			wantText(t, files["doctor.txt"], "calibration")
			wantText(t, files["recoveries.json"], "SIGSEGV", "established Child SA")
			wantText(t, files["log.txt"], "Z [INFO]  tunnel up")
			wantText(t, files["config"+configPath], "conn c", "the key is (secret)")
			wantText(t, files["kernel/policies.txt"], "a guard", p.b.Subnet(0).String())
			wantText(t, files["kernel/sas.txt"], strings.TrimLeft(kernel.SPIs()[0], "0x"))
			return files
		}
		well := check(p.a.report())
		wantText(t, well["pluto/status.txt"], `"c"`)
		wantText(t, well["status.txt"], "protected")
		wantText(t, well["log.txt"]+well["pluto/log.txt"], "established Child SA")

		lab.Must(t, syscall.Kill(p.a.pluto(), syscall.SIGSTOP))
		frozen := check(p.a.report())
		wantText(t, frozen["left-out.txt"], "pluto has not answered")
		wantText(t, frozen["status.json"], `"traffic": "protected"`)

		p.a.daemon.Stop(syscall.SIGKILL)
		wantText(t, check(p.a.report())["left-out.txt"], "no supervisor answers")
	})
}
