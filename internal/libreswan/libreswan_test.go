package libreswan

import (
	"os"
	"slices"
	"strings"
	"testing"
)

func TestTheLaterOfOptionAndConfigWins(t *testing.T) {
	const printed = "export nssdir='/from/config'\nexport logfile='/var/log/pluto'\n"
	for args, want := range map[string]Setup{
		"--config f --nssdir /mine":    {NSSDir: "/mine", LogFile: "/var/log/pluto"},
		"--nssdir=/mine --conf f":      {NSSDir: "/from/config", LogFile: "/var/log/pluto"},
		"--ns /mine --coredir /cores":  {NSSDir: "/mine", DumpsCore: true},
		"--config f --logfile /x --ns": {NSSDir: "/from/config", LogFile: "/x"},
	} {
		if have := ParseSetup(strings.Fields(args), printed); have.NSSDir != want.NSSDir || have.LogFile != want.LogFile || have.DumpsCore != want.DumpsCore {
			t.Errorf("%s: have %+v", args, have)
		}
	}
}

func FuzzPlutosArguments(f *testing.F) {
	f.Add("--config\x00f\x00--rundir\x00/r\x00--run=/s\x00--vendorid\x00a b")
	f.Fuzz(func(t *testing.T, joined string) {
		args := Args(strings.Split(joined, "\x00"))
		original := slices.Clone(args)
		child := args.ForChild("/private", ParseSetup(args, joined))
		if child.Value(OptRundir, "") != "/private" || !child.Has(OptNoFork) || !slices.Equal(args, original) {
			t.Errorf("%q becomes %q", original, child)
		}
		if args.Without(OptXauthPass).Has(OptXauthPass) || !slices.Equal(args.Renamed().Renamed(), original) {
			t.Errorf("%q is mangled", original)
		}
	})
}

func TestVersions(t *testing.T) {
	for v, want := range map[Version][2]bool{"4.5": {true, false}, "4.10": {true, true}, "5.0rc1": {}, "10.1": {}, "unknown": {}} {
		if have := [2]bool{!v.Quirks().Flushes, v.Quirks().Wedges}; have != want {
			t.Errorf("%s: have %v", v, have)
		}
	}
}

func TestTreeFollowsIncludes(t *testing.T) {
	dir := t.TempDir()
	tree := SecretsTree(dir + "/root")
	last := tree.Stamp()
	for _, step := range []struct {
		file, text string
		changes    bool
	}{
		{"root", "include *.inc\r\ninclude root\n", true},
		{"unrelated", "", false},
		{"a.inc", "  include \"" + dir + "/deep\"", true},
		{"deep", "x", true},
		{"deep", "xy", true},
	} {
		if err := os.WriteFile(dir+"/"+step.file, []byte(step.text), 0o600); err != nil {
			t.Fatal(err)
		}
		if now := tree.Stamp(); (now != last) != step.changes || now != tree.Stamp() {
			t.Errorf("writing %s changes the stamp: %v", step.file, now != last)
		}
		last = tree.Stamp()
	}
}
