package tools

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestMakeInstallRenamesTheLinkToTheFormerDropIn(t *testing.T) {
	const share = "/usr/local/share/pluto-supervisor/"
	checkout, root := t.TempDir(), t.TempDir()
	dropIns := root + "/etc/systemd/system/ipsec.service.d/"
	source, err := filepath.Abs("../..")
	// A checkout whose program counts as built, since only the files around it matter here.
	for _, name := range []string{"/packaging", "/docs", "/README.md", "/CHANGELOG.md"} {
		err = errors.Join(err, os.Symlink(source+name, checkout+name))
	}
	err = errors.Join(err, os.Mkdir(checkout+"/bin", 0o755), os.WriteFile(checkout+"/bin/pluto-supervisor", nil, 0o600),
		os.MkdirAll(dropIns, 0o755), os.Symlink(share+"pluto-supervisor.conf", dropIns+"pluto-supervisor.conf"))
	if err != nil {
		t.Fatal(err)
	}
	for _, destination := range []string{root, root, t.TempDir()} {
		install := exec.Command("make", "-C", checkout, "-f", source+"/Makefile", "--assume-old=build", "install", "PREFIX=/usr/local", "DESTDIR="+destination)
		if out, err := install.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
	}
	links, _ := filepath.Glob(dropIns + "*")
	if target, _ := os.Readlink(dropIns + "0-pluto-supervisor.conf"); len(links) != 1 || target != share+"0-pluto-supervisor.conf" {
		t.Errorf("the links are %q, and ours leads to %q", links, target)
	}
	for _, name := range []string{"0-pluto-supervisor.conf", "pluto-supervisor.conf"} {
		if text, err := os.ReadFile(root + share + name); !strings.Contains(string(text), "ExecStart=/usr/local/bin/pluto-supervisor") {
			t.Errorf("%s is not the drop-in: %v", name, err)
		}
	}
}
