package test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pluto-supervisor/internal/libreswan"
	"pluto-supervisor/test/lab"
)

func init() {
	artifacts = append(artifacts, artifact{neededBy: []string{"TestRecordWhatEachBuildSays"}, build: buildRecorder})
}

func buildRecorder(checkout, files string) error {
	cmd := exec.Command("go", "build", "-C", checkout, "-o", filepath.Join(files, "record"), "./internal/whack/whacktest/record")
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stdout, os.Stderr
	return cmd.Run()
}

// fullTier lists Debian's builds, and each tree that is new enough to be calibrated.
func fullTier() []lab.System {
	trees := slices.DeleteFunc(slices.Clone(lab.Trees), func(tree lab.System) bool { return !libreswan.Version(tree.Name).AtLeast(4, 6) })
	return append(trees, lab.Debian4, lab.Debian5)
}

// "make recordings" turns what this leaves in the lab's output into the test data of internal/whack, whose tests say what it must show.
func TestRecordWhatEachBuildSays(t *testing.T) {
	longOnly(t)
	onVersions(t, fullTier(), func(t *testing.T, v lab.System) {
		p := newPair(t, v)
		both := p.section("first", p.subnets(0)...) + p.section("second", p.subnets(1)...)
		p.b.Write(configPath, both+p.section("caller", p.subnets(2, "leftid=@gateway", "rightid=@caller")...))
		p.a.Write("/etc/hosts", "192.0.2.98 branch.example.test\n")
		p.a.Write(configPath, both+
			p.section("template", p.subnets(2, "right=%any", "leftid=@gateway", "rightid=@caller")...)+
			p.section("named", p.subnets(3, "right=branch.example.test", "auto=route")...)+
			p.section("absent", p.subnets(4, "right=192.0.2.99", "auto=start")...))
		p.b.stock()
		p.a.supervise()
		p.a.whack("--name", "first", "--initiate")
		p.a.whack("--name", "second", "--initiate")
		p.b.whack("--name", "caller", "--initiate")
		status := p.a.whack("--status")
		wantText(t, status, `"template"[1]`)
		p.a.awaitState("template", "up")

		var log strings.Builder
		for line := range strings.Lines(p.a.daemon.Output()) {
			if _, said, _ := strings.Cut(line, "  pluto: "); strings.HasPrefix(said, `"`) && strings.Contains(said, " #") {
				log.WriteString(said)
			}
		}
		p.a.Randomize = true // most clients send some of their own addresses
		dir := filepath.Join(lab.Out, "recordings", v.Name)
		lab.Must(t, os.MkdirAll(dir, 0o755))
		for name, text := range map[string]string{"status.txt": status, "log.txt": log.String(), "requests.json": p.a.Run(lab.Files + "/record")} {
			lab.Must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
		}
	})
}
