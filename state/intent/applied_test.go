package intent

import (
	"bytes"
	"errors"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"

	"pluto-supervisor/internal/libreswan"
)

const appliedRoot = "/etc/ipsec.conf"

// sampleConfig is what testdata/config-1 has.
func sampleConfig() *libreswan.Config {
	version := func(esp string) *libreswan.Config {
		return &libreswan.Config{
			Root: appliedRoot, ExpandsBraces: true,
			Files: map[string]libreswan.File{
				appliedRoot:                 {Text: "include /etc/ipsec.d/*.conf\n"},
				"/etc/ipsec.d/caf\xe9.conf": {Text: "conn a\n\tesp=" + esp + "\nconn b\n\tleftid=@caf\xe9\n\tesp=" + esp + "\n"},
			},
			Includes: map[string]libreswan.Include{"/etc/ipsec.d/*.conf": {Pattern: "/etc/ipsec.d/*.conf", Paths: []string{"/etc/ipsec.d/caf\xe9.conf"}}},
		}
	}
	return version("new").TakingBack([]string{"a"}, version("old"))
}

func openApplied(t *testing.T, dir, lastingDir string) *Applied {
	t.Helper()
	applied, err := OpenApplied(dir, lastingDir, appliedRoot)
	if err = errors.Join(err, applied.Damage()); err != nil {
		t.Fatal(err)
	}
	return applied
}

func TestTheStoredConfigOfFormat1Opens(t *testing.T) {
	dir := t.TempDir()
	text, err := os.ReadFile("testdata/config-1")
	if err = errors.Join(err, os.WriteFile(appliedPath(dir), text, 0o600)); err != nil {
		t.Fatal(err)
	}
	config := openApplied(t, dir, "").Config()
	want := map[string]libreswan.Settings{"a": "esp=old\n", "b": "esp=new\nleftid=@caf\xe9\n"}
	if diff := cmp.Diff(want, config.Text().Sections); diff != "" || config.Digest() != sampleConfig().Digest() {
		t.Errorf("have the digest %s:\n%s", config.Digest(), diff)
	}
}

func TestOnlyAConfigThatAPlutoHasHadOutlastsAReboot(t *testing.T) {
	dir, lastingDir, config := t.TempDir(), t.TempDir(), sampleConfig()
	applied := openApplied(t, dir, lastingDir)
	if !applied.Replace(nil, config) || applied.Replace(nil, &libreswan.Config{}) {
		t.Fatal("the config that is in force was not the one to be replaced")
	}
	if err := applied.Keep(Unsettled); err != nil || openApplied(t, t.TempDir(), lastingDir).Config() != nil || openApplied(t, dir, lastingDir).Config() == nil {
		t.Fatalf("before a pluto has it, it is not in the run directory alone: %v", err)
	}
	if err := errors.Join(applied.Keep(config.Digest()), applied.Clear()); err != nil {
		t.Fatal(err)
	}
	if openApplied(t, dir, "").Config() != nil || openApplied(t, dir, lastingDir).Config().Digest() != config.Digest() {
		t.Error("after a teardown, it is not in the state directory alone")
	}
	if other, err := OpenApplied(dir, lastingDir, "/etc/other.conf"); err != nil || other.Config() != nil {
		t.Errorf("it passes for another config's, or gives %v", err)
	}
}

func TestADamagedConfigIsNeverUsed(t *testing.T) {
	whole := encodeApplied(sampleConfig())
	for name, text := range map[string][]byte{"empty": nil, "cut": whole[:len(whole)-1], "garbled": bytes.Replace(whole, []byte("esp=new"), []byte("esp=nEw"), 1)} {
		dir := t.TempDir()
		if err := os.WriteFile(appliedPath(dir), text, 0o600); err != nil {
			t.Fatal(err)
		}
		if applied, err := OpenApplied(dir, dir, appliedRoot); err == nil || applied.Damage() == nil || applied.Config() != nil {
			t.Errorf("%s: have %v", name, err)
		}
	}
}
